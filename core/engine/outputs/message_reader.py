"""From the model's text back to a message: its reasoning, content and calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.api import CompletionOutput
from engine.api.generation import Turn
from engine.outputs.parser import CallDelta, ReplyParser
from engine.server.logprobs import chat_logprobs
from engine.server.protocol.base import Json
from engine.server.service import Service


@dataclass(slots=True)
class Piece:
    """What one output of the engine adds to a message."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallDelta] = ()
    logprobs: list[Json] | None = None
    finish_reason: str | None = None
    reasoning_tokens: int = 0


class MessageReader:
    """Reads one choice, whole or in parts, with the same result."""

    def __init__(self, service: Service, turn: Turn) -> None:
        self._tokenizer = service.tokenizer
        self._top = turn.params.logprobs
        self._format = service.format
        self._parser = None
        if turn.marked:
            functions = turn.calls.functions if turn.calls else ()
            tools = {function.name: function.parameters for function in functions}
            self._parser = ReplyParser(
                service.format, turn.thinking, tools, only_at_start=turn.has_form
            )
        self._tokens: list[int] = []
        self._reasoned = False

    def read(self, choice: CompletionOutput) -> Piece:
        last = choice.finish_reason is not None
        piece = Piece(content=choice.text, finish_reason=choice.finish_reason)
        if self._parser:
            piece.reasoning, piece.content, piece.calls = self._parser.feed(choice.text, last=last)
            self._tokens += choice.token_ids
            self._reasoned |= bool(piece.reasoning)
            if last and self._reasoned:
                piece.reasoning_tokens = self._count_reasoning()
            if choice.finish_reason == "stop" and self._parser.made_calls:
                piece.finish_reason = "tool_calls"
        if self._top is not None:
            scores = choice.logprobs or []
            if choice.finish_reason == "stop" and self._ends_turn(choice):
                scores = scores[:-1]
            piece.logprobs = chat_logprobs(scores, self._top)
        return piece

    def _ends_turn(self, choice: CompletionOutput) -> bool:
        return bool(choice.token_ids) and choice.token_ids[-1] in self._tokenizer.special_ids

    def _count_reasoning(self) -> int:
        assert self._format.reasoning
        end, recent = self._format.reasoning.close.strip().encode(), b""
        for count, token in enumerate(self._tokens, 1):
            recent = recent[-len(end) :] + self._tokenizer.token_bytes(token)
            if end in recent:
                return count
        return len(self._tokens)
