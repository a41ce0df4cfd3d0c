"""A JSON schema cut down to the keywords that can be enforced, with its references in one place."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from engine.grammar.lark import MAX_GRAMMAR_CHARS, too_long

Schema = dict[str, Any] | bool
Keeps = Callable[[dict[str, Any]], bool]
"""Whether to keep a limit. It gets a schema of that one keyword, and the type that it limits."""

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_LIMITS = (
    *("const", "enum", "pattern", "format", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minProperties", "maxProperties"),
)
_MAX_NODES = MAX_GRAMMAR_CHARS // 8


def simplified(schema: Mapping[str, Any], keeps: Keeps, *, repair: bool) -> dict[str, Any]:
    """A schema that allows all that this one does. With `repair`, what is malformed is dropped;
    otherwise it is left for llguidance to name."""
    walk = _Walk(schema, keeps, repair)
    root: dict[str, Any] = walk.schema(schema)
    definitions = {}
    for number, target in enumerate(walk.targets):  # It grows as they are walked.
        definitions[str(number)] = walk.schema(target)
    return root | {"$defs": definitions} if definitions else root


class _Walk:
    def __init__(self, root: Mapping[str, Any], keeps: Keeps, repair: bool) -> None:
        self._root = root
        self._keeps = keeps
        self._repair = repair
        self._numbers: dict[str, int] = {}
        self._nodes = 0
        self.targets: list[Any] = []

    def schema(self, node: Any) -> Any:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise too_long(MAX_GRAMMAR_CHARS)
        if not isinstance(node, Mapping):
            return node if isinstance(node, bool) or not self._repair else True
        kept: dict[str, Any] = {}
        for key, value in node.items():
            try:
                kept |= self._keyword(key, value)
            except _MalformedError:
                kept |= {} if self._repair else {key: value}
        typed = {"type": kept["type"]} if "type" in kept else {}
        for key in _LIMITS:
            if key in node and self._keeps(typed | {key: node[key]}):
                kept[key] = node[key]
        if "patternProperties" in node and "patternProperties" not in kept:
            kept.pop("additionalProperties", None)  # It would rule out the keys that they allow.
        if isinstance(kept.get("oneOf"), list) and "anyOf" not in kept:
            kept["anyOf"] = kept.pop("oneOf")
        return kept

    def _keyword(self, key: str, value: Any) -> dict[str, Any]:
        match key, value:
            case "type", str() | [_, *_] if all(each in TYPES for each in as_list(value)):
                return {key: value}
            case "required", list() if all(isinstance(name, str) for name in value):
                return {key: value}
            case "properties" | "patternProperties", Mapping():
                patterns = ({"type": "string", "pattern": name} for name in value)
                if key == "patternProperties" and not all(list(map(self._keeps, patterns))):
                    return {}
                return {key: {name: self.schema(each) for name, each in value.items()}}
            case "items" | "prefixItems" | "allOf" | "anyOf" | "oneOf", [_, *_]:
                return {key: list(map(self.schema, value))}
            case "items" | "additionalItems" | "additionalProperties", Mapping() | bool():
                return {key: self.schema(value)}
            case "$ref", str():
                return {key: f"#/$defs/{self._number(value)}"}
            case "type" | "required" | "properties" | "items" | "anyOf" | "oneOf" | "allOf", _:
                if value is not None:  # Some clients write null for a keyword that they leave out.
                    raise _MalformedError
        return {}

    def _number(self, reference: str) -> int:
        if reference not in self._numbers:
            start, *path = unquote(reference).split("/")
            target: Any = self._root
            try:
                for step in path:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                raise _MalformedError from None
            if start != "#":
                raise _MalformedError
            self._numbers[reference] = len(self.targets)
            self.targets.append(target)
        return self._numbers[reference]


class _MalformedError(Exception):
    pass


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
