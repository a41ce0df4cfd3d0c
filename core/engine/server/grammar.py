"""The Lark grammar of a reply that has tool calls, or reasoning before an answer of fixed form."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.frontend import Arguments, ComposedForm, StructuredOutputsParams
from engine.server.errors import ApiError
from engine.server.protocol.chat import Function
from engine.server.reasoning import END_THINK, THINK, Thinking
from engine.server.tools.formats import CONTROL_WORDS, ToolFormat

TokenLookup = Callable[[str], int | None]

_ANY = "/(?s:.*)/"
_CONTROL = re.compile(f"({'|'.join(map(re.escape, (*CONTROL_WORDS, THINK)))})")
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True)
class Calls:
    """The calls that a reply may have."""

    format: ToolFormat
    functions: Sequence[Function]
    required: bool
    parallel: bool


def reply_grammar(
    token_id: TokenLookup,
    thinking: Thinking,
    calls: Calls | None,
    form: StructuredOutputsParams | None,
) -> ComposedForm:
    rules = _Rules(token_id)
    answers = []
    if calls:
        if form and form.json is None and not form.json_object:
            raise ApiError("Only a JSON form can go with tools.", "structured_outputs")
        answers += rules.calls(calls, thinking, after_text=not (form or calls.required))
    if form and not (calls and calls.required):
        rules.parts["form"] = form
        answers.append("form")
    thought = ""
    if thinking != "over":
        start = rules.literal(THINK) if thinking == "possible" else ""
        end = rules.text_until("thought", _ANY, END_THINK)
        thought = f"({start} {end} /\\n\\n?/?){'?' if thinking == 'possible' else ''}"
    rules.add("start", f"{thought} ({' | '.join(answers)})")
    return ComposedForm(grammar="\n".join(["%llguidance {}", *rules.lines]), parts=rules.parts)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    def __init__(self, token_id: TokenLookup) -> None:
        self._token_id = token_id
        self.lines: list[str] = []
        self.parts: dict[str, Arguments | StructuredOutputsParams] = {}

    def add(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        return name

    def literal(self, text: str) -> str:
        """Exactly `text`, with the model's own token for each marker that has one."""
        parts = []
        for part in filter(None, _CONTROL.split(text)):
            token = self._token_id(part) if _CONTROL.fullmatch(part) else None
            parts.append(_quote(part) if token is None else f"<[{token}]>")
        return " ".join(parts)

    def text_until(self, name: str, text: str, marker: str) -> str:
        """`text` and then its first `marker`, as one token or spelt out: both read the same."""
        self.add(f"{name}_spelt[lazy]", f"{text} {_quote(marker)}")
        token = self._token_id(marker)
        return self.add(name, f"{name}_spelt" + ("" if token is None else f" | {text} <[{token}]>"))

    def calls(self, calls: Calls, thinking: Thinking, *, after_text: bool) -> list[str]:
        """The ways to make calls. With `after_text`, also the way to make none."""
        format = calls.format
        heads = [format.head_of(function.name) for function in calls.functions]
        for number, function in enumerate(calls.functions):
            self.parts[f"arguments_{number}"] = _arguments(function)
        each = (f"{self.literal(head)} arguments_{number}" for number, head in enumerate(heads))
        self.add("call", f"({' | '.join(each)}) {self.literal(format.tail)}")
        more = f"({self.literal(format.between)} call)*" if calls.parallel else ""
        self.add("calls", f"call {more} {self.literal(format.closing)}")
        marked = f"/{format.gap}/ calls" if format.gap else "calls"
        ways = ["calls"] if format.marker_optional else []
        if not after_text:
            return [*ways, f"{self.literal(format.marker)} {marked}"]
        # What starts as reasoning or as a bare call must go on as one.
        taken = [THINK] if thinking == "possible" else []
        taken += heads if format.marker_optional else []
        starts = " | ".join(map(_quote, taken))
        self.add("TEXT", f"{_ANY} & ~(/\\s*/ ({starts}) {_ANY})" if taken else _ANY)
        return [*ways, "TEXT", f"{self.text_until('preamble', 'TEXT', format.marker)} {marked}"]


def _arguments(function: Function) -> Arguments:
    given = function.parameters or {"properties": {}}
    schema = {key: value for key, value in given.items() if value is not None}
    if function.strict and schema.get("type", "object") != "object":
        raise ApiError(f"The `parameters` of {function.name!r} must be of type object.", "tools")
    schema["type"] = "object"
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and not _OPEN_KEYWORDS & schema.keys()
    ):
        schema["additionalProperties"] = False  # A function has no use for made-up arguments.
    return Arguments(function.name, schema, bool(function.strict))
