"""The server's own routes: its health, metrics, version and description, and the chat page."""

import asyncio
from importlib import metadata

from starlette.requests import Request
from starlette.responses import Response

from engine.server.endpoint import Dialect, Endpoint, Reply
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.metrics import CONTENT_TYPE, Metrics
from engine.server.openapi import build_openapi
from engine.server.page import ASSETS, chat_page, page_asset


async def health(job: Job, request: Request) -> Reply:
    """200 while the engine makes progress, else 503. Of several models, no one fails it."""
    if not job.models.sole:
        return {"status": "ok"}
    stats = job.service.llm.stats()
    if stats.stopped:
        raise ApiError("The engine has stopped.", code="engine_stopped")
    if stats.stalled_seconds > request.app.settings.stall_timeout:
        message = f"The engine has made no progress for {stats.stalled_seconds:.0f} seconds."
        raise ApiError(message, code="engine_stalled")
    return {"status": "ok"}


async def metrics(job: Job, request: Request) -> Reply:
    """Prometheus metrics."""
    scrape = Metrics(job.models, request.app.replies)
    return Response(scrape.render(), media_type=CONTENT_TYPE)


async def version(job: Job, request: Request) -> Reply:
    """The version, the platform and the start-up lines."""
    return {
        "version": metadata.version("engine"),
        "model": job.model if job.models.sole else None,
        "platform": job.models.platform,
        "details": job.models.notes,
    }


async def openapi(job: Job, request: Request) -> Reply:
    """This description."""
    names = [model.name for model in job.models.served]
    return await asyncio.to_thread(build_openapi, names, request.app.routes.served)


DIALECT = Dialect(
    [
        Endpoint("GET", "/", chat_page, media_type="text/html"),
        Endpoint("GET", ASSETS + "{file:path}", page_asset, media_type="text/javascript"),
        Endpoint("GET", "/health", health),
        Endpoint("GET", "/metrics", metrics, media_type="text/plain"),
        Endpoint("GET", "/openapi.json", openapi),
        Endpoint("GET", "/version", version),
    ]
)
