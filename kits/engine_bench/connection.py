"""One HTTP exchange, at the least cost: the client may share its cores with the server.

While a reply comes, its bytes are only stamped with the time and kept. httpx takes seven times the
CPU for a chunk: 15% of a core for 16 streams of 50 chunks a second, where this takes 2%.
"""

import asyncio
import ssl
import time
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote, urlsplit

import httptools

from engine.plugin import EngineError

MAX_REPLY_BYTES = 256 * 2**20


@dataclass
class Reply:
    start: float = 0.0
    status: int = 0
    parts: list[tuple[float, bytes]] = field(default_factory=list)

    @property
    def body(self) -> bytes:
        return b"".join(part for _, part in self.parts)


class Address:
    """A server's base URL, with or without /v1."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._secure = {"http": False, "https": True}[parts.scheme]
            self._host = (parts.hostname or "").encode("idna").decode()
            self._port = parts.port or (443 if self._secure else 80)
            if not self._host or parts.query or parts.username:
                raise ValueError
        except (ValueError, KeyError):
            raise EngineError(
                "--base-url must look like http://127.0.0.1:8000, with no query or password."
            ) from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise EngineError("--api-key may hold only printable ASCII characters.")
        self._path = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        self.url = f"{parts.scheme}://{parts.netloc}{self._path}"
        self._headers = f"Host: {parts.netloc}\r\nConnection: close\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context() if self._secure else None

    async def exchange(self, path: str, body: bytes | None = None) -> Reply:
        """POST the JSON `body`, or GET. The clock starts once connected. Raises OSError."""
        head = f"{'POST' if body else 'GET'} {self._path}{path} HTTP/1.1\r\n{self._headers}"
        if body:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        transport, receiver = await asyncio.get_running_loop().create_connection(
            _Receiver, self._host, self._port, ssl=self._tls
        )
        try:
            receiver.reply.start = time.perf_counter()
            transport.write(f"{head}\r\n".encode() + (body or b""))
            if fault := await receiver.done:
                raise ConnectionError(fault)
            return receiver.reply
        finally:
            transport.abort()


class _Receiver(asyncio.Protocol):
    def __init__(self) -> None:
        self.reply = Reply()
        self.done: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._parser = httptools.HttpResponseParser(self)
        self._now = 0.0
        self._size = 0

    def data_received(self, data: bytes) -> None:
        self._now = time.perf_counter()
        self._size += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._finish("the reply is not HTTP")
        if self._size > MAX_REPLY_BYTES:
            self._finish(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")

    def connection_lost(self, exc: Exception | None) -> None:
        # A body may end with the connection. Whether it is whole shows in what it holds.
        self._finish(None if self.reply.status else "the connection closed with no reply")

    def on_headers_complete(self) -> None:
        self.reply.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.reply.parts.append((self._now, body))

    def on_message_complete(self) -> None:
        self._finish(None)

    def _finish(self, fault: str | None) -> None:
        if not self.done.done():
            self.done.set_result(fault)
