"""The description of how a model writes reasoning, content and calls.

Its strings are patterns: markup as the model writes it, with slots such as «name».
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from engine.grammar.forms import Pairs
from engine.grammar.patterns import ID, KEY, NAME, NUMBER

# From least to most. The second is some templates' word for the first.
EFFORTS = ("none", "no_think", "minimal", "low", "medium", "high", "xhigh", "max")


# Where a reply starts: it may open with reasoning, is inside it, is past it, or is inside its text.
Thinking = Literal["possible", "open", "over", "answering"]


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


THINK = Reasoning("<think>", "</think>")


@dataclass(frozen=True)
class ToolFormat:
    """Calls are: an opening, arguments, then `between` and arguments for each further one, closing.

    Each tuple holds alternatives. The first is the template's own.
    """

    name: str
    openings: tuple[str, ...]
    """Where no text comes first."""
    after_text: tuple[str, ...]
    """The openings that may follow text."""
    between: tuple[str, ...]
    """None, if the model makes one call a turn."""
    closing: str
    pairs: Pairs | None = None
    """Without them, the arguments are a JSON object."""
    history: Literal["template", "content", "generic"] = "template"
    """Who writes earlier calls: the template, `write`, or the prompt that also lists the tools."""
    short_ids: bool = False
    """The template insists on ids of nine letters and digits."""
    named_ids: bool = False
    """The template writes a call's id where the model writes `functions.NAME:NUMBER`."""
    other_closings: tuple[str, ...] = ()

    @property
    def closings(self) -> tuple[str, ...]:
        return self.closing, *self.other_closings

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Calls, as the model would have written them."""
        text = ""
        for number, function in enumerate(functions):
            head = (self.between or self.openings)[0] if number else self.openings[0]
            head = head.replace(NUMBER, str(number)).replace(ID, str(number))
            text += head.replace(NAME, function["name"]) + self._arguments(function["arguments"])
        return text + self.closing

    def _arguments(self, arguments: Any) -> str:
        if self.pairs is None or not isinstance(arguments, Mapping):
            return arguments if isinstance(arguments, str) else _json(arguments)
        written = []
        for key, value in arguments.items():
            kind = "string" if isinstance(value, str) else "number"
            field = next(each for each in self.pairs.fields if kind in each.types)
            text = value if kind == "string" and field.close else _json(value)
            written.append(field.open.replace(KEY, key) + text + field.close.replace(KEY, key))
        return self.pairs.separator.join(written)

    @property
    def patterns(self) -> list[str]:
        own = [*self.openings, *self.after_text, *self.between, *self.closings]
        if pairs := self.pairs:
            own += [pairs.separator, pairs.quote]
            own += [side for field in pairs.fields for side in (field.open, field.close)]
        return own


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is: reasoning, an opening of content and its text, calls, an ending. Any may lack."""

    calls: ToolFormat
    reasoning: Reasoning | None = None
    content: tuple[str, ...] = ()
    """The openings of content, for a model that has channels or the like."""
    endings: tuple[str, ...] = ()
    """Markup that may come last, before the token that stops the reply."""
    reasoning_key: str = "reasoning_content"
    """The field of a message from which the template takes earlier reasoning."""
    efforts: tuple[str, ...] = EFFORTS
    """The values of `reasoning_effort` that the template takes."""

    def nearest_effort(self, asked: str) -> str:
        """Of two that are as near, the greater. Reasoning that is asked for is not turned off."""
        taken = [each for each in self.efforts if asked == "none" or each not in EFFORTS[:2]]
        at = EFFORTS.index(asked)
        return min(reversed(taken), key=lambda each: abs(EFFORTS.index(each) - at), default=asked)

    def thinking_after(self, prompt: str, *, continued: bool = False) -> Thinking:
        """Some templates open the reasoning for the model, and some close it to turn it off."""
        prompt = prompt.rstrip()
        if self.reasoning:
            start, end = self.reasoning.open.strip(), self.reasoning.close.strip()
            # What closes a channel is also what every prompt ends with.
            is_empty = prompt.removesuffix(end).rstrip().endswith(start)
            if prompt.endswith(end) and (is_empty or not self.content):
                return "over"
            if prompt.endswith(start):
                return "open"
        if self.content and (continued or prompt.endswith(tuple(map(str.strip, self.content)))):
            return "answering"
        return "possible" if self.reasoning else "over"

    def patterns(self, thinking: Thinking, *, calls: bool) -> list[str]:
        """Those that a reply must be read for. With none, it is plain text."""
        own = [*self.content, *(self.calls.patterns if calls else ())]
        if self.reasoning and (self.content or thinking in ("possible", "open")):
            own += [self.reasoning.open, self.reasoning.close]
        return own and [*own, *self.endings]


def new_call_id(format: ToolFormat) -> str:
    return secrets.token_hex(5)[:9] if format.short_ids else f"call_{secrets.token_hex(12)}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
