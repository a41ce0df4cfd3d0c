"""Formats that are worked out from chat templates, against transformers' rendering of them."""

import json
from itertools import permutations

import pytest

from engine.api import RequestError
from engine.api import StructuredOutputsParams as Form
from engine.api.conversation_prompt import prompt_for
from engine.grammar.reply_format import THINK, Reasoning
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.chat_template import ChatTemplate
from engine.outputs.formats.choose import Vocabulary, choose_format
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completions import as_conversation
from tests.support.chat import function, user
from tests.support.template_kinds import KINDS, each_call, template
from tests.support.templates import STOPS, TOOLS, Bytes, TemplateCheck, assistant


def format_of(source, *flags, **vocabulary):
    return choose_format(ChatTemplate(source, {}), Vocabulary(stops=STOPS, **vocabulary), *flags)


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_are_transformers_and_replies_read_back(kind):
    check = TemplateCheck(KINDS[kind])
    assert check.rendering_faults() == []
    assert check.reading_faults(every_cut=False) == []
    assert bool(check.notes) == (kind == "calls not shown")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_grammar_takes_what_the_template_writes_and_no_other_argument(kind):
    assert TemplateCheck(KINDS[kind]).grammar_faults() == []


def test_the_check_finds_a_prompt_that_differs():
    check = TemplateCheck(KINDS["json"])
    check.format = format_of(KINDS["json"], "generic")
    assert check.rendering_faults()


def test_the_check_finds_a_format_that_is_wrong():
    check = TemplateCheck(KINDS["xml"])
    check.format = format_of(KINDS["json"])
    assert check.reading_faults(every_cut=False)


@pytest.mark.parametrize(
    ("source", "flag", "name", "history"),
    [
        ("{{ messages }}", "auto", "generic", "generic"),
        ("{{ messages }}", "mistral", "mistral", "generic"),
        (KINDS["json"], "auto", "hermes", "template"),
        (KINDS["json"], "generic", "generic", "generic"),
        (KINDS["xml"], "qwen3_coder", "template", "template"),
        (KINDS["xml"], "hermes", "hermes", "template"),
        (KINDS["bare json"], "auto", "llama3_json", "template"),
        (template(""), "auto", "assumed", "content"),
        (template(""), "pythonic", "pythonic", "content"),
    ],
    ids=range(9),
)
def test_which_format_a_template_and_a_flag_choose(source, flag, name, history):
    calls = format_of(source, flag).calls
    assert (calls.name, calls.history) == (name, history)


def test_a_response_template_says_what_the_chat_template_does_not():
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {"open": "<do>", "close": "</do>", "content": "python-call-list"},
    }
    format = format_of(template(""), response_template={"fields": fields})
    assert format.reasoning == Reasoning("<hm>", "</hm>")
    assert format.calls.write([{"name": "f", "arguments": {"a": "b"}}]) == '<do>[f(a="b")]</do>'


def test_reasoning_flags_add_markers_only_where_the_template_has_none():
    assert format_of(KINDS["json array with ids"], "auto", "qwen3").reasoning.open == "[PLAN]"
    assert format_of(KINDS["python"], "auto", "glm45").reasoning == THINK
    assert format_of(KINDS["json"], "auto", "none").reasoning is None


def prompt_of(source, messages, special=()):
    tokenizer = Bytes(special).tokenizer
    prompts = ChatPrompts(ChatTemplate(source, {}), tokenizer, False)
    request = ChatRequest.parse({"messages": messages, "tools": TOOLS})
    ids = tokenizer.encode(
        prompt_for(prompts, format_of(source), as_conversation(request), {})["prompt"], False
    )
    return tokenizer.decode(ids), [tokenizer.added_tokens[i] for i in ids if i > 255]


def called(arguments):
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Warm"}
    return [*user("Hi"), assistant("", "", [("get", arguments)]), result]


def test_arguments_cannot_forge_the_markers_of_a_call_that_the_engine_writes():
    marks = ["<|tool_call_start|>", "<|tool_call_end|>"]
    chat = called(json.dumps({marks[1]: "".join(marks)}))
    assert prompt_of(KINDS["calls not shown"], chat, marks)[1] == marks


def test_a_call_that_was_cut_off_can_be_sent_back_to_a_template_that_needs_names():
    assert '{"city": "Ro' in prompt_of(KINDS["xml"], called('{"city": "Ro'))[0]


def test_a_template_that_writes_ids_for_names_gets_ids_that_have_them():
    call = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments }}"
    source = template("<|tool_calls_section_begin|>" + each_call(call))
    assert "<|tool_call_begin|>functions.get:0<|" in prompt_of(source, called("{}"))[0]


@pytest.fixture(scope="module")
def allows():
    vocabulary, format = Bytes(["<tool_call>"]), format_of(KINDS["xml"])

    def allows(tool, *arguments):
        written = "".join(f"<arg={key}>\n{value}\n</arg>\n" for key, value in arguments)
        text = f"<tool_call>\n<use=f>\n{written}</use>\n</tool_call>"
        return vocabulary.refused_at(text, format, "over", [tool], required=True) is None

    return allows


@pytest.mark.parametrize("strict", [pytest.param(False, marks=pytest.mark.slow), True])
def test_parameters_come_in_any_order_once_each_and_fit_their_schemas(allows, strict):
    tool = function(
        "f",
        code={"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        unit={"anyOf": [{"enum": ["°C", "K"]}, {"type": "null"}]},
        span={"$ref": "#/$defs/span"},
    )
    span = {"type": "object", "properties": {"end": {"type": "integer", "maximum": 9}}}
    tool["function"]["parameters"]["$defs"] = {"span": span}
    tool["function"]["strict"] = strict
    good = {"code": "abc", "unit": "°C", "span": '{"end": 9}'}
    assert all(allows(tool, *order) for order in permutations(good.items()))
    assert allows(tool, *(good | {"unit": "null"}).items())
    assert not allows(tool, *list(good.items())[1:])
    assert not allows(tool, *good.items(), ("code", "a"))
    for bad in ({"code": "abcd"}, {"code": "a1"}, {"unit": "F"}, {"span": '{"end": 10}'}, {"x": 1}):
        assert not allows(tool, *(good | bad).items()), bad


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"format": "date"}, {"pattern": "^(?!a)b"}])
def test_only_a_strict_tool_fails_for_a_limit_that_parameters_cannot_be_held_to(allows, limit):
    tool = function("f", a={"type": "string", **limit}, b={"type": "integer"})
    assert allows(tool, ("a", "b"), ("b", 1))
    assert not allows(tool, ("a", "b"), ("b", "c"))
    tool["function"]["strict"] = True
    with pytest.raises(RequestError, match="tool 'f' is strict"):
        allows(tool)


@pytest.mark.slow
def test_a_hopeless_schema_leaves_a_tools_parameters_free(allows):
    tool = function("f", a={"type": "integer", "minimum": 2, "maximum": 1})
    assert allows(tool, ("a", 1))
    tool["function"]["parameters"] = {"$ref": "#"}
    assert allows(tool, ("any", "thing"))


def test_an_answer_of_fixed_form_comes_in_its_channel():
    vocabulary = Bytes(["<|channel|>", "<|message|>", "<|end|>", "<|start|>"])
    options = (format_of(KINDS["harmony"]), "possible", [], Form(choice=["4"]))
    start = (
        "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>"
    )
    assert vocabulary.refused_at(start + "4", *options) is None
    assert vocabulary.refused_at(start + "5", *options)
    assert vocabulary.refused_at("4", *options)
