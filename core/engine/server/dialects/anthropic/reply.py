"""Anthropic's /v1/messages and /v1/messages/count_tokens: a chat turn in another shape."""

import secrets
from collections.abc import AsyncIterator

from engine.api import CompletionOutput
from engine.grammar.reply_format import new_call_id
from engine.outputs.message_reader import MessageReader, Piece
from engine.server.dialects.anthropic.blocks import ContentBlocks
from engine.server.dialects.anthropic.body import CountTokensRequest, MessagesRequest
from engine.server.dialects.anthropic.request import as_chat, as_text_to_count
from engine.server.dialects.openai.tokens import tokenize
from engine.server.endpoints.chat import start_turn
from engine.server.endpoints.choices import Usage
from engine.server.job import Job, Reply
from engine.server.protocol.base import Json
from engine.server.routes import error_body
from engine.server.streams import Stream, named_event

_RENAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}


async def create_message(job: Job, request: MessagesRequest) -> Reply:
    """Answer a chat, in Anthropic's shape."""
    job.renames |= _RENAMES
    turn = await start_turn(job, await job.run(as_chat, request))
    message = _Message(job, MessageReader(job.service, turn), request.max_tokens)
    if request.stream:
        return Stream(message.stream(), message.ping)
    async for _ in message.generate():
        pass
    return message.body()


async def count_tokens(job: Job, request: CountTokensRequest) -> Reply:
    """Count the tokens of a chat in Anthropic's shape."""
    job.renames |= _RENAMES
    counted = await tokenize(job, await job.run(as_text_to_count, request))
    assert isinstance(counted, dict)
    return {"input_tokens": counted["count"]}


class _Message:
    def __init__(self, job: Job, reader: MessageReader, max_tokens: int) -> None:
        self._job = job
        self._reader = reader
        self._max_tokens = max_tokens
        self._id = f"msg_{secrets.token_hex(16)}"
        self._content = ContentBlocks(lambda: new_call_id(job.service.tool_format))
        self._usage = Usage()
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

    async def generate(self) -> AsyncIterator[list[Json]]:
        async for number, output in self._job.outputs():
            self._usage.add(number, output)
            events = self._opening()
            for choice in output.outputs:
                piece = self._reader.read(choice)
                self._usage.reasoning += piece.reasoning_tokens
                events += self._content.add(piece)
                if piece.finish_reason:
                    self._ending = self._why(piece, choice)
            yield events
        ending = {"type": "message_delta", "delta": self._ending, "usage": self._counts()}
        yield [*self._content.finish(), ending, {"type": "message_stop"}]

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            async for events in self.generate():
                yield b"".join(map(named_event, events))
        except Exception as error:
            cause = self._job.explain(error)
            yield named_event(error_body("anthropic", cause, self._job.id))
            raise cause from None

    def ping(self) -> bytes:
        return b"".join(map(named_event, [*self._opening(), {"type": "ping"}]))

    def _opening(self) -> list[Json]:
        """It waits for the first output, which says how much was cached, or for the first ping."""
        started, self._started = self._started, True
        return [] if started else [{"type": "message_start", "message": self.body()}]

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": len(self._job.prompt_token_ids) - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }

    def _why(self, piece: Piece, choice: CompletionOutput) -> Json:
        reason, sequence = "end_turn", None
        if piece.finish_reason == "tool_calls":
            reason = "tool_use"
        elif piece.finish_reason == "length":
            usage, context = self._usage, self._job.service.llm.max_model_len
            # The server may have a limit of its own, below the request's.
            full = (
                usage.completion < self._max_tokens and usage.prompt + usage.completion >= context
            )
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif isinstance(choice.stop_reason, str):
            reason, sequence = "stop_sequence", choice.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}
