"""The routes that pause or profile the engine. Each is there only if its flag was given."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from engine.api import AsyncLLM, EngineStoppedError
from engine.plugin import EngineError
from engine.server.endpoint import EVERY_TASK, Reply
from engine.server.errors import ApiError
from engine.server.job import Job


async def is_sleeping(job: Job, request: Request) -> Reply:
    """Whether the engine is asleep."""
    return {"is_sleeping": await job.service.llm.is_sleeping()}


async def sleep(job: Job, request: Request) -> Reply:
    """Free the KV cache, and at level 2 the weights too."""
    if (level := request.query_params.get("level", "1").strip()) not in ("1", "2"):
        raise ApiError("`level` must be 1 (free the KV cache) or 2 (the weights too).", "level")
    async with _command(job, request, takes="level") as llm:
        await llm.sleep(int(level))
    return await is_sleeping(job, request)


async def wake_up(job: Job, request: Request) -> Reply:
    """Take the memory back, and serve again."""
    async with _command(job, request) as llm:
        await llm.wake_up()
    return await is_sleeping(job, request)


async def start_profile(job: Job, request: Request) -> Reply:
    """Start a profile."""
    async with _command(job, request, takes="model") as llm:
        await llm.start_profile()
    return {"is_profiling": True}


async def stop_profile(job: Job, request: Request) -> Reply:
    """Write the profile, and return its table of time by op."""
    async with _command(job, request, takes="model") as llm:
        summary = await llm.stop_profile()
    return {"is_profiling": False, "summary": summary}


@asynccontextmanager
async def _command(job: Job, request: Request, takes: str | None = None) -> AsyncIterator[AsyncLLM]:
    """`takes` is the query parameter that the route has, if any."""
    if "origin" in request.headers:  # Not even the pages that a proxy lets use the model.
        message = "This route does not serve browsers. Use curl, say."
        raise ApiError(message, code="forbidden_origin")
    if unknown := [name[:64] for name in request.query_params if name != takes]:
        message = f"{unknown[0]}: unknown parameter. Remove it."
        raise ApiError(message, unknown[0], code="unknown_parameter")
    await job.find_model(request.query_params.get("model"), EVERY_TASK)
    await job.load()
    try:
        # In turn, or those that wait would hold the threads that requests need.
        async with job.state:
            yield job.service.llm
    except EngineStoppedError as error:
        raise ApiError(str(error), code="engine_stopped") from error
    except EngineError as error:
        raise ApiError(str(error), code="command_failed") from error
