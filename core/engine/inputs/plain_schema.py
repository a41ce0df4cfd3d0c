"""A tool's schema in a spelling that templates can render, for one that fails on the client's."""

import json
from typing import Any

_NAMED = ("properties", "$defs", "definitions")
_ONE = ("items", "additionalProperties")
_LISTED = ("anyOf", "oneOf", "allOf")


def plain_schema(schema: Any) -> Any:
    """Templates take optional keywords for granted, and a type or a default for a string.

    It is only for the prompt. The reply is held to the schema as it was given.
    """
    if not isinstance(schema, dict):
        return schema
    plain = {"description": "", **schema}
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            plain[key] = {name: plain_schema(each) for name, each in value.items()}
        elif key in _LISTED and isinstance(value, list):
            plain[key] = list(map(plain_schema, value))
        elif key in _ONE:
            plain[key] = plain_schema(value)
    if isinstance(kind := plain.get("type"), list):
        del plain["type"]
        plain.setdefault("anyOf", [{"type": each} for each in kind])
    elif kind == "object":
        plain.setdefault("properties", {})
        plain.setdefault("additionalProperties", not plain["properties"])
    elif kind == "array":
        plain.setdefault("items", {})
    if ("enum" in plain or "oneOf" in plain) and not isinstance(plain.get("default", ""), str):
        plain["default"] = json.dumps(plain["default"], ensure_ascii=False)
    return plain
