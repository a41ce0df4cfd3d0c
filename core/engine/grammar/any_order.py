"""A Lark grammar for JSON of a schema, in which an object's properties may come in any order.

llguidance holds them to the schema's order, so a model that begins with the third can never give
the first. Objects, and whatever holds one, are written out here; the rest is left to llguidance.
"""

import json
from collections.abc import Callable, Iterable
from itertools import product
from math import inf, prod
from typing import Any

from engine.grammar.lark import WHITESPACE, lark_json, refusal
from engine.grammar.simplify import TYPES, Schema, as_list

Parts = tuple[dict[str, Any], ...]  # A value must fit them all. Their applicators are worked in.

_APPLICATORS = ("$ref", "$defs", "allOf", "anyOf", "oneOf")
_HOLDERS = (
    *("properties", "required", "patternProperties", "additionalProperties"),
    *("items", "prefixItems", "additionalItems"),
)
TRACKED = 64  # A rule's parameter has a bit for each. Properties past these may repeat.
_MAX_WAYS = 1024
_MAX_WORK, _WORK_PER_CHAR = 200_000, 16  # In schemas visited. A request may have many tools.
_CHARS_PER_WORK = 64
_FEW_VALUES = 32
_UNBOUNDED = 1 << 20  # More items than any reply has.
_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*"/'


def lark_any_order(schema: dict[str, Any], *, exact: bool) -> str:
    """An expression for a schema that has been `simplified`. Unless `exact`, an object's
    `patternProperties` and its number of properties may go unenforced."""
    try:
        rules = "\n".join(_AnyOrderWriter(schema, exact).lines())
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
        raise refusal("its references or limits cannot be followed") from error
    return f'%lark {{\n%llguidance {{"ignore_once": true}}\n%ignore /{WHITESPACE}/\n{rules}\n}}'


def alternatives(root: dict[str, Any]) -> Callable[[list[Schema]], list[tuple[Parts, list[str]]]]:
    """Gives each way to fit all of some parts of `root`, with the types that it allows."""
    writer = _AnyOrderWriter(root, exact=False)
    return lambda schemas: [(way, _types(way)) for way in writer._ways(schemas, frozenset())]


class _AnyOrderWriter:
    def __init__(self, root: dict[str, Any], exact: bool) -> None:
        self._root = root
        self._exact = exact
        self._targets = {f"#/$defs/{name}": each for name, each in root.get("$defs", {}).items()}
        self._names: dict[object, str] = {}
        self._lines = [f"STRING: {_STRING}"]
        self._waiting: list[tuple[str, list[Parts]]] = []
        self._work_left = min(_MAX_WORK, _WORK_PER_CHAR * len(json.dumps(root)))

    def lines(self) -> list[str]:
        self._lines.append(f"start: {self._value([self._root])}")
        while self._waiting:
            name, ways = self._waiting.pop()
            if not (written := [each for parts in ways for each in self._written(parts)]):
                raise refusal("no value can fit a part of it")
            self._lines.append(f"{name}: {' | '.join(written)}")
        return self._lines

    def _value(self, schemas: Iterable[Schema]) -> str | None:
        """The rule for a value that fits all of these, or None if there plainly is none."""
        schemas = list(schemas)
        self._spend(len(schemas) + 1)
        if not any(map(_has_structure, schemas)):
            return None if False in schemas else self._plain(schemas)
        ways = self._ways(schemas, frozenset())
        key = frozenset(frozenset(map(id, parts)) for parts in ways)
        if ways and key not in self._names:
            self._names[key] = f"value_{len(self._names)}"
            self._waiting.append((self._names[key], ways))
        return self._names.get(key)

    def _plain(self, schemas: list[Any]) -> str:
        schemas = [schema for schema in schemas if schema is not True]
        schema = schemas[0] if len(schemas) == 1 else {"allOf": schemas} if schemas else {}
        text = lark_json(schema, lenient=not self._exact)
        self._spend(len(text) // _CHARS_PER_WORK)
        if text not in self._names:
            self._names[text] = f"plain_{len(self._names)}"
            self._lines.append(f"{self._names[text]}: {text}")
        return self._names[text]

    def _ways(self, schemas: list[Schema], entered: frozenset[int]) -> list[Parts]:
        """The alternatives that a value has, once references, allOf and anyOf are worked in."""
        factors: list[list[Parts]] = []
        for node in schemas:
            if node is True:
                continue
            if node is False or id(node) in entered:
                return []
            inside = entered | {id(node)}
            if node.keys() - _APPLICATORS:
                factors.append([(node,)])
            referred = [self._targets[node["$ref"]]] if "$ref" in node else []
            if others := referred + node.get("allOf", []):
                factors.append(self._ways(others, inside))
            for options in filter(None, (node.get("anyOf"), node.get("oneOf"))):
                factors.append([way for each in options for way in self._ways([each], inside)])
        count = prod(map(len, factors))
        self._spend(count if count <= _MAX_WAYS else _MAX_WORK)
        joined = ({id(p): p for parts in choice for p in parts} for choice in product(*factors))
        return [parts for each in joined if _can_fit(parts := tuple(each.values()))]

    def _spend(self, work: int) -> None:
        self._work_left -= work + 1
        if self._work_left < 0:
            raise refusal("it has too many alternatives")

    def _written(self, parts: Parts) -> list[str]:
        left_out = (*_APPLICATORS, *_HOLDERS)
        limits = [{key: part[key] for key in part if key not in left_out} for part in parts]
        if any("enum" in part or "const" in part for part in parts):
            return [self._plain(limits)]
        types = _types(parts)
        written = [
            self._object(parts) if "object" in types else None,
            self._array(parts) if "array" in types else None,
        ]
        if scalars := [name for name in types if name not in ("object", "array")]:
            written.append(self._plain([{"type": scalars}, *limits]))
        return [each for each in written if each]

    def _object(self, parts: Parts) -> str | None:
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        listed = dict.fromkeys(name for part in parts for name in part.get("properties", ()))
        rare = ("patternProperties", "minProperties", "maxProperties")
        if self._exact and (len(required) > TRACKED or any(k in p for p in parts for k in rare)):
            raise refusal("its properties cannot come in any order")
        extra = [
            True if "patternProperties" in part else part.get("additionalProperties", True)
            for part in parts
        ]
        self._spend(sum(map(len, required | listed)) // _CHARS_PER_WORK)
        values = {}
        for name in required | listed:
            schemas = (
                p.get("properties", {}).get(name, e) for p, e in zip(parts, extra, strict=True)
            )
            if value := self._value(schemas):
                values[_key(name)] = value
            elif name in required:
                return None

        rule = f"object_{len(self._lines)}"
        members = [
            f'{key} ":" {value} {rule}_rest::set_bit({bit}) %if bit_clear({bit})'
            for bit, (key, value) in enumerate(list(values.items())[:TRACKED])
        ]
        keys_of: dict[str, list[str]] = {}
        for key, value in list(values.items())[TRACKED:]:
            keys_of.setdefault(value, []).append(key)
        if value := self._value(extra):
            taken = " | ".join(map(_key, required | listed))
            keys_of.setdefault(value, []).append(f"STRING & ~({taken})" if taken else "STRING")
        for number, (value, keys) in enumerate(keys_of.items()):
            self._lines.append(f"{rule.upper()}_KEY_{number}: {' | '.join(keys)}")
            members.append(f'{rule.upper()}_KEY_{number} ":" {value} {rule}_rest::_')
        if not members:
            return '"{" "}"'
        room = "" if keys_of else f"%if not(is_ones([0:{len(members)}]))"
        done = f"%if is_ones([0:{min(len(required), TRACKED)}])" if required else ""
        self._lines += [
            f"{rule}::_ : " + "\n  | ".join(members),
            f'{rule}_rest::_ : "," {rule}::_ {room}\n  | "" {done}',
        ]
        return f'"{{" {rule}::0x0 "}}"' + ("" if required else ' | "{" "}"')

    def _array(self, parts: Parts) -> str | None:
        shapes = list(map(_array_shape, parts))
        fixed = max([1, *(len(first) for first, _ in shapes)])
        *first, rest = (
            self._value(own[index] if index < len(own) else other for own, other in shapes)
            for index in range(fixed + 1)
        )
        least = int(max([0, *(part.get("minItems", 0) for part in parts)]))
        most = min([inf, *(part.get("maxItems", inf) for part in parts)])
        most = min([most, *(index for index, rule in enumerate([*first, rest]) if rule is None)])
        if least > most:
            return None
        items = ""
        if most > fixed:
            more = int(most) - fixed if most < _UNBOUNDED else ""
            items = f'("," {rest}){{{max(least - fixed, 0)},{more}}}'
        for index in reversed(range(int(min(fixed, most)))):
            comma = '","' if index else ""
            items = f"{comma} {first[index]} {items}"
            items = items if index < least else f"({items})?"
        return f'"[" {items} "]"'


def _has_structure(node: Any) -> bool:
    """Whether it names a property or has a reference, at any depth."""
    if isinstance(node, list):
        return any(map(_has_structure, node))
    if not isinstance(node, dict):
        return False
    if node.get("properties") or node.get("required") or "$ref" in node or "$defs" in node:
        return True
    inner = [node.get(key) for key in (*_APPLICATORS, *_HOLDERS) if key != "patternProperties"]
    return _has_structure([*inner, *node.get("patternProperties", {}).values()])


def _types(parts: Parts) -> list[str]:
    allowed = [as_list(part["type"]) for part in parts if "type" in part]
    return [
        name
        for name in TYPES
        if all(name in each or (name == "integer" and "number" in each) for each in allowed)
    ]


def _can_fit(parts: Parts) -> bool:
    """False if their types, or the tags of a union, rule each other out."""
    listed = [[part["const"]] for part in parts if "const" in part]
    listed += [p["enum"] for p in parts if "enum" in p and len(p["enum"]) <= _FEW_VALUES]
    shared = not listed or any(all(value in each for each in listed) for value in listed[0])
    return shared and bool(_types(parts))


def _array_shape(part: dict[str, Any]) -> tuple[list[Schema], Schema]:
    """The schemas of the first items, and that of the rest."""
    if isinstance(items := part.get("items", True), list):  # As before the draft of 2020.
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items


def _key(name: str) -> str:
    return json.dumps(json.dumps(name, ensure_ascii=False))
