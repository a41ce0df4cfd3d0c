"""The routes that pause or profile the engine. Each is there only if its flag was given."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.api import AsyncLLM, EngineStoppedError
from engine.plugin import EngineError
from engine.server.errors import ApiError
from engine.server.transport import json_response, service_of


async def is_sleeping(request: Request) -> Response:
    """Whether the engine is asleep."""
    return json_response({"is_sleeping": await service_of(request).llm.is_sleeping()})


async def sleep(request: Request) -> Response:
    """Free the KV cache, and at level 2 the weights too."""
    if (level := request.query_params.get("level", "1").strip()) not in ("1", "2"):
        raise ApiError("`level` must be 1 (free the KV cache) or 2 (the weights too).", "level")
    async with _command(request, takes="level") as llm:
        await llm.sleep(int(level))
    return await is_sleeping(request)


async def wake_up(request: Request) -> Response:
    """Take the memory back, and serve again."""
    async with _command(request) as llm:
        await llm.wake_up()
    return await is_sleeping(request)


async def start_profile(request: Request) -> Response:
    """Start a profile."""
    async with _command(request) as llm:
        await llm.start_profile()
    return json_response({"is_profiling": True})


async def stop_profile(request: Request) -> Response:
    """Write the profile, and return its table of time by op."""
    async with _command(request) as llm:
        summary = await llm.stop_profile()
    return json_response({"is_profiling": False, "summary": summary})


@asynccontextmanager
async def _command(request: Request, takes: str | None = None) -> AsyncIterator[AsyncLLM]:
    """`takes` is the query parameter that the route has, if any."""
    if "origin" in request.headers:  # Not even the pages that a proxy lets use the model.
        message = "This route does not serve browsers. Use curl, say."
        raise ApiError(message, code="forbidden_origin")
    if unknown := [name[:64] for name in request.query_params if name != takes]:
        message = f"{unknown[0]}: unknown parameter. Remove it."
        raise ApiError(message, unknown[0], code="unknown_parameter")
    try:
        # In turn, or those that wait would hold the threads that requests need.
        async with request.app.state.command_lock:
            yield service_of(request).llm
    except EngineStoppedError as error:
        raise ApiError(str(error), code="engine_stopped") from error
    except EngineError as error:
        raise ApiError(str(error), code="command_failed") from error


SLEEP_ROUTES = [
    Route("/sleep", sleep, methods=["POST"]),
    Route("/wake_up", wake_up, methods=["POST"]),
    Route("/is_sleeping", is_sleeping),
]
PROFILE_ROUTES = [
    Route("/start_profile", start_profile, methods=["POST"]),
    Route("/stop_profile", stop_profile, methods=["POST"]),
]
