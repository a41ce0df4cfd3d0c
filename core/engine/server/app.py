"""What every request passes through: its route and id, the guards, the count and the log line."""

import re
import secrets
import time
from collections import Counter
from functools import partial

from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.server import status
from engine.server.dialects import find_dialects
from engine.server.errors import ApiError
from engine.server.guards.failures import reason_for_log
from engine.server.guards.hosts import Hosts
from engine.server.guards.keys import Keys
from engine.server.guards.origins import check_page_sends_json, shared_with
from engine.server.models.served import Models
from engine.server.page import ASSETS
from engine.server.routes import Destination, Routes
from engine.server.service import logger
from engine.server.settings import ServerSettings
from engine.server.transport import Transport, refuse

_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_CLIENT_LEFT = 499  # nginx's code.
_POLLED = ("/health", "/metrics")


class Application:
    """The ASGI application. It puts itself, `dialect`, `request_id` and `tenant` in the scope.
    Whatever fails a request puts its `ApiError` there, as `failure`."""

    def __init__(self, models: Models, settings: ServerSettings, on_loopback: bool = True) -> None:
        dialects = [status.DIALECT, *find_dialects()]
        self.settings = settings
        self.routes = Routes(dialects, partial(_is_set, settings, models))
        self.replies: Counter[tuple[str, int]] = Counter()  # By route and status.
        self._models = models
        self._hosts = Hosts(settings, on_loopback)
        self._keys = Keys(settings.api_key or (), [x.key_header for x in dialects if x.key_header])
        self._transport = Transport(models, settings, dialects)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await Router()(scope, receive, send)  # It has no work at start-up.
        started, headers = time.perf_counter(), dict(scope["headers"])
        found = self.routes.find(scope["method"], scope["path"], headers)
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = b"req_" + secrets.token_hex(12).encode()
        scope.update(app=self, dialect=found.dialect, path_params=found.path_params)
        scope["request_id"] = request_id.decode()
        id_headers = [(name.encode(), request_id) for name in _id_headers(found)]
        code, finished = _CLIENT_LEFT, False

        async def send_with_id(message: Message) -> None:
            nonlocal code, finished
            if message["type"] == "http.response.start":
                code = message["status"]
                message["headers"] = [*message["headers"], *id_headers]
            elif not message.get("more_body"):
                finished = True
                self.replies[found.label, code] += 1  # Before the client can ask for the count.
            await send(message)

        try:
            await self._admit(scope, headers, found)(scope, receive, send_with_id)
        finally:
            if not finished:
                code = _CLIENT_LEFT
                self.replies[found.label, code] += 1
            if self.settings.enable_log_requests and not (found.label in _POLLED and code == 200):
                seconds = time.perf_counter() - started
                line = (scope["method"], found.label, code, seconds, scope["request_id"])
                logger.info("%s %s %d %.3fs %s%s", *line, self._why(scope, code))

    def _admit(self, scope: Scope, headers: dict[bytes, bytes], found: Destination) -> ASGIApp:
        """What answers the request: its endpoint, or a refusal."""
        try:
            self._hosts.check(headers, scope["server"][0])
        except ApiError as error:
            return partial(refuse, error)
        if b"origin" in headers:
            if self._hosts.shares_with(origin := headers[b"origin"].decode("latin-1")):
                return shared_with(origin, self._for_key(scope, headers, found), _id_headers(found))
            if scope["method"] == "OPTIONS":
                advice = "List it in --allowed-origins."
                message = f"Pages of this origin may not call the server. {advice}"
                return partial(refuse, ApiError(message, code="forbidden_origin"))
        return self._for_key(scope, headers, found)

    def _for_key(self, scope: Scope, headers: dict[bytes, bytes], found: Destination) -> ASGIApp:
        scope["tenant"] = self._keys.tenant_in(headers)
        if scope["tenant"] is None and scope["path"] != "/health":
            in_browser = scope["path"] == "/" or scope["path"].startswith(ASSETS)
            return partial(refuse, self._keys.refusal(in_browser=in_browser))
        try:
            check_page_sends_json(scope["method"], headers)
        except ApiError as error:
            return partial(refuse, error)
        if isinstance(found.target, ApiError):
            return partial(refuse, found.target)
        return partial(self._transport.answer, found.target)

    def _why(self, scope: Scope, code: int) -> str:
        if failure := scope.get("failure"):
            return f" {reason_for_log(failure, self._models)}"
        return " The connection closed before the reply's end." if code == _CLIENT_LEFT else ""


def _id_headers(found: Destination) -> list[str]:
    return list(filter(None, ("x-request-id", found.dialect.id_header)))


def _is_set(settings: ServerSettings, models: Models, name: str) -> bool:
    holders = [settings] if hasattr(settings, name) else [each.config for each in models.served]
    return any(getattr(holder, name) for holder in holders)
