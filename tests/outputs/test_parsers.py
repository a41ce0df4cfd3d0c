"""Reasoning, content and calls, however the text is cut into pieces."""

import json
import random
from functools import cache

import pytest

from engine.grammar.patterns import atoms
from engine.grammar.reply_format import THINK, ReplyFormat
from engine.outputs.formats.written import HERMES, LLAMA3, harmony
from engine.outputs.parser import ReplyParser
from tests.support.template_kinds import KINDS
from tests.support.templates import SCHEMAS, TemplateCheck, read

PLAIN = ReplyFormat(HERMES, THINK)


@cache
def check_of(kind):
    return TemplateCheck(KINDS[kind])


def both_ways(format, text, thinking="over", **options):
    whole = read(format, thinking, [text], **options)
    assert read(format, thinking, [*text, ""], **options) == whole
    return whole


def damaged(rng, text, spare):
    """The text, with some of its parts dropped, cut short or swapped for others."""
    parts = atoms(text)
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(parts) + 1)
        parts[at : at + rng.randrange(3)] = rng.choices(spare, k=rng.randrange(3))
    text = "".join(parts)
    return text[: rng.randrange(len(text) + 1)] if rng.random() < 0.4 else text


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_replies_read_the_same_in_pieces_and_lose_no_text(kind):
    rng, check = random.Random(kind), check_of(kind)
    spare = [atom for _, text, _ in check.replies for atom in atoms(text)] + [*"\\'\"{}[](), \né😀"]
    for _ in range(60):
        prompt, text, _ = rng.choice(check.replies)
        text, thinking = damaged(rng, text, spare), check.format.thinking_after(prompt)
        # No markup has these letters. One in a call's id or name would be markup, or no tool.
        for letter in "ЖЯ":
            at = rng.randrange(len(text) + 1)
            text = text[:at] + letter + text[at:]
        options = {"only_at_start": rng.random() < 0.2}
        whole = read(check.format, thinking, [text], **options)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text)])))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(check.format, thinking, pieces, **options) == whole, pieces
        assert [repr(whole).count(letter) for letter in "ЖЯ"] == [1, 1], text


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_that_is_cut_off_anywhere_keeps_its_arguments_so_far(kind):
    check = check_of(kind)
    prompt, text, _ = next(reply for reply in check.replies if "Paulo" in reply[1])
    thinking = check.format.thinking_after(prompt)
    for end in range(text.index("Paulo") + 5, text.index("high") + 5):
        _, said, [(name, arguments)], whole = read(check.format, thinking, [text[:end]])
        assert (name, whole) == ("get_weather", False)
        assert all(
            word in arguments + said for word in ("Paulo", "12", "high") if word in text[:end]
        )


@pytest.mark.parametrize(
    "text",
    [
        "No call: <tool> {a < b} \n",
        '<tool_call>\n{"name": "get_wea',
        '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>',
        "<tool_call>\nget()\n</tool_call>",
    ],
)
def test_what_is_no_call_of_a_tool_is_content(text):
    assert both_ways(PLAIN, text) == ("", text, [], False)


@pytest.mark.parametrize("start", ["{", '{"type": "function", ', "Well. <|python_tag|>{"])
def test_llama_calls_need_no_marker_but_other_json_is_content(start):
    format, call = ReplyFormat(LLAMA3), '"name": "get", "parameters": {"a": 1}}'
    assert both_ways(format, start + call)[2:] == ([("get", '{"a": 1}')], True)
    assert both_ways(format, start + '"name": "Ann"}')[1:3] == (start + '"name": "Ann"}', [])


def test_a_call_inside_a_json_answer_is_content():
    text = '["<tool_call>{"name": "get", "arguments": {}}"]'
    assert both_ways(PLAIN, text, only_at_start=True) == ("", text, [], False)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get <|constrain|>json",
        "<|channel|>commentary to=functions.get<|constrain|>json",
        " to=functions.get<|channel|>commentary",
    ],
)
def test_harmony_takes_a_preamble_and_the_recipient_on_either_side_of_the_channel(header):
    parts = ["<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>A plan."]
    text = "<|end|><|start|>assistant".join([*parts, header + '<|message|>{"a":1}'])
    expected = ("Hm.", "A plan.", [("get", '{"a":1}')], True)
    assert both_ways(harmony(parallel=False), text, "possible") == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " [1]\n", " [1]\n"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, r"""['it\'s "so"\x41', None]""", ['it\'s "so"A', None]),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"$ref": "#/properties/a"}, '{"b": 1}', {"b": 1}),
    ],
    ids=range(10),
)
def test_the_schema_gives_a_parameter_its_type(schema, text, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"word": {"type": "string"}}}}
    call = f"<tool_call>\n<use=f>\n<arg=a>\n{text}\n</arg>\n</use>\n</tool_call>"
    [(_, arguments)] = both_ways(check_of("xml").format, call, tools=tools)[2]
    assert json.loads(arguments) == {"a": value}


def test_a_long_string_parameter_streams():
    start = "<tool_call>\n<use=get_weather>\n<arg=city>\nline\nand more"
    [delta] = ReplyParser(check_of("xml").format, "over", SCHEMAS).feed(start)[2]
    assert delta.arguments == r'{"city": "line\nand more'


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("possible", "<think>\nHm, a < b.\n</think>\n\nYes.", ("Hm, a < b.", "Yes.")),
        ("possible", " No <think> here ", ("", " No <think> here ")),
        ("possible", "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        ("possible", "</think>Yes.", ("", "Yes.")),
        ("possible", "<thi", ("", "<thi")),
        ("open", "Hm.</think>A </think> B", ("Hm.", "A </think> B")),
        ("open", "Cut off at </thi", ("Cut off at </thi", "")),
    ],
)
def test_reasoning_is_split_from_the_answer(thinking, text, expected):
    assert both_ways(PLAIN, text, thinking)[:2] == expected


def test_the_prompt_says_where_reasoning_stands():
    endings = ["assistant\n", "<think>\n", "<think>\n\n</think>\n\n"]
    assert list(map(PLAIN.thinking_after, endings)) == ["possible", "open", "over"]
