"""What every request passes through: its id, who may send it, the count and the log line."""

import hmac
import re
import secrets
import time
from base64 import b64decode
from collections import Counter
from collections.abc import Sequence

from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.server.errors import ApiError
from engine.server.service import logger
from engine.server.settings import ServerSettings
from engine.server.transport import error_response

_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_CLIENT_LEFT = 499  # nginx's code.
_POLLED = ("/health", "/metrics")


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        routes: Sequence[Route],
        replies: Counter[tuple[str, int]],
    ) -> None:
        self._app = app
        self._key = settings.api_key.encode() if settings.api_key else None
        self._log = settings.enable_log_requests
        self._routes = routes
        self._replies = replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = b"req_" + secrets.token_hex(12).encode()
        scope["request_id"] = request_id.decode()
        status, finished = _CLIENT_LEFT, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, finished
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            elif not message.get("more_body"):
                finished = True
            await send(message)

        app = self._refusal(scope, headers) or self._app
        try:
            await app(scope, receive, send_with_id)
        finally:
            route = self._route(scope["path"])
            status = status if finished else _CLIENT_LEFT
            self._replies[route, status] += 1
            if self._log and not (route in _POLLED and status == 200):
                seconds = time.perf_counter() - started
                line = (scope["method"], route, status, seconds, scope["request_id"])
                logger.info("%s %s %d %.3fs %s", *line)

    def _route(self, path: str) -> str:
        """The path is the client's own text, so it is neither logged nor a label."""
        found = (route.path_format for route in self._routes if route.path_regex.match(path))
        return next(found, "other")

    def _refusal(self, scope: Scope, headers: dict[bytes, bytes]) -> Response | None:
        if scope["path"] != "/health" and not self._admits(headers.get(b"authorization", b"")):
            return _unauthorized(scope["path"])
        # A browser sends any site's form or text here unasked, but JSON only with CORS's leave.
        if scope["method"] == "POST" and b"origin" in headers:
            media_type = headers.get(b"content-type", b"").partition(b";")[0]
            if media_type.strip().lower() != b"application/json":
                message = "A request from a web page needs `Content-Type: application/json`."
                return error_response(ApiError(message, code="forbidden_origin"))
        return None

    def _admits(self, authorization: bytes) -> bool:
        if self._key is None:
            return True
        scheme, _, key = authorization.strip().partition(b" ")
        if scheme.lower() == b"basic":  # A browser's: any user name, with the key as password.
            try:
                key = b64decode(key).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != b"bearer":
            return False
        return hmac.compare_digest(key.strip(), self._key)


def _unauthorized(path: str) -> Response:
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    response = error_response(ApiError(message, code="invalid_api_key"))
    if path == "/":
        response.headers["www-authenticate"] = 'Basic realm="The API key is the password"'
    return response
