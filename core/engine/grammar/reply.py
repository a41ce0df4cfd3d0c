"""The Lark grammar of a reply that has tool calls, or markup before an answer of fixed form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.grammar.forms import Arguments, ComposedForm
from engine.grammar.patterns import ANY_TEXT, NAME, SLOT, Spelling, quoted
from engine.grammar.reply_format import ReplyFormat, Thinking
from engine.inputs.conversation import ToolSpec
from engine.inputs.errors import RequestError
from engine.inputs.params import StructuredOutputsParams
from engine.inputs.tokenizer import ModelTokenizer

_SPACE = r"/[ \n]{1,2}/"
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True)
class Calls:
    """The calls that a reply may have."""

    functions: Sequence[ToolSpec]
    required: bool
    parallel: bool


def special_tokens_in(tokenizer: ModelTokenizer, patterns: list[str]) -> dict[str, int]:
    markup = "\0".join(patterns)
    texts = ((tokenizer.added_tokens[id], id) for id in sorted(tokenizer.special_ids))
    return {text: id for text, id in texts if text in markup} if markup else {}


def reply_grammar(
    format: ReplyFormat,
    tokens: Mapping[str, int],
    thinking: Thinking,
    calls: Calls | None,
    form: StructuredOutputsParams | None,
) -> ComposedForm:
    """`tokens` are the special tokens in the format's patterns."""
    if calls and form and form.json is None and not form.json_object:
        raise RequestError("Only a JSON form can go with tools.", "structured_outputs")
    rules = _Rules(format, Spelling(tokens), thinking, calls, form)
    return ComposedForm(grammar="\n".join(["%llguidance {}", *rules.lines]), parts=rules.parts)


def _either(ways: Sequence[str]) -> str:
    return f"({' | '.join(dict.fromkeys(ways))})"


class _Rules:
    def __init__(
        self,
        format: ReplyFormat,
        spelling: Spelling,
        thinking: Thinking,
        calls: Calls | None,
        form: StructuredOutputsParams | None,
    ) -> None:
        self.lines: list[str] = []
        self.parts: dict[str, Arguments | StructuredOutputsParams] = {}
        self._format = format
        self._spelling = spelling
        self._functions = calls.functions if calls else ()
        self._rules: dict[str, str] = {}
        self._taken: list[str] = []  # What starts as one of these must go on as that pattern.
        required = bool(calls and calls.required)
        content = () if thinking == "answering" else format.content
        self._beside_text = not (form or required or content)
        endings = [spelling.literal(ending.lstrip()) for ending in format.endings]
        self._ending = self._rule(f"{_either(endings)}?") if endings else ""

        thought = self._thought(thinking)
        answers = self._calls(calls, thinking, beside_form=bool(form)) if calls else []
        if not required:
            if form:
                self.parts["form"] = form
            text = f"form {self._ending}" if form else self._text()
            answers.append(f"{_either(list(map(self._start, content))) if content else ''} {text}")
        self.lines.append(f"start: {thought} {_either(answers)}")

    def _rule(self, body: str) -> str:
        if body not in self._rules:
            self._rules[body] = f"rule_{len(self._rules)}"
            self.lines.append(f"{self._rules[body]}: {body}")
        return self._rules[body]

    def _start(self, pattern: str) -> str:
        """A pattern with which the reply, or what follows its reasoning, may start."""
        space = f"{_SPACE}?" if pattern[0].isspace() else ""
        start, rest = self._spelling.split(pattern)
        if not self._beside_text or start in self._spelling.tokens:
            return f"{space} {self._spelling.literal(pattern.lstrip())}"
        # Free text would take in any shorter lexeme.
        self._taken.append(start)
        name = f"START_{len(self._taken)}"
        self.lines.append(f"{name}: {_SPACE}? {quoted(start)}")
        return f"{name} {self._spelling.literal(rest)}"

    def _thought(self, thinking: Thinking) -> str:
        reasoning = self._format.reasoning
        if reasoning is None or thinking not in ("possible", "open"):
            return ""
        start, rest = self._spelling.split(reasoning.close.rstrip())
        self.lines += self._spelling.until("thought", ANY_TEXT, start)
        thought = f"thought {self._spelling.literal(rest)} {_SPACE}?"
        if thinking == "open":
            return thought
        ways = [f"{self._start(reasoning.open.rstrip())} {thought}"]
        if not self._format.content:
            ways.append(f"{self._start(reasoning.close.strip())} {_SPACE}?")
        return f"{_either(ways)}?"

    def _calls(self, calls: Calls, thinking: Thinking, *, beside_form: bool) -> list[str]:
        """The ways to make calls with no text before them."""
        format, literal = self._format.calls, self._spelling.literal
        pairs = (format.pairs, self._spelling) if format.pairs else None
        for number, function in enumerate(calls.functions):
            self.parts[f"arguments_{number}"] = Arguments(
                function.name, _schema(function), function.strict, pairs
            )
        more = ""
        if calls.parallel and format.between:
            more = f"{_either(list(map(self._call, format.between)))}*"
        closing = format.closing.rstrip()
        space = f'({literal(format.closing[len(closing) :])} "")?'
        end = " | ".join(map(literal, (closing, *format.other_closings))) or '""'
        self.lines.append(f"rest: {more} ({end}) {space} {self._ending}")
        if thinking == "answering":
            return [
                f"{self._call(opening)} rest" for opening in format.after_text or format.openings
            ]
        openings = format.openings
        if beside_form:  # A bare call could not be told from an answer in JSON.
            openings = tuple(each for each in openings if each.lstrip()[0] != "{") or openings
        if not self._beside_text:
            space = f"{_SPACE}? " if any(each[0].isspace() for each in openings) else ""
            return [f"{space}{self._call(each.lstrip())} rest" for each in openings]
        return [
            f"{self._start(opening.replace(NAME, function.name))} arguments_{number} rest"
            for opening in openings
            if not self._follows_text(opening)
            for number, function in enumerate(calls.functions)
        ]

    def _call(self, head: str) -> str:
        """One of the functions, and its arguments."""
        literal, at = self._spelling.literal, head.index(NAME)
        ways = [
            f"{literal(head[at:], {NAME: quoted(function.name)})} arguments_{number}"
            for number, function in enumerate(self._functions)
        ]
        return f"{literal(head[:at])} {self._rule(' | '.join(ways))}"

    def _follows_text(self, opening: str) -> bool:
        def start(pattern: str) -> str:
            return self._spelling.split(pattern, at_tag=True)[0]

        own = start(opening)
        return not SLOT.match(own) and own in map(start, self._format.calls.after_text)

    def _text(self) -> str:
        """Free text, and the calls that may follow it."""
        starts = " | ".join(map(quoted, self._taken))
        taken = f" & ~(/\\s*/ ({starts}) {ANY_TEXT})" if starts else ""
        self.lines.append(f"TEXT: {ANY_TEXT}{taken}")
        format, after = self._format.calls, dict[str, list[str]]()
        for opening in filter(self._follows_text, (*format.after_text, *format.openings)):
            start, rest = self._spelling.split(opening, at_tag=True)
            after.setdefault(start, []).append(f"{self._call(rest)} rest")
        for ending in self._format.endings:
            start, rest = self._spelling.split(ending, at_tag=True)
            if start in after:
                after[start].append(f'{self._spelling.literal(rest)} ""')
        ways = [f"TEXT {self._ending}"]
        for number, (start, rests) in enumerate(after.items()):
            self.lines += self._spelling.until(f"preamble_{number}", "TEXT", start)
            ways.append(f"preamble_{number} {_either(rests)}")
        return _either(ways)


def _schema(function: ToolSpec) -> dict[str, object]:
    given = function.parameters or {"properties": {}}
    schema = {key: value for key, value in given.items() if value is not None}
    if function.strict and schema.get("type", "object") != "object":
        raise RequestError(
            f"The `parameters` of {function.name!r} must be of type object.", "tools"
        )
    schema["type"] = "object"
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and not _OPEN_KEYWORDS & schema.keys()
    ):
        schema["additionalProperties"] = False  # A function has no use for made-up arguments.
    return schema
