"""The ASGI application: every route, behind the gate."""

import asyncio
from collections import Counter

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from engine.server.endpoints import ENDPOINTS
from engine.server.errors import ApiError
from engine.server.gate import Gate
from engine.server.operator import PROFILE_ROUTES, SLEEP_ROUTES
from engine.server.pages import PAGES
from engine.server.service import Service
from engine.server.settings import ServerSettings
from engine.server.transport import JsonEndpoint, error_response


def create_app(service: Service, settings: ServerSettings) -> ASGIApp:
    routes = [
        Route(path, JsonEndpoint(endpoint, service, settings), methods=["POST"])
        for path, endpoint in ENDPOINTS.items()
    ]
    routes += PAGES
    if settings.enable_sleep_mode:
        routes += SLEEP_ROUTES
    if service.loaded.config.profile_dir:
        routes += PROFILE_ROUTES
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, ApiError: _refuse})
    app.router.redirect_slashes = False
    app.state.service = service
    app.state.settings = settings
    app.state.replies = Counter()  # By route and status.
    app.state.command_lock = asyncio.Lock()
    return Gate(app, settings, routes, app.state.replies)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    hint = f"Use /v1{path}." if f"/v1{path}" in (*ENDPOINTS, "/v1/models") else "See /openapi.json."
    code = "method_not_allowed" if error.status_code == 405 else "unknown_url"
    message = f"There is no route {request.method} {path}. {hint}"
    response = error_response(ApiError(message, code=code))
    response.headers.update(error.headers or {})
    return response
