"""The bytes behind an image's URL: a data URL's own, or those of a host that the operator lists."""

import binascii
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import cache
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from engine.inputs.errors import RequestError
from engine.plugin import EngineError

MAX_BYTES = 32 << 20
MAX_SECONDS = 10.0
MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?")
_DATA = re.compile(r"\s*data:", re.IGNORECASE)
_UNQUOTED = "%/:=&?~+!$,;'@()*[]"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageUrls:
    def __init__(self, hosts: Iterable[str]) -> None:
        """Each is a name or an address, and stands for all its ports unless it has one."""
        self._hosts: set[tuple[str, int | None]] = set()
        for host in " ".join(hosts).replace(",", " ").lower().split():
            if not (match := _HOST.fullmatch(host)):
                raise EngineError(
                    f"--allowed-media-domains has {host!r}, but takes hosts alone, such as "
                    "images.example.com or 10.0.0.5:8080. List each one, with no scheme or *."
                )
            port = int(match["port"]) if match["port"] else None
            self._hosts.add((match["name"].strip("[]").rstrip("."), port))

    def read_each(self, sources: Iterable[Any]) -> Iterator[Any]:
        """A prompt's images, with bytes in place of each URL. Their downloads share one limit of
        time, which runs only while this does."""
        seconds = MAX_SECONDS
        for source in sources:
            if is_remote(source):
                deadline = time.monotonic() + seconds
                body = self._fetch(source.strip(), deadline)
                seconds = deadline - time.monotonic()
                yield body
            else:
                yield _data(source.strip()) if isinstance(source, str) else source

    def _fetch(self, url: str, deadline: float) -> bytes:
        import httpx

        for _ in range(MAX_REDIRECTS + 1):
            try:
                found = _get_by(deadline, self._checked(url))
                if isinstance(found, bytes):
                    return found
                url = urljoin(url, found)
            except RequestError:
                raise
            except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
                why = f"({type(error).__name__})"
                if time.monotonic() >= deadline:
                    why = f"within the {MAX_SECONDS:g} seconds that a prompt's downloads have"
                raise RequestError(f"could not be fetched {why}. Check its URL.") from None
        raise RequestError(f"is behind more than {MAX_REDIRECTS} redirects. Give its own URL.")

    def _checked(self, url: str) -> SplitResult:
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise RequestError(
                "has a URL that is neither data: nor http(s):. Send a file's content as "
                "data:image/png;base64,..."
            )
        host = parts.hostname.rstrip(".")
        if self._hosts.isdisjoint({(host, None), (host, parts.port or _PORTS[parts.scheme])}):
            raise RequestError(
                f"is on the host {host[:100]!a}, which is not allowed. Send it as a data URL, "
                "or list the host in --allowed-media-domains."
            )
        return parts


def is_remote(source: object) -> bool:
    return isinstance(source, str) and not _DATA.match(source)


def _data(url: str) -> bytes:
    head, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload)
        if not head.lower().rstrip().endswith("base64"):
            return data
        text = data.translate(_URL_SAFE, b" \t\r\n=")
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise RequestError("is not valid base64. Write it as data:image/png;base64,...") from None


def _get_by(deadline: float, url: SplitResult) -> bytes | str:
    """Nothing can cut short the lookup of a name, so it is left behind on a thread of its own."""
    outcome: Future[bytes | str] = Future()

    def work() -> None:
        try:
            outcome.set_result(_get(url, deadline))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="download", daemon=True).start()
    return outcome.result(deadline - time.monotonic())


def _get(url: SplitResult, deadline: float) -> bytes | str:
    """The body, or where it has moved. It connects to the very host that was checked: a bare
    transport, unlike a client, uses no proxy, follows no redirect and logs no URL."""
    import httpx

    def on_step(step: str, details: dict[str, Any]) -> None:
        """httpx's own timeouts start again with every byte, so a timer ends the connection."""
        if step == "connection.connect_tcp.complete":
            stream = cleanup.enter_context(closing(details["return_value"]))
            if time.monotonic() >= deadline:
                raise TimeoutError
            # A copy, since TLS takes the socket over.
            copy = cleanup.enter_context(stream.get_extra_info("socket").dup())
            timer = threading.Timer(deadline - time.monotonic(), _hang_up, [copy])
            timer.start()
            cleanup.callback(timer.cancel)

    port = url.port or _PORTS[url.scheme]
    target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), _UNQUOTED)
    timeout = httpx.Timeout(max(deadline - time.monotonic(), 0.001))
    request = httpx.Request(
        "GET",
        httpx.URL(scheme=url.scheme, host=url.hostname, port=port, raw_path=target.encode()),
        headers={"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "engine"},
        extensions={"timeout": timeout.as_dict(), "trace": on_step},
    )
    with ExitStack() as cleanup, httpx.HTTPTransport(verify=_system_trust()) as transport:
        response = transport.handle_request(request)
        if 300 <= response.status_code < 400 and response.headers.get("location"):
            return response.headers["location"]
        if response.status_code != 200:
            raise RequestError(f"could not be fetched: its host said {response.status_code}.")
        body, chunks = bytearray(), response.iter_raw()  # Nothing is decompressed.
        declared = int(response.headers.get("content-length", 0))
        while max(declared, len(body)) <= MAX_BYTES and (chunk := next(chunks, None)) is not None:
            body += chunk
    if max(declared, len(body)) > MAX_BYTES:
        raise RequestError(f"is larger than {MAX_BYTES >> 20} MiB. Use a smaller file.")
    if time.monotonic() >= deadline:
        raise TimeoutError
    return bytes(body)


@cache
def _system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
