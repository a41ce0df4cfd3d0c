import json
import random
import re
import time
from pathlib import Path

import numpy as np
import pytest

from engine import RequestError
from engine import StructuredOutputsParams as Form
from engine.grammar.forms import Arguments, ComposedForm, LenientJson
from engine.grammar.lark import lark_expression, lark_json
from engine.grammar.masks import GrammarCompiler
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.checkpoint import Checkpoint
from tests.support.models import GPT2, real_folder
from tests.support.tiny_tokenizer import EOS, VOCAB_SIZE

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCAB_SIZE + 40, [EOS])


def allowed(grammar):
    return np.flatnonzero(np.unpackbits(grammar.mask.view(np.uint8), bitorder="little")).tolist()


def walk(grammar, tokenizer, choose):
    text = b""
    for _ in range(400):
        token = choose(allowed(grammar))
        text += b"" if token == EOS else tokenizer.token_bytes(token)
        if grammar.advance(token):
            return text.decode()
        while not grammar.ready():
            time.sleep(0.001)
    raise AssertionError(f"It does not end: {text}")


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (Form(regex=r"[a-c]{2}/[0-9]{1,3}"), r"[a-c]{2}/[0-9]{1,3}"),
        (Form(choice=['é😀"\x7f', "a|b", "<|im_end|>"]), 'é😀"\x7f|a\\|b|<\\|im_end\\|>'),
        (Form(grammar='\ufeffstart: "(" start ")" | "x"\r\n'), r"\(*x\)*"),
        (Form(choice=["a <|im_end|> b"]), r"a <\|im_end\|> b"),
        (Form(grammar='root ::= "yes" | "no"'), "yes|no"),
        (Form(grammar=f'start: "<" {lark_json({"enum": [1, 2]})} ">"'), r"<\s*[12]\s*>"),
    ],
    ids=["regex", "choice", "lark", "special token as text", "gbnf", "json in lark"],
)
def test_every_walk_through_the_masks_matches(compiler, tokenizer, form, pattern):
    for seed in range(8):
        text = walk(compiler.compile(form), tokenizer, random.Random(seed).choice)
        assert re.fullmatch(pattern, text)
    inside = compiler.compile(Form(grammar=f'start: "[" {lark_expression(form)} "]"'))
    assert re.fullmatch(rf"\[({pattern})\]", walk(inside, tokenizer, random.Random(0).choice))


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["mapping", "text"])
def test_every_walk_fits_the_schema(compiler, tokenizer, schema):
    for seed in range(8):
        grammar = compiler.compile(Form(json=schema))
        value = json.loads(walk(grammar, tokenizer, random.Random(seed).choice))
        assert {key: type(item) for key, item in value.items()} == {"name": str, "ok": bool}
        assert len(value["name"]) <= 8


def test_a_model_that_loves_whitespace_still_finishes(compiler, tokenizer):
    def choose(tokens):
        return next((t for t in tokens if tokenizer.token_bytes(t).isspace()), tokens[0])

    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    loose = schema | {"x-guidance": {"whitespace_pattern": r"\s+", "item_separator": r",\s*"}}
    assert len(json.loads(walk(compiler.compile(Form(json=loose)), tokenizer, choose))) == 2


def test_one_slow_mask_fails_every_choice_of_its_request_and_no_other(
    compiler, tokenizer, monkeypatch
):
    form = Form(json=SCHEMA)
    first, other = compiler.compile(form), compiler.compile(form)
    second, token = first.copy(), allowed(first)[0]
    with monkeypatch.context() as patch:
        patch.setattr("engine.grammar.masks.MAX_MASK_SECONDS", -1)
        with pytest.raises(RequestError, match="to find the next tokens"):
            walk(first, tokenizer, lambda _: token)
    with pytest.raises(RequestError, match="to find the next tokens"):
        walk(second, None, lambda _: EOS)
    assert not other.advance(token)


def wide(count):
    return {"properties": {f"p{n}": {"type": "boolean"} for n in range(count)}, "type": "object"}


def fits(grammar, tokenizer, text):
    for token in [*tokenizer.encode(text), EOS]:
        if token not in allowed(grammar):
            return False
        if grammar.advance(token):
            return True
        while not grammar.ready():
            time.sleep(0.001)


@pytest.mark.parametrize("count", [500, 1000])
def test_hundreds_of_optional_properties_are_served_to_the_end(compiler, tokenizer, count):
    value = {f"p{n}": True for n in (0, 1, 2, 3, 77, count - 1)}
    assert fits(compiler.compile(Form(json=wide(count))), tokenizer, json.dumps(value))


@pytest.mark.parametrize(
    "awkward",
    [
        {"propertyNames": {"type": "string"}},
        {"uniqueItems": True, "maximum": 1e20, "pattern": "^{[a-z]+}$", "required": None},
    ],
)
def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(compiler, tokenizer, awkward):
    counts = {"additionalProperties": {"type": "integer", "maximum": 9}, **awkward}
    schema = {"properties": {"counts": {"$ref": "#/parts/0"}}, "parts": [counts]}
    with pytest.raises(RequestError):
        compiler.compile(Form(json=schema))
    for text, expected in [('{"counts": {"a": 9}}', True), ('{"counts": {"a": 10}}', False)]:
        assert fits(compiler.compile(LenientJson(json=schema)), tokenizer, text) == expected


def tool(schema, strict=False):
    return ComposedForm(grammar="start: f", parts={"f": Arguments("f", schema, strict)})


def test_a_pattern_that_proves_too_hard_in_mid_reply_is_given_up_unless_strict():
    tokenizer = ModelTokenizer(Checkpoint(Path(real_folder(GPT2))))  # It takes a large vocabulary.
    compiler = GrammarCompiler(tokenizer, 50257, [EOS])
    words = {"type": "string", "pattern": r"^(\S+\s*){1,100}$"}
    schema = {"type": "object", "properties": {"words": words, "size": {"enum": [1, 2]}}}
    text = json.dumps({"words": "one two three four five six seven " * 3, "size": 2})
    for form in (tool(schema), LenientJson(json=schema)):
        grammar = compiler.compile(form)
        assert not fits(grammar.copy(), tokenizer, text.replace("2", "3"))
        assert fits(grammar, tokenizer, text)
    with pytest.raises(RequestError, match="cannot be used"):
        fits(compiler.compile(tool(schema, strict=True)), tokenizer, text)
    # Those failures are not passed on to later requests.
    for form in (tool(schema), tool(schema, strict=True)):
        assert fits(compiler.compile(form), tokenizer, '{"words": "a"}')
        assert not fits(compiler.compile(form), tokenizer, '{"words": " a"}')


def test_a_tool_whose_masks_are_too_slow_is_still_held_to_an_object(compiler, tokenizer):
    grammar = compiler.compile(tool(SCHEMA))
    grammar._maker._too_slow = True
    assert not fits(grammar.copy(), tokenizer, '{"name": "a", "ok": true]')
    assert fits(grammar, tokenizer, '{"name": "a", "ok": true}')


@pytest.mark.parametrize("malformed", [{"properties": ["a"]}, {"anyOf": ["string"], "$ref": "#"}])
def test_a_malformed_strict_tool_is_refused_by_name(compiler, malformed):
    with pytest.raises(RequestError, match="tool 'f' is strict"):
        compiler.compile(tool({"type": "object", "required": ["a"]} | malformed, strict=True))


def test_a_bound_too_large_for_a_float_does_not_fail_a_tool(compiler, tokenizer):
    lists = {"type": "array", "items": SCHEMA, "minItems": json.loads("1e999")}
    assert fits(compiler.compile(tool({"properties": {"a": lists}})), tokenizer, '{"a": []}')


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {}}}


REFUSED = {
    "unsupported": (Form(json={"type": "array", "uniqueItems": True}), "uniqueItems"),
    "unsatisfiable": (Form(json={"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
    "not json": (Form(json="{'a': 1}"), "not valid JSON"),
    "nan": (Form(json={"const": float("nan")}), "not valid JSON"),
    "not an object": (Form(json="[]"), "must be an object"),
    "surrogate": (Form(json={"const": "\ud800"}), "surrogate"),
    "deep": (Form(json=nested(80)), "nested more than 64"),
    "deep text": (Form(json="[" * 100_000), "not valid JSON"),
    "large": (Form(json={"enum": list(range(300_000))}), "limit of 262,144"),
    "long regex": (Form(regex="a?" * 50_000), "limit of 4,096"),
    "long pattern": (Form(json={"items": {"pattern": "a?" * 50_000}}), "limit of 4,096"),
    "endless": (Form(json={"$ref": "#"}), "no text can match"),
    "chain of references": (Form(json=chain(3000)), "chains of references"),
    "too wide": (Form(json=wide(1001)), "more than 1,000 optional properties"),
    "lenient, misspelt": (LenientJson(json={"type": "strnig"}), "strnig"),
    "lenient, dangling": (LenientJson(json={"$ref": "#/$defs/a"}), "defs/a"),
    "bad regex": (Form(regex="(a"), "invalid regex"),
    "bad rule": (Form(grammar="start: missing"), "missing"),
    "no choices": (Form(choice=[]), "at least one"),
    "a number as a choice": (Form(choice=[1]), "string"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_or_explosive_form_is_refused_with_its_cause(compiler, case):
    form, cause = REFUSED[case]
    with pytest.raises(RequestError, match=cause) as caught:
        compiler.compile(form)
    assert caught.value.param == "structured_outputs"
