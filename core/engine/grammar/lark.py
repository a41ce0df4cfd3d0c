"""From the form that a reply must have to a Lark grammar for llguidance, within limits."""

import json
import re
from collections.abc import Mapping
from typing import Any

from engine.inputs.errors import RequestError, check_unicode
from engine.inputs.params import StructuredOutputsParams

MAX_GRAMMAR_CHARS = 256 * 1024
MAX_REGEX_CHARS = 4096  # The work of one mask can grow with the square of this.
MAX_SCHEMA_DEPTH = 64
MAX_OPTIONAL_PROPERTIES = 1000  # In a fixed order, the work of a mask grows with their square.
# Enough to pretty-print, and too little for a model to fill its reply with.
WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"

_PARAM = "structured_outputs"
_SPACING = {
    "whitespace_flexible": True,
    "whitespace_pattern": WHITESPACE,
    "item_separator": ",",
    "key_separator": ":",
}


def lark_json(schema: Mapping[str, Any] | str, *, lenient: bool = False) -> str:
    """An expression for a Lark grammar that matches JSON of this schema, with bounded spacing."""
    try:
        parsed = json.loads(_checked(schema)) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise refusal("a JSON schema must be an object, as from pydantic's model_json_schema()")
        _check_shape(parsed)
        options = {**parsed.get("x-guidance", {}), **_SPACING}
        options |= {"lenient": True} if lenient else {}
        text = json.dumps({**parsed, "x-guidance": options}, allow_nan=False, ensure_ascii=False)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise refusal(f"the schema is not valid JSON ({error})") from error
    return f"%json {_checked(text)}"


def lark_expression(form: StructuredOutputsParams) -> str:
    """An expression for a Lark grammar that matches a text of this form."""
    from llguidance import regex_to_lark

    if form.regex is not None:
        return f"/{regex_to_lark(_checked(form.regex, MAX_REGEX_CHARS), '')}/"
    if rules := _own_rules(form):
        return f"%lark {{\n{rules}\n}}"
    return lark_json({"type": "object"} if form.json is None else form.json)


def lark_grammar(form: StructuredOutputsParams) -> str:
    """A whole grammar that matches a text of this form."""
    return _own_rules(form) or f"start: {lark_expression(form)}"


def _own_rules(form: StructuredOutputsParams) -> str | None:
    """The whole Lark grammar of a form that one expression cannot hold."""
    from llguidance.gbnf_to_lark import any_to_lark

    if form.grammar is not None:
        source = _checked(form.grammar).removeprefix("\ufeff").replace("\r\n", "\n")
        try:
            return any_to_lark(source)
        except Exception as error:  # Its parser has no error type of its own.
            raise refusal(f"it has no `start:` rule of Lark, and is not GBNF ({error})") from error
    if form.choice is not None:
        if not isinstance(form.choice, list | tuple) or not form.choice:
            raise refusal("`choice` must be a list of at least one string")
        # As one terminal, the choices cost the lexer a little and the parser nothing.
        words = " | ".join(json.dumps(_checked(word)) for word in form.choice)
        return f"start: CHOICE\nCHOICE: {_checked(words)}"
    return None


def _check_shape(schema: Mapping[str, Any]) -> None:
    level: list[Any] = [schema]
    size = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        children = [node.values() if isinstance(node, Mapping) else node for node in level]
        size += sum(map(len, children))
        if size > MAX_GRAMMAR_CHARS:
            raise too_long(MAX_GRAMMAR_CHARS)
        for node in level:
            if isinstance(node, Mapping) and isinstance(node.get("pattern"), str):
                _checked(node["pattern"], MAX_REGEX_CHARS)
            if isinstance(node, Mapping) and _optional(node) > MAX_OPTIONAL_PROPERTIES:
                raise refusal(
                    f"an object in it has more than {MAX_OPTIONAL_PROPERTIES:,} optional properties"
                )
        level = [c for nodes in children for c in nodes if isinstance(c, dict | list | tuple)]
        if not level:
            return
    raise refusal(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")


def _optional(node: Mapping[str, Any]) -> int:
    listed, required = node.get("properties"), node.get("required")
    count = len(listed) if isinstance(listed, Mapping) else 0
    return count - (len(required) if isinstance(required, list) else 0)


def _checked(text: object, limit: int = MAX_GRAMMAR_CHARS) -> str:
    if not isinstance(text, str):
        raise refusal(f"a string is needed, not {type(text).__name__}")
    if len(text) > limit:
        raise too_long(limit)
    check_unicode(text, _PARAM)
    return text


def too_long(limit: int) -> RequestError:
    return refusal(f"it, or a pattern in it, is longer than the limit of {limit:,} characters")


def refusal(reason: str) -> RequestError:
    # llguidance goes on to quote the grammar, which the user may never have seen.
    reason = re.split(r"\n +\d+ \||<non-verbose/>", reason)[0].strip()[:1000].rstrip(".")
    reason = reason.replace("NoExtensionBias", "no text can match it")
    return RequestError(
        f"The schema or grammar cannot be used: {reason}. Correct or simplify it.", _PARAM
    )
