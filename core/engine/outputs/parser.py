"""Reading reasoning, content and calls out of a reply as it streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.grammar.forms import Field, Pairs
from engine.grammar.patterns import KEY
from engine.grammar.reply_format import ReplyFormat, Thinking
from engine.outputs.markers import Cursor, Found, Marker, Reading, marker
from engine.outputs.values import ValueSchema, as_json, string_json

_LONG_SPACE = 256


@dataclass(frozen=True)
class CallDelta:
    """More of call number `index`. Only a call's first delta has its name and id."""

    index: int
    name: str | None
    arguments: str
    id: str = ""


class ReplyParser:
    """Gives the same reasoning, content and calls however the text is cut into pieces.

    Whatever is not markup of the format comes out: a call that is malformed, is cut off before its
    arguments or names no tool is content. `tools` has each function's schema. With `only_at_start`,
    a call after text is content too: it is inside a string of a JSON answer.
    """

    def __init__(
        self,
        format: ReplyFormat,
        thinking: Thinking,
        tools: Mapping[str, Any],
        *,
        only_at_start: bool = False,
    ) -> None:
        self._format = format
        self._tools = tools
        self._cursor = Cursor(tools)
        calls = format.calls
        self._openings = self._heads(calls.openings)
        self._after_text = [] if only_at_start else self._heads(calls.after_text)
        self._between = self._heads(calls.between)
        self._closings = list(map(marker, calls.closings))
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._deltas: list[tuple[int, str | None, list[str]]] = []
        self._count = 0
        self._whole = False
        self._reading = self._reply(thinking)

    @property
    def made_calls(self) -> bool:
        """Whether the text so far has calls, and the last of them is whole."""
        return self._whole

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str, list[CallDelta]]:
        """The reasoning, content and calls that `text` adds."""
        self._cursor.add(text, last)
        # A model that is stuck on whitespace must not have all of it read again at each token.
        if last or text.strip() or self._cursor.held < _LONG_SPACE:
            next(self._reading, None)
        deltas = [CallDelta(index, name, "".join(parts)) for index, name, parts in self._deltas]
        added = "".join(self._reasoning), "".join(self._content), deltas
        for each in (self._reasoning, self._content, self._deltas):
            each.clear()
        return added

    def _heads(self, patterns: Sequence[str]) -> list[Marker]:
        brace = "" if self._format.calls.pairs else " {"
        return [marker(each + brace) for each in patterns] if self._tools else []

    def _reply(self, thinking: Thinking) -> Reading[None]:
        cursor, format = self._cursor, self._format
        content = list(map(marker, format.content))
        endings = [marker(each, at_end=True) for each in format.endings]
        opens = [marker(format.reasoning.open)] if format.reasoning else []
        closes = [marker(format.reasoning.close)] if format.reasoning else []
        # Channels may follow one another in any order, and what closes reasoning closes each.
        breaks = closes if content else []
        while True:
            if thinking == "open" or (thinking == "possible" and (yield from cursor.take(opens))):
                yield from cursor.skip_space()
                if not (yield from cursor.until(closes, self._reasoning.append)):
                    return
                yield from cursor.take(closes)
                yield from cursor.skip_space()
                thinking = "possible" if content else "over"
                continue
            if thinking == "possible" and not content and (yield from cursor.take(closes)):
                yield from cursor.skip_space()  # Some models close reasoning that they skip.
            found = None
            if thinking != "answering":
                found = yield from cursor.take([*self._openings, *content])
            if found and found[0] in content:
                yield from cursor.skip_space()
            elif found:
                yield from self._calls(found)
            markers = [*self._after_text, *endings, *breaks]
            while (met := (yield from cursor.until(markers, self._content.append))) is not None:
                found = yield from cursor.take([met])
                if found and met in self._after_text:
                    yield from self._calls(found)
                elif met in breaks:
                    break
            else:
                return
            thinking = "possible"

    def _calls(self, head: Found) -> Reading[None]:
        found: Found | None = head
        while found and found[0] not in self._closings:
            name = found[1]["name"]
            self._deltas.append((self._count, name, []))
            self._count, self._whole = self._count + 1, False
            if pairs := self._format.calls.pairs:
                found = yield from self._pairs(pairs, self._tools[name])
            else:
                found = yield from self._object()
        if found is None and any(map(self._cursor.ends_within, self._closings)):
            return
        yield from self._cursor.skip_space()

    def _argue(self, text: str) -> None:
        if text and not self._deltas:
            self._deltas.append((self._count - 1, None, []))
        if text:
            self._deltas[-1][2].append(text)

    def _object(self) -> Reading[Found | None]:
        """Reads JSON arguments, and gives the marker after them."""
        self._cursor.back()
        self._whole = yield from self._cursor.value(['"'], self._argue)
        return (yield from self._cursor.take([*self._between, *self._closings]))

    def _pairs(self, pairs: Pairs, parameters: Any) -> Reading[Found | None]:
        """Reads arguments that are written one by one, and gives the marker after them."""
        schema, ends = ValueSchema([parameters], parameters), [*self._between, *self._closings]
        by_length = sorted(pairs.fields, key=lambda field: -len(field.open))
        fields = {marker(each.open): each for each in by_length}
        later = {marker(pairs.separator + each.open): each for each in by_length}
        self._argue("{")
        comma = ""
        while (found := (yield from self._cursor.take([*ends, *fields]))) and found[0] not in ends:
            field, key = fields[found[0]], found[1]["key"]
            self._argue(f"{comma}{string_json(key)}: ")
            if not (yield from self._value(pairs, field, key, schema.member(key))):
                return None
            comma, fields = ", ", later
        if found:
            self._argue("}")
            self._whole = True
        return found

    def _value(self, pairs: Pairs, field: Field, key: str, schema: ValueSchema) -> Reading[bool]:
        cursor, parts = self._cursor, list[str]()
        yield from cursor.skip(field.open[len(field.open.rstrip()) :])
        close = field.close.replace(KEY, key.replace("«", ""))
        is_text = "string" in field.types and (len(field.types) == 1 or schema.types == {"string"})
        if not close:
            whole = yield from cursor.value([*filter(None, [pairs.quote]), '"', "'"], parts.append)
        elif is_text:
            self._argue('"')
            closes = self._closes(pairs, close)
            streamed = cursor.until(closes, lambda s: self._argue(string_json(s)[1:-1]), trim=False)
            whole = (yield from streamed) is not None
        else:
            closes = self._closes(pairs, close)
            whole = (yield from cursor.until(closes, parts.append, trim=False)) is not None
        if not whole:
            self._argue("".join(parts))
            return False
        self._argue('"' if close and is_text else as_json("".join(parts), schema, field, pairs))
        if close:
            yield from cursor.take([marker(close)])
        return True

    def _closes(self, pairs: Pairs, close: str) -> list[Marker]:
        if len(close.strip()) == 1:  # A quote may be inside too, so what follows it decides.
            calls = self._format.calls
            after = [*calls.between, *calls.closings]
            after += [pairs.separator + field.open for field in pairs.fields]
            return [marker(close + each) for each in after]
        return [marker(close, lead=close[: -len(close.lstrip())]), marker(close)]
