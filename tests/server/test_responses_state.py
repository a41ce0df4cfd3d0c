"""Stored responses, reasoning and each kind of tool, through the `openai` client."""

import json
from functools import partial

import openai
import pytest
from openai.types.responses import Response, ResponseItemList

from engine.server import transport
from tests.server.test_responses import EVENT, TOOL, respond_both_ways
from tests.support.agents import BLOCK, agent_stage, save_agent_model, thought
from tests.support.chat import user
from tests.support.dialects import KEY, call
from tests.support.images import data_url, noise, save_tiny_vlm
from tests.support.server import wait_for

ASKS = thought("Look it up.") + call("get_weather", city="Paris")
PATCH = {"type": "custom", "name": "patch", "description": "Edit a file"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [PATCH, TOOL]}
ENDLESS = {"model": "m", "input": "Hi", "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def agent(folder):
    with agent_stage(folder, api_key=(KEY, "theirs"), max_body_bytes=100_000) as stage:
        yield stage


@pytest.fixture(scope="module")
def client(agent):
    with agent.openai() as client:
        yield client


@pytest.fixture
def ask(agent, client):
    def ask(reply, **request):
        agent.says(reply)
        response = client.responses.create(model="m", **request)
        Response.model_validate(response.to_dict())
        return response

    return ask


def result_of(item, output="Foggy"):
    return {"type": f"{item.type}_output", "call_id": item.call_id, "output": output}


def only_packed(item):
    return {"type": "reasoning", "summary": [], "encrypted_content": item.encrypted_content}


SECOND_TURNS = {
    "previous": lambda first: {"previous_response_id": first.id, "input": []},
    "references": lambda first: {
        "input": [
            *user("Weather?"),
            {"type": "item_reference", "id": first.output[0].id},
            {"id": first.output[1].id},
        ]
    },
    "whole": lambda first: {"input": [*user("Weather?"), *first.output]},
    "packed": lambda first: {
        "input": [*user("Weather?"), only_packed(first.output[0]), first.output[1]]
    },
}


@pytest.mark.parametrize("way", SECOND_TURNS)
def test_each_way_to_a_second_turn_gives_the_model_its_own_words_and_hits_the_cache(
    agent, ask, way
):
    shared = {"tools": [TOOL], "instructions": "Be brief.", "extra_body": {"cache_salt": way}}
    shared |= {"store": way in ("previous", "references")}
    first = ask(ASKS, input="Weather?", include=["reasoning.encrypted_content"], **shared)
    prompt = agent.prompts[-1]
    turn = SECOND_TURNS[way](first)
    turn["input"].append(result_of(first.output[1]))
    second = ask("It is foggy.", **turn, **shared)
    after = "<|im_end|>\n<|im_start|>tool\nFoggy<|im_end|>\n<|im_start|>assistant\n"
    assert agent.prompts[-1] == prompt + ASKS + after
    assert second.output_text == "It is foggy."
    assert second.previous_response_id == turn.get("previous_response_id")
    assert first.usage.input_tokens_details.cached_tokens == 0
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - BLOCK


def test_a_response_is_read_listed_and_deleted(agent, ask, client):
    agent.says(ASKS)
    request = {"model": "m", "input": "Weather?", "tools": [TOOL], "instructions": "Be brief."}
    first = list(client.responses.create(**request, stream=True))[-1].response
    assert client.responses.retrieve(first.id).to_dict() == first.to_dict()
    more = [result_of(first.output[1]), {"role": "assistant", "content": "So."}, *user("And?")]
    second = ask("Fog.", previous_response_id=first.id, input=more)
    assert "Be brief." not in agent.prompts[-1]

    client.responses.delete(first.id)
    for gone in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            gone(first.id)
    page = client.responses.input_items.list(second.id, order="asc")
    ResponseItemList.model_validate(page.to_dict())
    kinds = ["message", "reasoning", "function_call", "function_call_output", "message", "message"]
    assert [item.type for item in page.data] == kinds
    assert list(client.responses.input_items.list(second.id, limit=4)) == page.data[::-1]
    for query in ({"limit": 0}, {"limit": 101}, {"order": "up"}, {"after": "msg_1"}):
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.input_items.list(second.id, **query)
        assert [caught.value.param] == list(query)


def test_what_another_key_stored_is_as_absent_as_what_was_never_stored(ask, client):
    stored, unstored = ask("Hello.", input="Hi"), ask("Hello.", input="Hi", store=False)
    assert (stored.store, unstored.store) == (True, False)
    for key, response, statuses in [
        (KEY, unstored, [404, 404, 404, 400, 404]),
        ("theirs", stored, [404, 404, 404, 400, 404]),
        ("wrong", stored, [401] * 5),
    ]:
        other = client.with_options(api_key=key).responses
        uses = [
            *(partial(use, response.id) for use in (other.retrieve, other.input_items.list)),
            partial(other.delete, response.id),
            partial(other.create, previous_response_id=response.id),
            partial(other.create, input=[{"id": response.output[0].id}]),
        ]
        for use, status in zip(uses, statuses, strict=True):
            with pytest.raises(openai.APIStatusError) as caught:
                use()
            assert caught.value.status_code == status
    assert client.responses.retrieve(stored.id).output_text == "Hello."


def test_references_count_towards_the_limit_on_a_body(ask, client):
    item = {"type": "message", "id": "msg_long", "role": "user", "content": "word " * 200}
    ask("Hello.", input=[item])
    with pytest.raises(openai.APIStatusError, match="--max-body-bytes") as caught:
        client.responses.create(model="m", input=[{"id": "msg_long"}] * 100)
    assert caught.value.status_code == 413


@pytest.mark.slow
def test_a_response_that_the_store_has_no_room_for_says_so(folder):
    with agent_stage(folder, response_store_bytes=0) as stage, stage.openai() as client:
        response = client.responses.create(model="m", input="Hi", max_output_tokens=1)
        assert response.store is False
        with pytest.raises(openai.BadRequestError, match="--response-store-bytes"):
            client.responses.create(model="m", input="Hi", previous_response_id=response.id)


def test_a_client_that_leaves_frees_its_work_and_stores_nothing(agent, client):
    agent.says()
    with client.responses.create(**ENDLESS, stream=True) as events:
        id = next(events).response.id
        wait_for(lambda: agent.llm.stats().running)
    wait_for(lambda: not agent.llm.stats().running)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(id)


@pytest.mark.slow
def test_silence_is_filled_with_events_that_the_client_knows(agent, client, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.001)
    agent.says("Hello.")
    with client.responses.stream(model="m", input="word " * 1500) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "Hello."
    waiting = [event for event in events if event.type == "response.in_progress"]
    assert len(waiting) > 1
    EVENT.validate_python(waiting[-1].to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_custom_and_namespaced_tools_are_called_and_hosted_ones_left_out(agent, ask, client):
    text = 'say "é"\n\\'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    tools = [{"type": "web_search"}, PATCH | {"format": grammar}, FILES]
    said = call("patch", input=text) + call("files__patch", input="b")
    said += call("files__get_weather", city="Rome")
    agent.says(said, said)
    first, events = respond_both_ways(client, input="Go", tools=tools, max_output_tokens=None)
    prompt = agent.prompts[-1]
    assert "web_search" not in prompt
    assert (prompt.count("start: /.+/s"), prompt.count("On disk.")) == (1, 1)
    assert [tool.to_dict() for tool in first.tools] == tools[1:]
    assert [(item.type, item.namespace, item.name) for item in first.output] == [
        ("custom_tool_call", None, "patch"),
        ("custom_tool_call", "files", "patch"),
        ("function_call", "files", "get_weather"),
    ]
    deltas = [e.delta for e in events if e.type.endswith("input.delta") and e.output_index == 0]
    assert "".join(deltas) == first.output[0].input == text
    assert json.loads(first.output[2].arguments) == {"city": "Rome"}

    results = list(map(result_of, first.output))
    second = ask("Done.", previous_response_id=first.id, input=results, tools=tools)
    assert agent.prompts[-1].startswith(prompt + said.replace("\\u00e9", "é"))
    ResponseItemList.model_validate(client.responses.input_items.list(second.id).to_dict())


@pytest.mark.slow
def test_a_chosen_custom_tool_is_held_to_its_regex(folder):
    digits = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"}
    tools = [FILES | {"tools": [PATCH | {"format": digits}, TOOL]}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [PATCH, {"type": "mcp"}]}
    request = {"model": "m", "input": "Go", "tools": tools, "parallel_tool_calls": False}
    with agent_stage(folder, reasoning_parser="none") as stage, stage.openai() as client:
        for choice in ({"type": "custom", "name": "patch"}, allowed):
            [item] = client.responses.create(**request, tool_choice=choice, temperature=0).output
            assert (item.namespace, item.name, len(item.input)) == ("files", "patch", 3)
            assert item.input.isdigit()


def test_reasoning_from_another_service_is_left_out_and_a_damaged_copy_refused(agent, ask):
    item = ask(thought("Hm.") + "Hello.", input="Hi", store=False).output[0]
    foreign = only_packed(item) | {"encrypted_content": "gAAAAA"}
    ask("Hello.", input=[*user("Hi"), foreign, *user("Again")])
    assert agent.prompts[-1].count("assistant") == 1
    with pytest.raises(openai.BadRequestError, match="was changed"):
        ask("", input=[foreign | {"encrypted_content": item.encrypted_content[:-1]}])


@pytest.mark.slow
def test_an_image_in_a_result_reaches_the_model(in_process, tmp_path):
    made = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    with in_process(save_tiny_vlm(tmp_path, "idefics3"), dtype="float32") as (client, _):

        def ask(image):
            shown = [{"type": "input_image", "image_url": data_url(image)}]
            result = {"type": "function_call_output", "call_id": "1", "output": shown}
            request = {"max_output_tokens": 1, "temperature": 0, "top_logprobs": 1}
            response = client.responses.create(input=[*user("Look"), made, result], **request)
            ResponseItemList.model_validate(
                client.responses.input_items.list(response.id).to_dict()
            )
            return response.output[0].content[0].logprobs[0].logprob

        image = noise(70, 41)
        assert ask(image) == ask(image) != ask(image.rotate(180))
