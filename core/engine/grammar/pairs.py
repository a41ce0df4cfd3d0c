"""A Lark grammar for arguments that are written one by one, in any order, and not as JSON."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from engine.grammar.any_order import TRACKED, Parts, alternatives, lark_any_order
from engine.grammar.forms import Field, Pairs
from engine.grammar.lark import MAX_GRAMMAR_CHARS, refusal, too_long
from engine.grammar.patterns import ANY_KEY, ANY_TEXT, KEY, Spelling, quoted
from engine.grammar.simplify import Schema

_NESTED = ("array", "object")
_STRING_LIMITS = ("pattern", "format", "minLength", "maxLength")
_OBJECT_LIMITS = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_STRING = r"""/"([^"\\]|\\.)*"/ | /'([^'\\]|\\.)*'/"""
_MAX_CHARS = 8 * MAX_GRAMMAR_CHARS


def lark_pairs(
    tool: str, schema: dict[str, Any], pairs: Pairs, spelling: Spelling, *, exact: bool
) -> str:
    """An expression for a schema that has been `simplified`, and then lines with the rules that it
    uses. Unless `exact`, some limits go unenforced."""
    try:
        return _PairsWriter(tool, schema, pairs, spelling, exact).written()
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
        raise refusal("its references or limits cannot be followed") from error


class _PairsWriter:
    def __init__(
        self, tool: str, root: dict[str, Any], pairs: Pairs, spelling: Spelling, exact: bool
    ) -> None:
        self._tool = tool
        self._root = root
        self._pairs = pairs
        self._spelling = spelling
        self._exact = exact
        self._alternatives = alternatives(root)
        self._prefix = "t" + hashlib.sha256(tool.encode()).hexdigest()[:10]
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._size = 0

    def written(self) -> str:
        ways = [self._object(parts) for parts, _ in self._alternatives([self._root])]
        if not any(ways):
            raise refusal("no value can fit a part of it")
        return "\n".join([" | ".join(filter(None, ways)), *self._lines])

    def _rule(self, body: str, options: str = "") -> str:
        if body not in self._names:
            if (size := self._size + len(body)) > _MAX_CHARS:
                raise too_long(_MAX_CHARS)
            self._size, self._names[body] = size, f"{self._prefix}_{len(self._lines)}"
            self._lines.append(f"{self._names[body]}{options}: {body}")
        return self._names[body]

    def _unenforced(self, keyword: str) -> None:
        if self._exact:
            raise refusal(
                f"the tool {self._tool!r} is strict, and its `{keyword}` cannot be enforced in the "
                "way that this model writes arguments"
            )

    def _object(self, parts: Parts) -> str | None:
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        listed = required | dict.fromkeys(n for part in parts for n in part.get("properties", ()))
        for keyword in _OBJECT_LIMITS:
            if any(keyword in part for part in parts):
                self._unenforced(keyword)
        if len(required) > TRACKED:
            self._unenforced("required")
        extra = [
            True if "patternProperties" in part else part.get("additionalProperties", True)
            for part in parts
        ]
        members = []
        for name in listed:
            own = [p.get("properties", {}).get(name, e) for p, e in zip(parts, extra, strict=True)]
            if member := self._member(quoted(name), own):
                members.append(member)
            elif name in required:
                return None
        tracked, repeating = members[:TRACKED], members[TRACKED:]
        others = f"{ANY_KEY} & ~({' | '.join(map(quoted, listed))})" if listed else ANY_KEY
        if False not in extra:
            key = f"{self._prefix.upper()}_KEY_{len(self._lines)}"
            self._lines.append(f"{key}: {others}")
            repeating += filter(None, [self._member(key, extra)])
        if not tracked and not repeating:
            return '""'
        rule = f"{self._prefix}_{len(self._lines)}"
        ways = [
            f"{member} {rule}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(tracked)
        ]
        ways += [f"{member} {rule}_rest::_" for member in repeating]
        room = "" if repeating else f"%if not(is_ones([0:{len(tracked)}]))"
        done = f"%if is_ones([0:{min(len(required), TRACKED)}])" if required else ""
        separator = self._spelling.literal(self._pairs.separator)
        self._lines += [
            f"{rule}::_ : " + "\n  | ".join(ways),
            f'{rule}_rest::_ : {separator} {rule}::_ {room}\n  | "" {done}',
        ]
        return f"{rule}::0x0" + ("" if required else ' | ""')

    def _member(self, key: str, schemas: list[Schema]) -> str | None:
        """The rule for one argument. `key` is a terminal."""
        ways, written = self._alternatives(schemas), []
        for field in self._pairs.fields:
            if values := dict.fromkeys(self._values(field, key, ways)):
                start = self._spelling.literal(field.open, {KEY: key})
                written.append(f"{start} {self._rule(' | '.join(values))}")
        return self._rule(" | ".join(written)) if written else None

    def _values(self, field: Field, key: str, ways: list[tuple[Parts, list[str]]]) -> Iterator[str]:
        """Expressions for a value and the pattern that closes it."""
        close = self._spelling.literal(field.close, {KEY: key})
        others = []
        for parts, allowed in ways:
            types = [name for name in allowed if name in field.types]
            listed = [[p["const"]] if "const" in p else p.get("enum") for p in parts]
            if lists := [each for each in listed if each is not None]:
                for value in lists[0]:
                    if _type_of(value) & {*types} and all(value in each for each in lists):
                        yield f"{self._constant(field, value)} {close}"
                continue
            if "string" in types and field.close:
                types.remove("string")
                yield self._text(field, key, limits := self._limits(parts))
                if not limits:  # Any other value between the same patterns is such a text too.
                    return
            others.append((parts, types))
        for parts, types in others:
            if not self._exact and self._pairs.nested != "json":
                for name in [name for name in types if name in _NESTED]:
                    types.remove(name)
                    yield self._nested(field, key, name)
                yield from (f"({_PYTHON_WORDS[n]}) {close}" for n in types if n in _PYTHON_WORDS)
            if types:
                yield f"{self._json(parts, types)} {close}"

    def _constant(self, field: Field, value: Any) -> str:
        raw = isinstance(value, str) and field.close
        text = value if raw else json.dumps(value, ensure_ascii=False)
        return " ".join(map(quoted, re.findall(r"\w+|.", text, re.DOTALL)))

    def _json(self, parts: Parts, types: list[str]) -> str:
        worked_in = ("$ref", "$defs", "allOf", "anyOf", "oneOf")
        own = [{key: part[key] for key in part if key not in worked_in} for part in parts]
        schema: dict[str, Any] = {"allOf": [*own, {"type": types}]}
        if '"$ref"' in json.dumps(own):
            schema["$defs"] = self._root["$defs"]
        return self._rule(lark_any_order(schema, exact=self._exact))

    def _limits(self, parts: Parts) -> list[str]:
        """Terminals that a string must match."""
        from llguidance import regex_to_lark

        limits = []
        for keyword, value in ((k, part[k]) for part in parts for k in _STRING_LIMITS if k in part):
            if keyword == "minLength":
                limits.append(f"/(?s:.{{{int(value)},}})/")
            elif keyword == "maxLength":
                limits.append(f"/(?s:.{{0,{int(value)}}})/")
            elif keyword == "pattern" and (whole := _whole_match(value)):
                limits.append(f"/{regex_to_lark(whole, '')}/")
            else:
                self._unenforced(keyword)
        return limits

    def _text(self, field: Field, key: str, limits: list[str]) -> str:
        """A string as it is, up to the first sign of the pattern that closes it."""
        start, rest = self._spelling.split(field.close)
        after = self._spelling.literal(rest, {KEY: key})
        space = field.close[: len(field.close) - len(field.close.lstrip())]
        if len(start) == 1:  # A quote, which may be inside too unless an argument could end there.
            ended = f"{ANY_TEXT} {quoted(start)} /[,)]/ {ANY_TEXT}"
            text = " & ".join([*(limits or [ANY_TEXT]), f"~({ended})"])
            return f"{self._terminal(f'({text}) {quoted(start)}')} {after}"
        text = ANY_TEXT
        if limits:
            inside = " & ".join([*limits, f"~({ANY_TEXT} {quoted(start)} {ANY_TEXT})"])
            text = self._terminal(f"({inside}) {quoted(space) if space else ''}")
        ways = [self._rule(f"{text} {quoted(start)}", "[lazy]")]
        if start in self._spelling.tokens:
            ways.append(f"{text} {self._spelling.literal(start)}")
        return f"({' | '.join(ways)}) {after}"

    def _terminal(self, body: str) -> str:
        name = f"{self._prefix.upper()}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _nested(self, field: Field, key: str, kind: str) -> str:
        """An array or object in the model's own notation, with anything in it."""
        literal = self._spelling.literal
        if self._pairs.nested == "tags":
            before, _, after = field.close.partition(KEY)
            end = self._rule(f"{ANY_TEXT} {quoted(before[-2:])} {key} {quoted(after[0])}", "[lazy]")
            tokens = [literal(each) for each in self._spelling.tokens if each in field.close]
            inner = f"({ANY_TEXT} ({' | '.join(tokens)}))*" if tokens else ""
            return f"{inner} {end} {literal(after[1:])}"
        value, string = f"{self._prefix}_value", _STRING
        if quote := self._pairs.quote:
            string = f"{literal(quote)} {self._text(Field('', quote, ()), key, [])}"
        member = f'({string} | {ANY_KEY}) ":" " "? {value}'
        shapes = {
            "array": self._rule(f'"[" ({value} ("," " "? {value})*)? "]"'),
            "object": self._rule(f'"{{" ({member} ("," " "? {member})*)? "}}"'),
        }
        if value not in self._names:
            self._names[value] = value
            scalar = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|[tT]rue|[fF]alse|null|None/"
            self._lines.append(f"{value}: {string} | {scalar} | {' | '.join(shapes.values())}")
        return f"{shapes[kind]} {literal(field.close, {KEY: key})}"


def _type_of(value: Any) -> set[str]:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return {names[type(value)]} if type(value) in names else {"integer", "number"}


def _whole_match(pattern: str) -> str | None:
    """A regex for the texts in which `pattern` is found, unless it has anchors inside."""
    bare = re.sub(r"\[[^\]]*\]", "_", re.sub(r"\\.", "_", pattern))
    first, last = bare.startswith("^"), bare.endswith("$")
    inner = bare[first : len(bare) - last]
    if "^" in inner or "$" in inner:
        return None
    depth = 0
    for char in inner:
        depth += (char == "(") - (char == ")")
        if char == "|" and not depth and (first or last):
            return None
    start, end = ("" if anchored else "(?s:.*)" for anchored in (first, last))
    return f"{start}(?:{pattern[first : len(pattern) - last]}){end}"
