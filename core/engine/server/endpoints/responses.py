"""/v1/responses, without state: a chat turn in another shape."""

import secrets
import time
from collections.abc import AsyncIterator

from engine.server.endpoints.chat import start_turn
from engine.server.endpoints.choices import Usage
from engine.server.endpoints.response_input import as_chat
from engine.server.endpoints.response_items import Event, OutputItems
from engine.server.job import Job, Reply
from engine.server.message_reader import MessageReader, Piece
from engine.server.protocol.base import Json, write_json
from engine.server.protocol.responses import ResponsesRequest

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
    turn = await start_turn(job, await job.run(as_chat, request))
    response = _Response(job, request, MessageReader(job.service, turn))
    if request.stream:
        return response.stream()
    async for _ in response.generate():
        pass
    return response.body


class _Response:
    def __init__(self, job: Job, request: ResponsesRequest, reader: MessageReader) -> None:
        self._job = job
        self._reader = reader
        self._items = OutputItems(job.service.tool_format)
        self._sequence = 0
        self.body = _opening(request, job.model)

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
        yield [*events, (status, {"response": self.body})]

    async def stream(self) -> AsyncIterator[bytes]:
        yield self._encode([(name, {"response": self.body}) for name in ("created", "in_progress")])
        try:
            async for events in self.generate():
                yield self._encode(events)
        except Exception as error:
            cause = self._job.explain(error)
            code = "server_error" if cause.status >= 500 else "invalid_prompt"
            self.body |= {"status": "failed", "error": {"code": code, "message": cause.message}}
            yield self._encode([("failed", {"response": self.body})])
            raise cause from None

    def _encode(self, events: list[Event]) -> bytes:
        encoded = []
        for name, fields in events:
            event = {"type": f"response.{name}", "sequence_number": self._sequence, **fields}
            data = write_json(event)
            encoded.append(b"event: response.%b\ndata: %b\n\n" % (name.encode(), data))
            self._sequence += 1
        return b"".join(encoded)


def _opening(request: ResponsesRequest, model: str) -> Json:
    """The response before anything is generated. It repeats the request's settings."""
    given = request.model_dump(
        include={"tools", "tool_choice", "text", "reasoning"}, by_alias=True, exclude_unset=True
    )
    repeated = (
        *("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"),
        *("top_logprobs", "prompt_cache_key", "safety_identifier", "user"),
    )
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
        "store": False,
        "previous_response_id": None,
        "truncation": "disabled",
        "metadata": request.metadata or {},
        "tools": given.get("tools", []),
        "tool_choice": given.get("tool_choice", "auto"),
        "text": text,
        "reasoning": given.get("reasoning"),
        **{name: getattr(request, name) for name in repeated},
    }
