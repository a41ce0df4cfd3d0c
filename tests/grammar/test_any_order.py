"""The grammar of arguments in any order, against the jsonschema library."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from engine import RequestError
from engine.grammar.any_order import lark_any_order
from engine.grammar.simplify import simplified

SCALARS = [None, True, 0, 7, 2.5, "", "cat", "dog", 'é"\n']
NAMES = ["a", "b", "kind", 'é "x"']
WHOLE, TEXT = {"type": "integer"}, {"type": "string"}


def closed(required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}


SCHEMAS = {
    "closed": closed(["b"], a=WHOLE, b=TEXT),
    "nothing": closed(),
    "open": {"type": "object", "properties": {"a": WHOLE, 'é "x"': TEXT}, "required": ["kind"]},
    "map": {"properties": {"a": TEXT, "b": False}, "additionalProperties": closed(a=WHOLE, b={})},
    "nullable": closed(a=closed(["a"], a=WHOLE, b=TEXT) | {"type": ["object", "null"]}),
    "list": {"type": "array", "items": closed(a={}, b={}), "minItems": 1, "maxItems": 2},
    "tuple": {"type": "array", "prefixItems": [WHOLE, closed(a={}, b={})], "items": False},
    "tree": closed(a=WHOLE, b={"type": "array", "items": {"$ref": "#"}}),
    "union": {
        "properties": {"kind": {"enum": ["cat", "dog"]}},
        "oneOf": [{"$ref": "#/definitions/cat"}, closed(["kind"], b=TEXT, kind={"const": "dog"})],
        "definitions": {"cat": closed(["kind", "a"], a=WHOLE, kind={"const": "cat"})},
    },
    "either": closed(a=WHOLE, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "both": {
        "allOf": [
            {"properties": {"a": {"type": "number", "maximum": 5}, "b": TEXT}},
            {"type": "object", "properties": {"a": WHOLE}, "required": ["b"]},
        ]
    },
    "listed": closed(a={"$ref": "#/$defs/a~1b", "minLength": 1}, b={})
    | {"$defs": {"a/b": {"enum": ["", "cat"]}}},
}


def any_value(rng, depth=0):
    kind = rng.random() * (1 + depth)
    if kind < 0.7:
        return {name: any_value(rng, depth + 1) for name in rng.sample(NAMES, rng.randrange(3))}
    if kind < 0.95:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return rng.choice(SCALARS)


@pytest.fixture(scope="module")
def single_bytes():
    return LLTokenizer("byte")


@pytest.mark.parametrize("name", SCHEMAS)
def test_it_accepts_exactly_the_values_that_fit_and_has_no_dead_end(single_bytes, name):
    schema, rng = SCHEMAS[name], random.Random(0)
    expression = lark_any_order(simplified(schema, lambda limit: True, repair=False), exact=True)
    start = LLMatcher(single_bytes, f"start: {expression}", log_level=0)
    assert not start.is_error(), start.get_error()
    validator, verdicts = jsonschema.Draft202012Validator(schema), set()
    for _ in range(1500):
        value, matcher = any_value(rng), start.deep_copy()
        text = json.dumps(value, ensure_ascii=False, indent=rng.choice([None, 2])).encode()
        accepted = matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting()
        assert accepted == validator.is_valid(value), text
        verdicts.add(accepted)
    assert verdicts == {False, True}

    for _ in range(20):
        matcher, text = start.deep_copy(), b""
        while not matcher.is_accepting() and len(text) < 100:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), text
            options = [byte for byte in range(256) if mask[byte]]
            likely = [byte for byte in options if byte in b'"]},0']
            text += bytes([rng.choice(likely if likely and rng.random() < 0.8 else options)])
            matcher.consume_token(text[-1])
        assert not matcher.is_accepting() or validator.is_valid(json.loads(text))


def written(schema):
    return lark_any_order(simplified(schema, lambda limit: True, repair=False), exact=True)


def choices(count):
    return [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(count)]


def test_a_short_schema_cannot_ask_for_much_work():
    assert written(
        closed(**{f"{k}{n}": TEXT for k in "ab" for n in range(9)}) | {"allOf": choices(4)}
    )
    zones = {"$defs": {"zone": {"enum": [f"zone{n}" for n in range(4000)]}}}
    assert written(closed(**{f"p{n}": {"$ref": "#/$defs/zone"} for n in range(500)}) | zones)
    copies = {f"p{n}": {"$ref": "#/$defs/zone", "maxLength": 9 + n} for n in range(500)}
    for schema in ({"type": "object", "allOf": choices(9)}, closed(**copies) | zones):
        with pytest.raises(RequestError, match="too many alternatives"):
            written(schema)
