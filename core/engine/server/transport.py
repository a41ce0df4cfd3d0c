"""Carrying an endpoint over HTTP: a bounded upload, the reply, and a client that leaves."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Executor

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.server.dialects.responses.store import StoreAccess
from engine.server.endpoints import Endpoint
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.long_replies import write_reply
from engine.server.protocol.base import Body, read_json, write_json
from engine.server.routes import dialect_of, error_body
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.streams import Stream

_LARGE_BYTES = 1 << 18
_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
)
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def json_response(body: object) -> Response:
    return Response(write_json(body), media_type="application/json")


class ErrorResponse(Response):
    """An error, in the shape of the API that was called."""

    media_type = "application/json"

    def __init__(self, error: ApiError) -> None:
        super().__init__(None, error.status, _ERROR_HEADERS.get(error.status))
        self._error = error.copy()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["failure"] = self._error
        self.body = write_json(error_body(dialect_of(scope), self._error, scope["request_id"]))
        self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


class JsonEndpoint:
    """The ASGI application of one POST route."""

    def __init__(
        self, endpoint: Endpoint, service: Service, settings: ServerSettings, parser: Executor
    ) -> None:
        """Large bodies take turns on `parser`, so that many stall the server no more than one."""
        self._endpoint = endpoint
        self._service = service
        self._settings = settings
        self._parser = parser

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read_body(scope, receive)
        except ApiError as error:
            return await ErrorResponse(error)(scope, receive, send)
        if body is None:
            return
        responses = StoreAccess(scope["app"].state.responses, scope["tenant"])
        job = Job(self._service, scope["request_id"], len(body), responses=responses)
        answer = asyncio.ensure_future(self._answer(job, body, scope, receive, send))
        gone = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        try:
            await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            gone.cancel()
            job.close()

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

    async def _answer(
        self, job: Job, body: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        def parse() -> Body:
            return self._endpoint.parse(read_json(body), scope["tenant"])

        try:
            if len(body) > _LARGE_BYTES:
                request = await asyncio.wrap_future(self._parser.submit(parse))
            else:
                request = await job.run(parse)
            reply = await self._endpoint.serve(job, request)
            if not isinstance(reply, dict):
                return await _stream(reply, scope, send)
            response = Response(await write_reply(reply), media_type="application/json")
        except Exception as error:
            job.close()
            response = ErrorResponse(job.explain(error))
        await response(scope, receive, send)


async def _stream(events: AsyncIterator[bytes], scope: Scope, send: Send) -> None:
    """Events that end in a failure raise it, once they have told the client."""
    stream = events if isinstance(events, Stream) else Stream(events)
    headers = [(b"content-type", f"{stream.media_type}; charset=utf-8".encode()), *_STREAM_HEADERS]

    async def write(data: bytes) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        await stream.write_to(write)
    except ApiError as error:
        scope["failure"] = error.copy()
    await send({"type": "http.response.body"})
