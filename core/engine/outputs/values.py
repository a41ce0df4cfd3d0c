"""From an argument as a model wrote it to JSON, with the type that its schema gives."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from engine.grammar.forms import Field, Pairs
from engine.grammar.patterns import KEY

_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|(u[0-9a-fA-F]{4}|[\\\"/bfnrt])|(')|)|[\x00-\x1f\"]")
_MAX_VISITS = 256
_MAX_DEPTH = 64


class ValueSchema:
    """What some schemas, any of which may hold, say of a value. They may be malformed."""

    def __init__(self, schemas: list[Any], root: Any) -> None:
        self._root = root
        self._nodes: list[Mapping[str, Any]] = []
        waiting = list(schemas)
        while waiting and len(self._nodes) < _MAX_VISITS:
            if isinstance(node := waiting.pop(), Mapping):
                self._nodes.append(node)
                waiting.append(self._target(node.get("$ref")))
                for key in ("anyOf", "oneOf", "allOf"):
                    waiting += _listed(node.get(key))

    def _target(self, reference: Any) -> Any:
        target = self._root if isinstance(reference, str) and reference[:1] == "#" else None
        for step in str(reference).split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target

    @property
    def types(self) -> set[str]:
        """None, if nothing is said. Integers count as numbers."""
        types = set()
        for node in self._nodes:
            named = [node.get("type"), *_listed(node.get("type"))]
            types |= {name for name in named if isinstance(name, str)}
            values = [node["const"]] if "const" in node else _listed(node.get("enum"))
            types |= set(map(_type_of, values))
        return {"number" if name == "integer" else name for name in types}

    def member(self, key: str) -> "ValueSchema":
        listed = (node.get("properties") for node in self._nodes)
        own = [each[key] for each in listed if isinstance(each, Mapping) and key in each]
        others = [node.get("additionalProperties") for node in self._nodes]
        return ValueSchema(own or others, self._root)

    def item(self) -> "ValueSchema":
        return ValueSchema([node.get("items") for node in self._nodes], self._root)


def as_json(text: str, schema: ValueSchema, field: Field, pairs: Pairs) -> str:
    """What is no value of another type that it may have is a string, so no text is lost."""
    if pairs.nested == "tags":
        filler = field.close.partition(KEY)[0].removesuffix("</")
        if not text or text.startswith(f"{filler}<"):
            with suppress(ValueError):
                return _from_tags(text, filler, schema)
    ambiguous = bool(field.close) and "string" in field.types
    return _typed(text, schema.types if ambiguous else None, pairs.quote)


def string_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _typed(text: str, types: set[str] | None, quote: str = "") -> str:
    """`types` is None if the way that the text is marked shows it to be a literal."""
    with suppress(ValueError, RecursionError):
        literal = _literal(text.strip(), quote)
        kind = _type_of(json.loads(literal, parse_constant=_refuse))
        if types is None or (kind != "string" and (kind in types or "string" not in types)):
            return literal
    return string_json(text)


def _literal(text: str, quote: str) -> str:
    """JSON's spelling of Python's literals, of keys without quotes and of strings in tags."""
    tagged = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}|" if quote else ""
    strings = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""

    def spelt(token: re.Match[str]) -> str:
        if token.lastgroup == "raw":
            return string_json(token["raw"])
        if token.lastgroup == "string" and len(token[0]) > 1 and token[0][0] == token[0][-1]:
            return f'"{_ESCAPE.sub(_json_escape, token[0][1:-1])}"'
        if token.lastgroup == "colon":
            return string_json(token["word"]) + ":"
        return _WORDS.get(token[0], token[0])

    words = r"(?P<word>[\w.$@-]++)(?P<colon>\s*:)?"
    return re.sub(f"{tagged}(?P<string>{strings})|{words}", spelt, text, flags=re.DOTALL)


def _json_escape(match: re.Match[str]) -> str:
    byte, same, apostrophe = match.groups()
    if byte:
        return rf"\u00{byte}"
    return match[0] if same else apostrophe or json.dumps(match[0])[1:-1]


def _from_tags(text: str, filler: str, schema: ValueSchema) -> str:
    """Objects and arrays in which each member is a tag of its own."""
    head, *parts = re.split(f"{re.escape(filler)}<(/?)([^<>]+)>", text)
    stack: list[tuple[str, ValueSchema, str, list[tuple[str, str]]]] = [("", schema, head, [])]
    for closes, key, inside in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if not closes and len(stack) < _MAX_DEPTH:
            outer = stack[-1][1]
            own = outer.item() if _is_array(outer, [key]) else outer.member(key)
            stack.append((key, own, inside, []))
        elif closes and len(stack) > 1 and stack[-1][0] == key and not inside.strip():
            value = _tag_value(*stack.pop()[1:])
            stack[-1][3].append((key, value))
        else:
            raise ValueError(key)
    [whole] = stack  # Or a tag was left open.
    return _tag_value(*whole[1:])


def _tag_value(schema: ValueSchema, text: str, members: list[tuple[str, str]]) -> str:
    types = schema.types
    if members and text.strip():
        raise ValueError(text)
    if not members and (text or "string" in types or not types & {"array", "object"}):
        return _typed(text, types)
    if _is_array(schema, [key for key, _ in members]):
        return f"[{', '.join(value for _, value in members)}]"
    return f"{{{', '.join(f'{string_json(key)}: {value}' for key, value in members)}}}"


def _is_array(schema: ValueSchema, keys: list[str]) -> bool:
    return "object" not in schema.types and all(key == "item" for key in keys)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "number")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
