"""/v1/responses: a chat turn in another shape."""

import secrets
import time
from collections.abc import AsyncIterator

from engine.outputs.message_reader import MessageReader, Piece
from engine.server.dialects.responses.body import ResponsesRequest
from engine.server.dialects.responses.history import gather_history, stored_item
from engine.server.dialects.responses.items import Event, OutputItems
from engine.server.dialects.responses.request import as_chat
from engine.server.dialects.responses.store import Item, Record, StoreAccess
from engine.server.dialects.responses.tools import Toolset
from engine.server.dialects.responses.tools_body import HostedTool
from engine.server.endpoints.chat import start_turn
from engine.server.endpoints.choices import Usage
from engine.server.job import Job, Reply
from engine.server.long_replies import write_reply
from engine.server.protocol.base import Json
from engine.server.streams import Stream, named_event

_RENAMES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


async def respond(job: Job, request: ResponsesRequest) -> Reply:
    """Answer a chat, in the Responses shape."""
    job.renames |= _RENAMES
    access = job.responses if request.store else None
    history = await gather_history(job, request, to_store=access is not None)
    tools = await job.run(Toolset, request.tools)
    turn = await start_turn(job, await job.run(as_chat, request, history.items, tools))
    packs = "reasoning.encrypted_content" in request.include or not access
    items = OutputItems(job.service.tool_format, tools.targets, packs_reasoning=packs)
    opening = _opening(request, job.model) | {"store": access is not None}
    response = _Response(job, opening, MessageReader(job.service, turn), items, history.stored)
    if request.stream:
        return Stream(response.stream(), response.keep_alive)
    async for _ in response.generate():
        pass
    return response.body


class _Response:
    def __init__(
        self, job: Job, opening: Json, reader: MessageReader, items: OutputItems, inputs: list[Item]
    ) -> None:
        self._job = job
        self._opening = opening
        self._reader = reader
        self._items = items
        self._inputs = inputs
        self._sequence = 0
        self.body = dict(opening)

    async def generate(self) -> AsyncIterator[list[Event]]:
        usage, piece = Usage(), Piece()
        async for number, output in self._job.outputs():
            usage.add(number, output)
            for choice in output.outputs:
                piece = self._reader.read(choice)
                yield self._items.add(piece)
        status = "incomplete" if piece.finish_reason == "length" else "completed"
        events = self._items.finish(status)
        self.body |= {"status": status, "output": self._items.items}
        self.body["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": piece.reasoning_tokens},
            "total_tokens": usage.prompt + usage.completion,
        }
        if status == "incomplete":
            self.body["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.body["completed_at"] = int(time.time())
        if self.body["store"] and self._job.responses:  # Before the client can ask for it.
            self.body["store"] = await self._store(self._job.responses)
        yield [*events, (status, {"response": self.body})]

    async def _store(self, access: StoreAccess) -> bool:
        items = (*self._inputs, *map(stored_item, self._items.items))
        record = Record(await write_reply(self.body), items, len(self._inputs))
        return access.store.add(access.tenant, self.body["id"], record)

    def keep_alive(self) -> bytes:
        """An event, since a comment does not reset Codex's idle timer."""
        return self._encode([("in_progress", {"response": self._opening})])

    async def stream(self) -> AsyncIterator[bytes]:
        yield self._encode([(name, {"response": self.body}) for name in ("created", "in_progress")])
        try:
            async for events in self.generate():
                yield self._encode(events)
        except Exception as error:
            cause = self._job.explain(error)
            code = "server_error" if cause.status >= 500 else "invalid_prompt"
            self.body |= {"status": "failed", "error": {"code": code, "message": cause.message}}
            self.body["store"] = False
            yield self._encode([("failed", {"response": self.body})])
            raise cause from None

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
