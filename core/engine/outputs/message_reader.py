"""A reply's events, and how a chat's text is read back into reasoning, content and calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.grammar.reply_format import ReplyFormat, new_call_id
from engine.inputs.tokenizer import ModelTokenizer
from engine.outputs.parser import CallDelta, ReplyParser
from engine.outputs.results import CompletionOutput, Logprob, RequestOutput


@dataclass(slots=True, kw_only=True)
class ReplyEvent:
    """What is new in one choice. Every HTTP dialect writes its reply from these."""

    index: int
    """Choice `c` of prompt `p` has the index `p * n + c`."""
    output: RequestOutput
    """For its prompt, and in the last event its times."""
    reasoning: str = ""
    content: str
    calls: Sequence[CallDelta] = ()
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]]
    """Empty unless they were asked for."""
    finish_reason: str | None
    """In a choice's last event: stop, length, tool_calls or abort."""
    stop_string: str | None
    reasoning_tokens: int = 0
    """All of a choice's, in its last event."""

    @classmethod
    def of(cls, index: int, output: RequestOutput, choice: CompletionOutput) -> "ReplyEvent":
        """With all of the text as content."""
        return cls(
            index=index,
            output=output,
            content=choice.text,
            token_ids=choice.token_ids,
            logprobs=choice.logprobs or [],
            finish_reason=choice.finish_reason,
            stop_string=choice.stop_reason if isinstance(choice.stop_reason, str) else None,
        )


class MessageReader:
    """Reads one choice of a chat, whole or in parts, with the same result."""

    def __init__(
        self, tokenizer: ModelTokenizer, format: ReplyFormat, parser: ReplyParser | None
    ) -> None:
        """A reply that can have no markup needs no parser."""
        self._tokenizer = tokenizer
        self._format = format
        self._parser = parser
        self._tokens: list[int] = []
        self._reasoned = False

    def read(self, event: ReplyEvent) -> None:
        """Move what is not content to its own fields."""
        last, stopped = event.finish_reason is not None, event.finish_reason == "stop"
        if stopped and event.token_ids and event.token_ids[-1] in self._tokenizer.special_ids:
            event.logprobs = event.logprobs[:-1]  # The end of a turn is no part of its message.
        if self._parser is None:
            return
        event.reasoning, event.content, calls = self._parser.feed(event.content, last=last)
        event.calls = [
            call if call.name is None else replace(call, id=new_call_id(self._format.calls))
            for call in calls
        ]
        self._tokens += event.token_ids
        self._reasoned |= bool(event.reasoning)
        if last and self._reasoned:
            event.reasoning_tokens = self._count_reasoning()
        if stopped and self._parser.made_calls:
            event.finish_reason = "tool_calls"

    def _count_reasoning(self) -> int:
        assert self._format.reasoning
        end, recent = self._format.reasoning.close.strip().encode(), b""
        for count, token in enumerate(self._tokens, 1):
            recent = recent[-len(end) :] + self._tokenizer.token_bytes(token)
            if end in recent:
                return count
        return len(self._tokens)
