"""Carrying an endpoint over HTTP: a bounded upload, the reply, and a client that leaves."""

import asyncio
from collections.abc import AsyncIterator

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.server.endpoints import Endpoint
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.base import read_json, write_json
from engine.server.service import Service
from engine.server.settings import ServerSettings

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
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


def json_response(body: object, status: int = 200) -> Response:
    return Response(write_json(body), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status)


class JsonEndpoint:
    """The ASGI application of one POST route."""

    def __init__(self, endpoint: Endpoint, service: Service, settings: ServerSettings) -> None:
        self._endpoint = endpoint
        self._service = service
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read_body(scope, receive)
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        if body is None:
            return
        job = Job(self._service, scope["request_id"], len(body))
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
        try:
            reply = await self._endpoint.answer(job, await job.run(read_json, body))
            if not isinstance(reply, dict):
                return await _stream(reply, send)
            response = json_response(reply)
        except Exception as error:
            job.close()
            response = error_response(job.explain(error))
        await response(scope, receive, send)


async def _stream(events: AsyncIterator[bytes], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    async for data in events:
        await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body"})
