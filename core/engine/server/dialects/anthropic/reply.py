"""/v1/messages, its count of tokens, and its errors."""

import secrets
from collections.abc import AsyncIterator

from engine.outputs.message_reader import ReplyEvent
from engine.server.dialects.anthropic.blocks import BlockWriter
from engine.server.dialects.anthropic.body import CountTokensRequest, MessagesRequest
from engine.server.dialects.anthropic.request import as_conversation, as_generation
from engine.server.endpoint import Reply, Stream
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.json_text import Json, named_event

_RENAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "structured_outputs": "output_config.format",
    "reasoning_effort": "output_config.effort",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


async def create_message(job: Job, request: MessagesRequest) -> Reply:
    """Answer a chat, in Anthropic's shape."""
    job.renames |= _RENAMES
    await job.submit(await job.run(as_generation, request))
    message = _MessageWriter(job, request.max_tokens)
    if request.stream:
        chunks = (_encoded(events) async for events in message.events())
        return Stream(chunks, lambda error: named_event(error_body(error, job.id)), message.ping)
    async for _ in message.events():
        pass
    return message.body()


async def count_tokens(job: Job, request: CountTokensRequest) -> Reply:
    """Count the tokens of a chat in Anthropic's shape."""
    job.renames |= _RENAMES
    return {"input_tokens": len(await job.tokenize(await job.run(as_conversation, request)))}


def error_body(error: ApiError, request_id: str) -> Json:
    fault = {
        "type": _ERROR_TYPES.get(error.status, "invalid_request_error"),
        "message": error.message,
    }
    return {"type": "error", "error": fault, "request_id": request_id}


def _encoded(events: list[Json]) -> bytes:
    return b"".join(map(named_event, events))


class _MessageWriter:
    def __init__(self, job: Job, max_tokens: int) -> None:
        self._job = job
        self._max_tokens = max_tokens
        self._id = f"msg_{secrets.token_hex(16)}"
        self._content = BlockWriter()
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._started = False

    def body(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._job.model,
            "content": list(self._content.blocks),
            **self._ending,
            "usage": self._counts(),
        }

    async def events(self) -> AsyncIterator[list[Json]]:
        async for event in self._job.events():
            yield self._opening() + self._content.add(event)
            if event.finish_reason:
                self._ending = self._why(event)
        ending = {"type": "message_delta", "delta": self._ending, "usage": self._counts()}
        yield [*self._content.finish(), ending, {"type": "message_stop"}]

    def ping(self) -> bytes:
        return _encoded([*self._opening(), {"type": "ping"}])

    def _opening(self) -> list[Json]:
        """It waits for the first event, which says how much was cached, or for the first ping."""
        started, self._started = self._started, True
        return [] if started else [{"type": "message_start", "message": self.body()}]

    def _counts(self) -> Json:
        usage = self._job.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }

    def _why(self, event: ReplyEvent) -> Json:
        reason, sequence = "end_turn", None
        if event.finish_reason == "tool_calls":
            reason = "tool_use"
        elif event.finish_reason == "length":
            usage, context = self._job.usage, self._job.service.llm.max_model_len
            # The server may have a limit of its own, below the request's.
            full = (
                usage.completion < self._max_tokens and usage.prompt + usage.completion >= context
            )
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif event.stop_string:
            reason, sequence = "stop_sequence", event.stop_string
        return {"stop_reason": reason, "stop_sequence": sequence}
