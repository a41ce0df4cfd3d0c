"""What a dialect declares: its routes, and the habits of its API."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.base import Body
from engine.server.protocol.json_text import Json, data_event
from engine.server.settings import ServerSettings


@dataclass(frozen=True)
class Stream:
    """A reply that is sent as it is made. The defaults suit server-sent events."""

    chunks: AsyncIterator[bytes]
    failure: Callable[[ApiError], bytes] = lambda error: data_event(error.body())
    """The last chunk, if `chunks` raises."""
    keep_alive: Callable[[], bytes] = lambda: b": keep-alive\n\n"
    """For a long silence: something that clients accept at any point, and skip."""


Reply = Json | Stream | Response
EVERY_TASK = ("generate", "embed", "classify")


@dataclass(frozen=True)
class Endpoint:
    """One route. /openapi.json is made from these, with each handler's docstring."""

    method: str
    path: str
    handler: Callable[[Job, Any], Awaitable[Reply]]
    """It gets the parsed `body`, or without one Starlette's `Request`."""
    body: type[Body] | None = None
    example: Json = field(default_factory=dict)
    chat_body: type[Body] | None = None
    """In place of `body`, if the request has `messages`."""
    query: Mapping[str, Json] = field(default_factory=dict)
    """The schema of each query parameter."""
    media_type: str = "application/json"
    in_batch: bool = False
    """Whether `engine run-batch` takes it."""
    needs_setting: str | None = None
    """The route is there only if this is set."""
    needs_header: str | None = None
    """For another dialect's path: the header that tells this one's clients apart."""
    tasks: Sequence[str] = ("generate",)
    """Those of the models that it can use. A request that names no model prefers the first."""
    loads: bool = True
    """Whether a body's model is loaded before the handler runs. If not, it may call `job.load`."""

    def parse(self, data: object) -> Body:
        is_chat = isinstance(data, dict) and data.get("messages") is not None
        body = self.chat_body if self.chat_body and is_chat else self.body
        assert body
        return body.parse(data)

    async def serve(self, job: Job, request: Any) -> Reply:
        if isinstance(request, Body):
            await job.find_model(request.model or None, self.tasks)
            if self.loads:
                await job.load()
        elif "model" in request.path_params:
            await job.find_model(request.path_params["model"], self.tasks)
        return await self.handler(job, request)

    async def answer(self, job: Job, data: object) -> Reply:
        """For a body that did not come over HTTP."""
        return await self.serve(job, await job.run(self.parse, data))


@dataclass(frozen=True)
class Dialect:
    """One API. The defaults are OpenAI's habits."""

    endpoints: Sequence[Endpoint]
    error_body: Callable[[ApiError, str], Json] = lambda error, request_id: error.body()
    key_header: str | None = None
    """Where its clients send the API key, if not in `Authorization`."""
    id_header: str | None = None
    """Where they look for the request's id, if not in `X-Request-Id`."""
    stream_type: str = "text/event-stream"
    prefix: str | None = None
    """A path under this that has no route is refused in this dialect's shape."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """For paths of its API that this server lacks: what to do instead."""
    state: Callable[[ServerSettings], object] = lambda settings: None
    """Makes what its handlers share, as `job.state`."""
