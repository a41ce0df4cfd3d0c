"""What models write and clients send, beyond what a template renders for itself."""

import json
import time

import pytest

from engine.api import RequestError
from engine.api.conversation_prompt import prompt_for
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.chat_template import ChatTemplate
from engine.outputs.formats.choose import Vocabulary, choose_format
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completions import as_conversation
from tests.support.chat import user
from tests.support.template_kinds import JSON, KINDS, NAME, each_call, template, with_efforts
from tests.support.templates import STOPS, Bytes, assistant, read

_ROME = '{"city": "Rome"}'
_WITH_ID = f'{{"name": "{NAME}", "arguments": {JSON}, ' + '"id": "{{ c.id }}"}'


def format_of(source):
    return choose_format(ChatTemplate(source, {}), Vocabulary(stops=STOPS))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (
            template("[TOOL_CALLS][" + each_call(_WITH_ID, ", ") + "]"),
            f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {_ROME}}}, '
            '{"name": "get", "arguments": {}}]',
        ),
        (
            template(each_call(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}")),
            f"[TOOL_CALLS]get_weather[ARGS]{_ROME}[TOOL_CALLS]get[ARGS]{{}}",
        ),
        (
            KINDS["xml"].replace("use", "function"),
            "<function=get_weather>\n<arg=city>\nRome\n</arg>\n</function>\n</tool_call>"
            "<tool_call>\n<function=get>\n</function>\n</tool_call>",
        ),
    ],
    ids=["no id in JSON", "no id before the arguments", "no first tag"],
)
def test_a_call_may_lack_what_its_models_leave_out(source, text):
    format, vocabulary = format_of(source), Bytes(["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"])
    for said in ("", "Wait."):
        expected = ("", said, [("get_weather", _ROME), ("get", "{}")], True)
        assert read(format, "over", [said + text]) == expected
        assert read(format, "over", list(said + text)) == expected
    assert vocabulary.refused_at("Wait." + text, format, "over") is None
    assert vocabulary.refused_at("Wait." + text.replace("city", "town"), format, "over")


@pytest.mark.parametrize("start", ["", "Well."])
def test_a_long_run_of_whitespace_is_kept_and_is_cheap(start):
    format, pieces = format_of(KINDS["json"]), [start, *["\n" * 8] * 10_000, "So."]
    began = time.thread_time()
    assert read(format, "over", pieces)[1] == "".join(pieces)
    assert time.thread_time() - began < 2


@pytest.mark.parametrize(
    ("source", "given"),
    [
        (with_efforts("no_think", "low", "high"), "no_think low low high high high high"),
        (with_efforts("low", "medium", "high"), "low low low medium high high high"),
        (KINDS["harmony"], "low low low medium high high high"),
        ("{{ reasoning_effort }}" + KINDS["json"], "none minimal low medium high xhigh max"),
    ],
    ids=range(4),
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(source, given):
    asked = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    assert list(map(format_of(source).nearest_effort, asked)) == given.split()


def prompt_of(source, parameters, messages=()):
    prompts = ChatPrompts(ChatTemplate(source, {}), Bytes(()).tokenizer, False)
    tools = [{"type": "function", "function": {"name": "get", "parameters": parameters}}]
    request = ChatRequest.parse({"messages": [*user("Hi"), *messages], "tools": tools})
    return prompt_for(prompts, format_of(source), as_conversation(request), {})["prompt"]


_PICKY = (
    "{% for t in tools or [] %}{% for k, p in t.function.parameters.properties.items() %}"
    "{{ k + ' ' + p.description + p.get('type', '') }}"
    "{% if p.enum %}{{ ' = ' + p.default }}{% endif %}{% endfor %}{% endfor %}"
) + KINDS["json"]


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": "integer", "description": "It ", "enum": [1, 2], "default": 1}, "It integer = 1"),
        ({"type": "string"}, "a string"),
        ({"type": ["string", "null"]}, '"anyOf": [{"type": "string"}, {"type": "null"}]'),
    ],
)
def test_a_schema_that_a_template_fails_on_is_respelt(schema, shown):
    parameters = {"type": "object", "properties": {"a": schema}}
    assert shown in prompt_of(_PICKY, parameters)
    assert json.dumps(parameters) in prompt_of(KINDS["json"], parameters)


def test_a_tool_may_list_no_properties_but_a_refusal_for_another_cause_stands():
    assert '"properties": {}' in prompt_of(_PICKY, {"type": "object"})
    with pytest.raises(RequestError, match="Never"):
        prompt_of("{{ raise_exception('Never') }}" + _PICKY, {"type": "object"})


def test_a_call_that_was_cut_off_goes_back_to_a_template_that_insists_on_an_object():
    source = template(each_call(f"<|do|>{NAME} " + "{{ dict(c.function.arguments) | tojson }}"))
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Cut"}
    assert "Ro" in prompt_of(source, {}, [assistant("", "", [("get", '{"city": "Ro')]), result])
