"""/v1/responses through the `openai` client, on trained models."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chat import WEATHER, user

QUESTION = "What is the capital of France? Answer in one sentence."
TOOL = {"type": "function", **WEATHER["function"]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def respond_both_ways(client, **request):
    """The unstreamed response and the events, having checked their types and that they agree."""
    request = {"model": "m", "temperature": 0, "max_output_tokens": 60} | request
    whole = client.responses.create(**request)
    Response.model_validate(whole.to_dict())
    events = list(client.responses.create(**request, stream=True))
    for event in events:
        EVENT.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [e.item for e in events if e.type.endswith("item.done")] == events[-1].response.output
    return whole, events


def test_an_answer_is_the_one_that_chat_gives(assistant_client):
    client = assistant_client
    response, events = respond_both_ways(
        client, input=QUESTION, instructions="Be brief.", include=["message.output_text.logprobs"]
    )
    messages = [{"role": "system", "content": "Be brief."}, *user(QUESTION)]
    chat = client.chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=60
    )
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert "".join(e.delta for e in events if e.type.endswith("delta")) == response.output_text
    assert "".join(e.token for e in response.output[0].content[0].logprobs) == response.output_text
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]


def test_the_token_limit_makes_it_incomplete(client):
    response, _ = respond_both_ways(client, input=QUESTION, max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_call_and_its_result_make_a_round_trip(client):
    ask = user([{"type": "input_text", "text": "What is the weather in Paris?"}])
    forced = {"type": "function", "name": "get_weather"}
    response, events = respond_both_ways(client, input=ask, tools=[TOOL], tool_choice=forced)
    [call] = response.output
    assert (call.type, call.name, call.status) == ("function_call", "get_weather", "completed")
    assert json.loads(call.arguments) == {"city": "Paris"}
    assert "".join(e.delta for e in events if e.type.endswith("delta")) == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Foggy"}
    after = client.responses.create(
        model="m", input=[*ask, call, result], tools=[TOOL], max_output_tokens=1
    )
    chat_call = {"id": "1", "function": {"name": call.name, "arguments": call.arguments}}
    same = [
        *user("What is the weather in Paris?"),
        {"role": "assistant", "tool_calls": [chat_call]},
        {"role": "tool", "tool_call_id": "1", "content": "Foggy"},
    ]
    chat = client.chat.completions.create(model="m", messages=same, tools=[WEATHER], max_tokens=1)
    assert after.usage.input_tokens == chat.usage.prompt_tokens


class Verdict(pydantic.BaseModel):
    true: bool


def test_the_clients_stream_helper_parses_structured_output(client):
    request = {"model": "m", "temperature": 0, "max_output_tokens": 30}
    with client.responses.stream(**request, input="Is ice cold?", text_format=Verdict) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Verdict)
    assert client.responses.create(**request, input=[*user("Hi"), *response.output, *user("Hi")])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": "word " * 3000}, "input"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**{"model": "m", "input": "Hi"} | fields)
    assert caught.value.param == param
