"""/v1/responses."""

import secrets
import time
from collections.abc import AsyncIterator

from engine.server.dialects.responses.body import ResponsesRequest
from engine.server.dialects.responses.history import gather_history, stored_item
from engine.server.dialects.responses.items import Event, OutputItems
from engine.server.dialects.responses.request import as_generation
from engine.server.dialects.responses.store import Item, Record
from engine.server.dialects.responses.tools import Toolset
from engine.server.dialects.responses.tools_body import HostedTool
from engine.server.endpoint import Reply, Stream
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.json_text import Json, named_event, write_reply

_RENAMES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}


async def respond(job: Job, request: ResponsesRequest) -> Reply:
    """Answer a chat, in the Responses shape."""
    job.renames |= _RENAMES | request.form_renames("text.format")
    stores = request.store and job.state is not None
    history = await gather_history(job, request, to_store=stores)
    tools = await job.run(Toolset, request.tools)
    await job.submit(await job.run(as_generation, request, history.items, tools))
    packs = "reasoning.encrypted_content" in request.include or not stores
    items = OutputItems(tools.targets, request.top_logprobs, packs_reasoning=packs)
    opening = _opening(request, job.model) | {"store": stores}
    response = _ResponseWriter(job, opening, items, history.stored)
    if request.stream:
        return Stream(response.chunks(), response.failure, response.keep_alive)
    async for _ in response.events():
        pass
    return response.body


class _ResponseWriter:
    def __init__(self, job: Job, opening: Json, items: OutputItems, inputs: list[Item]) -> None:
        self._job = job
        self._opening = opening
        self._items = items
        self._inputs = inputs
        self._sequence = 0
        self.body = dict(opening)

    async def events(self) -> AsyncIterator[list[Event]]:
        usage, status = self._job.usage, "completed"
        async for event in self._job.events():
            status = "incomplete" if event.finish_reason == "length" else status
            yield self._items.add(event)
        events = self._items.finish(status)
        self.body |= {"status": status, "output": self._items.items}
        self.body["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        if status == "incomplete":
            self.body["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.body["completed_at"] = int(time.time())
        if self.body["store"]:  # Before the client can ask for it.
            items = (*self._inputs, *map(stored_item, self._items.items))
            record = Record(await write_reply(self.body), items, len(self._inputs))
            self.body["store"] = self._job.state.add(self._job.tenant, self.body["id"], record)
        yield [*events, (status, {"response": self.body})]

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self._encode([(name, {"response": self.body}) for name in ("created", "in_progress")])
        async for events in self.events():
            yield self._encode(events)

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        ending = {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._encode([("failed", {"response": self.body | ending | {"store": False}})])

    def keep_alive(self) -> bytes:
        """An event, since a comment does not reset Codex's idle timer."""
        return self._encode([("in_progress", {"response": self._opening})])

    def _encode(self, events: list[Event]) -> bytes:
        encoded = []
        for name, fields in events:
            event = {"type": f"response.{name}", "sequence_number": self._sequence, **fields}
            encoded.append(named_event(event))
            self._sequence += 1
        return b"".join(encoded)


def _opening(request: ResponsesRequest, model: str) -> Json:
    """The response before anything is generated. It repeats the request's settings."""
    given = request.model_dump(
        include={"tool_choice", "text", "reasoning"}, by_alias=True, exclude_unset=True
    )
    repeated = (
        *("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"),
        *("top_logprobs", "prompt_cache_key", "safety_identifier", "user", "previous_response_id"),
    )
    tools = [tool for tool in request.tools if not isinstance(tool, HostedTool)]
    text = given.get("text") or {"format": {"type": "text"}}
    if request.text.format and request.text.format.type == "json_schema":
        text["format"]["name"] = request.text.format.name
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "background": False,
        "truncation": "disabled",
        "metadata": request.metadata or {},
        "tools": [tool.model_dump(exclude_unset=True) for tool in tools],
        "tool_choice": given.get("tool_choice", "auto"),
        "text": text,
        "reasoning": given.get("reasoning"),
        **{name: getattr(request, name) for name in repeated},
    }
