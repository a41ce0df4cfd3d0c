"""Carrying an endpoint over HTTP: a bounded upload, the reply, and a client that leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.server.endpoint import Dialect, Endpoint, Stream
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.models.served import Models
from engine.server.protocol.base import Body
from engine.server.protocol.json_text import read_json, write_json, write_reply
from engine.server.settings import ServerSettings

KEEP_ALIVE_SECONDS = 10.0  # Well under the minute after which proxies give up.

_LARGE_BYTES = 1 << 18
_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
)


class Transport:
    def __init__(
        self, models: Models, settings: ServerSettings, dialects: Iterable[Dialect]
    ) -> None:
        self._models = models
        self._settings = settings
        self._states = {id(dialect): dialect.state(settings) for dialect in dialects}
        # Large bodies take turns, so that many stall the server no more than one.
        self._parser = ThreadPoolExecutor(1, "parser")

    async def answer(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read_body(scope, receive) if endpoint.body else b""
        except ApiError as error:
            return await refuse(error, scope, receive, send)
        if body is None:
            return
        state = self._states[id(scope["dialect"])]
        with Job(self._models, scope["request_id"], len(body), scope["tenant"], state) as job:
            replying = self._reply(endpoint, job, body, scope, receive, send)
            if not endpoint.body:  # A command runs to its end, whoever waits for it.
                return await replying
            # After the body, only a disconnect can come.
            tasks = asyncio.ensure_future(replying), asyncio.ensure_future(receive())
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        """None if the client left."""
        limit, seconds = self._settings.max_body_bytes, self._settings.client_timeout
        declared = int(Headers(scope=scope).get("content-length", 0))
        body = bytearray()
        try:
            async with asyncio.timeout(seconds):
                while max(declared, len(body)) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limit:
                        return bytes(body)
        except TimeoutError:
            raise ApiError(
                f"The request did not arrive within {seconds:g} seconds (--client-timeout).",
                code="request_timeout",
            ) from None
        raise ApiError(
            f"The request is larger than {limit:,} bytes. Split it, or raise --max-body-bytes.",
            code="request_too_large",
        )

    async def _reply(
        self, endpoint: Endpoint, job: Job, body: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            request = await self._parse(endpoint, job, body) if endpoint.body else Request(scope)
            reply = await endpoint.serve(job, request)
            if isinstance(reply, dict):
                reply = Response(await write_reply(reply), media_type="application/json")
        except Exception as error:
            job.close()
            return await refuse(job.explain(error), scope, receive, send)
        if isinstance(reply, Stream):
            await _send_stream(reply, job, scope, send)
        else:
            await reply(scope, receive, send)

    async def _parse(self, endpoint: Endpoint, job: Job, body: bytes) -> Body:
        def parse() -> Body:
            return endpoint.parse(read_json(body))

        if len(body) > _LARGE_BYTES:
            return await asyncio.wrap_future(self._parser.submit(parse))
        return await job.run(parse)


async def refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """Send an error, in the shape of the API that was called."""
    scope["failure"] = error.copy()
    body = write_json(scope["dialect"].error_body(error, scope["request_id"]))
    await Response(body, error.status, error.headers, "application/json")(scope, receive, send)


async def _send_stream(stream: Stream, job: Job, scope: Scope, send: Send) -> None:
    async def write(data: bytes) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": True})

    media_type = f"{scope['dialect'].stream_type}; charset=utf-8".encode()
    headers = [(b"content-type", media_type), *_STREAM_HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        await write_chunks(stream, write)
    except Exception as error:
        job.close()
        scope["failure"] = cause = job.explain(error).copy()
        await write(stream.failure(cause))
    await send({"type": "http.response.body"})


async def write_chunks(stream: Stream, write: Callable[[bytes], Awaitable[None]]) -> None:
    """With a keep-alive in each long silence."""
    clock, turn = asyncio.get_running_loop().time, asyncio.Lock()
    last = clock()

    async def fill_silences() -> None:
        nonlocal last
        while True:
            await asyncio.sleep(last + KEEP_ALIVE_SECONDS - clock())
            async with turn:
                if clock() - last >= KEEP_ALIVE_SECONDS:
                    await write(stream.keep_alive())
                    last = clock()

    filler = asyncio.create_task(fill_silences())
    try:
        async for data in stream.chunks:
            if data:
                async with turn:
                    await write(data)
                    last = clock()
    finally:
        filler.cancel()
