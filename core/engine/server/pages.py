"""The GET routes. /openapi.json shows their docstrings. Some import what they need when asked."""

import asyncio
import secrets
from importlib import metadata, resources

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.server.dialects.ollama.models import (
    OLLAMA_API_VERSION,
    anthropic_card,
    ollama_card,
    ollama_running,
)
from engine.server.errors import ApiError
from engine.server.protocol.base import Json
from engine.server.routes import dialect_of
from engine.server.service import Service
from engine.server.transport import json_response, service_of


async def health(request: Request) -> Response:
    """200 while the engine makes progress, else 503."""
    stats = service_of(request).llm.stats()
    if stats.stopped:
        raise ApiError("The engine has stopped.", code="engine_stopped")
    if stats.stalled_seconds > request.app.state.settings.stall_timeout:
        message = f"The engine has made no progress for {stats.stalled_seconds:.0f} seconds."
        raise ApiError(message, code="engine_stalled")
    return json_response({"status": "ok"})


async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    from engine.server.metrics import CONTENT_TYPE, Metrics

    loaded = service_of(request).loaded
    scrape = Metrics(loaded.router.stats(), loaded.latencies, request.app.state.replies)
    return Response(scrape.render(), media_type=CONTENT_TYPE)


async def models(request: Request) -> Response:
    """List the served model and its adapters."""
    service = service_of(request)
    if dialect_of(request.scope) == "anthropic":
        cards = [anthropic_card(service, name) for name in service.names]
        ends = {"first_id": service.names[0], "last_id": service.names[-1]}
        return json_response({"data": cards, "has_more": False, **ends})
    cards = [_model_card(service, name) for name in service.names]
    return json_response({"object": "list", "data": cards})


async def model(request: Request) -> Response:
    """Describe the served model, or an adapter."""
    service = service_of(request)
    name = service.find_model(request.path_params["model"])
    card = anthropic_card if dialect_of(request.scope) == "anthropic" else _model_card
    return json_response(card(service, name))


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "parent": service.name if name in service.loaded.adapters else None,
        "object": "model",
        "created": service.created,
        "owned_by": "engine",
        "max_model_len": service.llm.max_model_len,
    }


async def ollama_tags(request: Request) -> Response:
    """List the served model and its adapters, in Ollama's shape."""
    service = service_of(request)
    return json_response({"models": [ollama_card(service, name) for name in service.names]})


async def ollama_ps(request: Request) -> Response:
    """List the models that are awake, in Ollama's shape."""
    service = service_of(request)
    names = [] if service.loaded.is_sleeping() else service.names
    return json_response({"models": [ollama_running(service, name) for name in names]})


async def ollama_version(request: Request) -> Response:
    """The release of Ollama whose API this follows."""
    return json_response({"version": OLLAMA_API_VERSION})


async def version(request: Request) -> Response:
    """The version, the platform and the start-up lines."""
    service = service_of(request)
    return json_response(
        {
            "version": metadata.version("engine"),
            "model": service.name,
            "platform": service.loaded.selection.platform.name,
            "details": dict(service.llm.notes),
        }
    )


async def openapi(request: Request) -> Response:
    """This description."""
    from engine.server.openapi import build_openapi

    name, routes = service_of(request).name, request.app.routes
    return json_response(await asyncio.to_thread(build_openapi, name, routes))


async def home(request: Request) -> Response:
    """A page to chat on."""
    nonce = secrets.token_urlsafe()
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
    headers = {"content-security-policy": policy}
    return Response(page.replace("NONCE", nonce), headers=headers, media_type="text/html")


PAGES = [
    Route("/", home),
    Route("/health", health),
    Route("/metrics", metrics),
    Route("/openapi.json", openapi),
    Route("/version", version),
    Route("/v1/models", models),
    Route("/v1/models/{model:path}", model),
    Route("/api/tags", ollama_tags),
    Route("/api/ps", ollama_ps),
    Route("/api/version", ollama_version),
]
