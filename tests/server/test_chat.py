"""/v1/chat/completions through the `openai` client, on trained models."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.chat import CLOCK, WEATHER, chat_both_ways, function, user

EOS = 50256  # GPT-2's
QUESTION = user("What is the capital of France? Answer in one sentence.")
ASK_WEATHER = user("What is the weather in Paris?")


def chat(client, messages=QUESTION, **fields):
    fields = {"model": "m", "temperature": 0, "max_completion_tokens": 60} | fields
    return client.chat.completions.create(messages=messages, **fields)


def prompt_of(real, **request):
    tokens = real.http.post("/tokenize", json=request).raise_for_status().json()["tokens"]
    return real.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_question_is_answered_and_the_end_of_the_turn_has_no_logprob(assistant_client):
    [choice] = chat_both_ways(assistant_client, messages=QUESTION, logprobs=True).choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_a_reply_has_logprobs_for_its_text(client):
    request = {"messages": QUESTION, "logprobs": True, "top_logprobs": 3, "max_tokens": 12}
    [choice] = chat_both_ways(client, **request).choices
    assert len(choice.logprobs.content) == 12
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert top == sorted(top, reverse=True)
        assert (len(top), top[0]) == (3, entry.logprob)


def test_bytes_rebuild_a_character_that_spans_tokens(client):
    form = {"structured_outputs": {"choice": ["🦩"]}}
    [choice] = chat_both_ways(client, messages=QUESTION, logprobs=True, extra_body=form).choices
    assert len(choice.logprobs.content) > 1
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == "🦩"


def test_seeded_choices_differ_from_each_other_and_repeat(client):
    reply = chat_both_ways(
        client, messages=QUESTION, n=3, temperature=2, seed=1, max_tokens=5, logprobs=True
    )
    assert len({choice.message.content for choice in reply.choices}) == 3


def test_the_prompt_is_the_one_that_transformers_makes(real, client, chat_gpt2):
    from transformers import AutoTokenizer

    parts = [{"type": "text", "text": "Hi."}, {"type": "text", "text": "{{ 1 + 1 }}?"}]
    ours = [{"role": "developer", "content": "Be brief."}, *user(parts)]
    theirs = [{"role": "system", "content": "Be brief."}, *user("Hi.\n{{ 1 + 1 }}?")]
    expected = AutoTokenizer.from_pretrained(chat_gpt2).apply_chat_template(
        theirs, add_generation_prompt=True
    )["input_ids"]
    reply = chat(client, ours, max_completion_tokens=1, extra_body={"return_token_ids": True})
    assert reply.prompt_token_ids == expected
    chunks = chat(
        client,
        ours,
        max_completion_tokens=1,
        n=2,
        stream=True,
        extra_body={"return_token_ids": True},
    )
    assert [chunk.to_dict().get("prompt_token_ids") for chunk in chunks] == [expected, *[None] * 3]
    assert real.http.post("/tokenize", json={"messages": ours}).json()["tokens"] == expected


def test_the_final_message_can_be_continued(client):
    messages = [*QUESTION, {"role": "assistant", "content": "The French capital city of"}]
    reply = chat(
        client, messages, max_completion_tokens=4, extra_body={"continue_final_message": True}
    )
    assert reply.choices[0].message.content.startswith(" Paris")


class City(pydantic.BaseModel):
    name: str
    continent: Literal["Europe", "Asia"]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # The client's own.
def test_the_client_parses_a_reply_into_its_own_type_and_sends_it_back(client):
    reply = client.chat.completions.parse(
        model="m", messages=QUESTION, response_format=City, temperature=0, max_tokens=60
    )
    assert isinstance(reply.choices[0].message.parsed, City)
    history = [*QUESTION, reply.choices[0].message, *user("Thanks")]
    assert chat(client, history, max_completion_tokens=1).choices


def test_json_object_finishes_even_when_the_model_craves_whitespace(real, client):
    craved = [real.http.post("/tokenize", json={"prompt": t}).json()["tokens"][0] for t in " \n}"]
    bias = dict(zip(craved, (100, 100, 50), strict=True))
    reply = chat(client, response_format={"type": "json_object"}, logit_bias=bias)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-c]"}, r"[0-9]{3}-[a-c]"),
        ({"choice": ["Rome", "Oslo"]}, "Rome|Oslo"),
        ({"grammar": 'root ::= "x=" [1-3]'}, "x=[1-3]"),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
)
def test_structured_outputs_hold_the_reply(client, form, pattern):
    [choice] = chat(client, extra_body={"structured_outputs": form}).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("tool_choice", "tools"),
    [
        ("required", [WEATHER, CLOCK]),
        (named("get_time"), [CLOCK]),
        (
            {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [named("get_time")]},
            },
            [CLOCK],
        ),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_demanded_call_is_made_and_fits_its_schema(client, tool_choice, tools):
    request = {"tools": [WEATHER, CLOCK], "tool_choice": tool_choice, "parallel_tool_calls": False}
    [choice] = chat_both_ways(client, messages=ASK_WEATHER, **request).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [call] = choice.message.tool_calls
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def test_parallel_calls_each_get_an_index_and_an_id(client):
    request = {"tools": [WEATHER], "tool_choice": "required", "logit_bias": {EOS: -100}}
    [choice] = chat_both_ways(client, messages=ASK_WEATHER, **request, max_tokens=64).choices
    assert len({call.id for call in choice.message.tool_calls}) >= 2
    for call in choice.message.tool_calls[:2]:
        assert json.loads(call.function.arguments).keys() == {"city"}


def test_a_call_cut_off_by_the_limit_finishes_with_length(client):
    tool = function("say", text={"type": "string", "minLength": 500})
    request = {"tools": [tool], "tool_choice": "required", "max_tokens": 24}
    [choice] = chat_both_ways(client, messages=ASK_WEATHER, **request).choices
    assert choice.finish_reason == "length"
    assert '"text"' in choice.message.tool_calls[0].function.arguments


def test_with_auto_the_model_may_answer_or_call(assistant_client):
    client = assistant_client

    def turn(city):
        call = {"id": city, "function": {"name": "get_weather", "arguments": {"city": city}}}
        return [
            *user(f"What is the weather in {city}?"),
            {"role": "assistant", "tool_calls": [call]},
        ]

    shown = [*turn("Paris"), *turn("Rome"), *ASK_WEATHER]
    [choice] = chat_both_ways(client, messages=shown, tools=[WEATHER]).choices
    assert choice.finish_reason == "tool_calls"
    [choice] = chat_both_ways(client, messages=QUESTION, tools=[WEATHER], max_tokens=6).choices
    assert choice.message.content
    assert choice.message.tool_calls is None


def test_none_hides_the_tools(real):
    request = {"messages": ASK_WEATHER, "tools": [WEATHER]}
    assert "get_weather" in prompt_of(real, **request)
    assert prompt_of(real, **request, tool_choice="none") == prompt_of(real, messages=ASK_WEATHER)


def test_a_template_without_tools_is_shown_calls_and_results(real, client):
    call = {"id": "1", "function": {"name": "get_weather", "arguments": '{"city":"Paris"}'}}
    history = [
        *ASK_WEATHER,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "It is 17 degrees and foggy in Paris."},
    ]
    assert prompt_of(real, messages=history, tools=[WEATHER]).endswith(
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\n<tool_response>\nIt is 17 degrees and foggy in Paris.\n"
        "</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def schema(body):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": body, "strict": True}}


def strict_tool(**properties):
    tool = function("f", **properties)
    return tool | {"function": tool["function"] | {"strict": True}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def explosive(width):
    choice = {"anyOf": [{"required": [f"k{i}"], "type": "object"} for i in range(8)]}
    return {"allOf": [choice] * width}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": schema({"type": "nonsense"})}, "response_format"),
        ({"response_format": schema({"$ref": "#/$defs/missing"})}, "response_format"),
        ({"response_format": schema({"$ref": "#"})}, "response_format"),
        ({"response_format": schema(nested(80))}, "response_format"),
        ({"response_format": schema(explosive(12))}, "response_format"),
        ({"response_format": schema({"enum": ["x" * 300_000]})}, "response_format"),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, "structured_outputs"),
        ({"extra_body": {"structured_outputs": {"grammar": "no"}}}, "structured_outputs"),
        ({"tools": [strict_tool(a={"type": 3})]}, "tools"),
        ({"extra_body": {"structured_outputs": {}}}, "structured_outputs"),
        ({"tools": [strict_tool(a=nested(80))]}, "tools"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [WEATHER], "tool_choice": named("other")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"extra_body": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, "chat_template_kwargs"),
        ({"messages": user("word " * 3000)}, "messages"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, **fields, stream=True)
    assert caught.value.param == param
