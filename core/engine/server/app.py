"""The ASGI application: every route, behind the gate."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from engine.server.dialects.responses.store import ResponseStore
from engine.server.dialects.responses.stored import STORED_RESPONSE_ROUTES
from engine.server.dialects.vllm.control import PROFILE_ROUTES, SLEEP_ROUTES
from engine.server.endpoints import ENDPOINTS
from engine.server.errors import ApiError
from engine.server.gate import Gate
from engine.server.guards.hosts import Hosts
from engine.server.pages import PAGES
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.transport import ErrorResponse, JsonEndpoint


def create_app(service: Service, settings: ServerSettings, on_loopback: bool = True) -> ASGIApp:
    parser = ThreadPoolExecutor(1, "parser")
    routes = [
        Route(path, JsonEndpoint(endpoint, service, settings, parser), methods=["POST"])
        for path, endpoint in ENDPOINTS.items()
    ]
    routes += PAGES
    routes += STORED_RESPONSE_ROUTES
    if settings.enable_sleep_mode:
        routes += SLEEP_ROUTES
    if service.loaded.config.profile_dir:
        routes += PROFILE_ROUTES
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, ApiError: _refuse})
    app.router.redirect_slashes = False
    app.state.service = service
    app.state.settings = settings
    app.state.responses = ResponseStore(settings.response_store_bytes, settings.max_body_bytes)
    app.state.replies = Counter()  # By route and status.
    app.state.command_lock = asyncio.Lock()
    return Gate(app, service, settings, Hosts(settings, on_loopback), routes, app.state.replies)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return ErrorResponse(error)
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    if allowed := (error.headers or {}).get("Allow"):
        code, hint = "method_not_allowed", f"Use {'POST' if 'POST' in allowed else 'GET'}."
    else:
        code, hint = "unknown_url", _way_from(path, request.app.routes)
    message = f"There is no route {request.method} {path!r}. {hint}"
    response = ErrorResponse(ApiError(message, code=code))
    response.headers.update(error.headers or {})
    return response


def _way_from(path: str, routes: Sequence[Route]) -> str:
    """What to do about a path that has no route."""
    bare = re.sub(r"^(/v1)+", "", path).rstrip("/")
    if not bare:
        return "It is the base URL to give a client. The chat page is at /."
    for route in routes:
        if route.path in (bare, f"/v1{bare}"):
            return f"Use {route.path}."
    if bare in ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"):
        return "This server has the model that it was started with. /api/tags lists it."
    for flag, optional in ("--enable-sleep-mode", SLEEP_ROUTES), ("--profile-dir", PROFILE_ROUTES):
        if any(route.path == bare for route in optional):
            return f"Start the server with {flag}."
    return "See /openapi.json."
