"""What every request passes through: its id, who may send it, the count and the log line."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.server.errors import ApiError
from engine.server.guards.failures import reason_for_log
from engine.server.guards.hosts import Hosts
from engine.server.guards.keys import Keys
from engine.server.guards.origins import shared_with
from engine.server.routes import dialect_of
from engine.server.service import Service, logger
from engine.server.settings import ServerSettings
from engine.server.transport import ErrorResponse

_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_CLIENT_LEFT = 499  # nginx's code.
_POLLED = ("/health", "/metrics")


class Gate:
    """It puts `request_id` and `tenant` in the scope. Whatever fails a request puts its `ApiError`
    there, as `failure`."""

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        settings: ServerSettings,
        hosts: Hosts,
        routes: Sequence[Route],
        replies: Counter[tuple[str, int]],
    ) -> None:
        self._app = app
        self._service = service
        self._hosts = hosts
        self._keys = Keys(settings.api_key or ())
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
        id_headers = [(b"x-request-id", request_id)]
        if dialect_of(scope) == "anthropic":
            id_headers.append((b"request-id", request_id))
        route, status, finished = self._route(scope["path"]), _CLIENT_LEFT, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, finished
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *id_headers]
            elif not message.get("more_body"):
                finished = True
                self._replies[route, status] += 1  # Before the client can ask for the count.
            await send(message)

        try:
            await self._admit(scope, headers)(scope, receive, send_with_id)
        finally:
            if not finished:
                status = _CLIENT_LEFT
                self._replies[route, status] += 1
            if self._log and not (route in _POLLED and status == 200):
                seconds = time.perf_counter() - started
                line = (scope["method"], route, status, seconds, scope["request_id"])
                logger.info("%s %s %d %.3fs %s%s", *line, self._why(scope, status))

    def _route(self, path: str) -> str:
        """The path is the client's own text, so it is neither logged nor a label."""
        found = (route.path_format for route in self._routes if route.path_regex.match(path))
        return next(found, "other")

    def _why(self, scope: Scope, status: int) -> str:
        if failure := scope.get("failure"):
            return f" {reason_for_log(failure, self._service)}"
        return " The connection closed before the reply's end." if status == _CLIENT_LEFT else ""

    def _admit(self, scope: Scope, headers: dict[bytes, bytes]) -> ASGIApp:
        """What answers the request: the application, or a refusal."""
        try:
            self._hosts.check(headers, scope["server"][0])
        except ApiError as error:
            return ErrorResponse(error)
        if b"origin" not in headers:
            return self._for_key(scope, headers)
        if self._hosts.shares_with(origin := headers[b"origin"].decode("latin-1")):
            return shared_with(origin, self._for_key(scope, headers))
        if scope["method"] == "OPTIONS":
            message = "Pages of this origin may not call the server. List it in --allowed-origins."
            return ErrorResponse(ApiError(message, code="forbidden_origin"))
        return self._for_key(scope, headers)

    def _for_key(self, scope: Scope, headers: dict[bytes, bytes]) -> ASGIApp:
        scope["tenant"] = self._keys.tenant_in(headers)
        if scope["tenant"] is None and scope["path"] != "/health":
            return _unauthorized(scope["path"])
        # A browser sends any site's form or text here unasked, but JSON only with CORS's leave.
        if scope["method"] == "POST" and b"origin" in headers:
            media_type = headers.get(b"content-type", b"").partition(b";")[0]
            if media_type.strip().lower() != b"application/json":
                message = "A request from a web page needs `Content-Type: application/json`."
                return ErrorResponse(ApiError(message, code="forbidden_origin"))
        return self._app


def _unauthorized(path: str) -> ErrorResponse:
    message = (
        "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or "
        "`x-api-key: KEY`."
    )
    response = ErrorResponse(ApiError(message, code="invalid_api_key"))
    if path == "/":
        response.headers["www-authenticate"] = 'Basic realm="The API key is the password"'
    return response
