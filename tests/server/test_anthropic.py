"""Anthropic's Messages API, through its own client, which checks every reply against its types."""

import anthropic
import pytest
from anthropic.types import ErrorResponse

from tests.support.chat import CLOCK, WEATHER, user
from tests.support.dialects import call

TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in (WEATHER["function"], CLOCK["function"])
]
PLAIN = {"thinking": {"type": "disabled"}}


@pytest.fixture(scope="module")
def client(stage):
    with stage.anthropic() as client:
        yield client


def ask(client, stream=False, **request):
    request = {"model": "m", "max_tokens": 200, "messages": user("Hi")} | request
    if not stream:
        return client.messages.create(**request)
    with client.messages.stream(**request) as events:
        return events.get_final_message()


def text(words):
    return {"type": "text", "text": words}


def prompt_of(stage, **request):
    body = {"max_tokens": 1, "messages": user("Hi")} | request
    reply = stage.http.post("/v1/messages?beta=true", json=body)
    assert reply.is_success, reply.text
    return stage.prompts[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_ends_and_its_second_turn_is_cached(stage, client, stream):
    calls = call("get_weather", city="Paris") + "\n" + call("get_time", hours=24)
    stage.says(f"Ask.</think>Wait.{calls}", "Known.</think>Sunny at noon.")
    messages = user(f"Anthropic, {stream}: the weather and the time?")
    first = ask(client, stream, messages=messages, tools=TOOLS)
    thought, said, weather, clock = first.content
    assert (first.stop_reason, thought.thinking, said.text) == ("tool_use", "Ask.", "Wait.")
    assert thought.signature
    assert (weather.name, weather.input) == ("get_weather", {"city": "Paris"})
    assert (clock.name, clock.input) == ("get_time", {"hours": 24})
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens

    results = [
        {"type": "tool_result", "tool_use_id": weather.id, "content": [text("sunny")]},
        {"type": "tool_result", "tool_use_id": clock.id, "content": "no clock", "is_error": True},
    ]
    messages += [{"role": "assistant", "content": first.content}, *user(results)]
    second = ask(client, stream, messages=messages, tools=TOOLS)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "Sunny at noon.")
    for words in ("(after Ask.)", '{"city": "Paris"}', "tool\nsunny", "tool\nError: no clock"):
        assert words in stage.prompts[-1]
    before = first.usage.input_tokens + first.usage.cache_read_input_tokens
    block = stage.service.loaded.capacity.block_size
    assert second.usage.cache_read_input_tokens > before - 2 * block > 0
    counted = client.messages.count_tokens(model="m", messages=messages, tools=TOOLS)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_events_come_in_the_documented_order(stage, client):
    stage.says("a</think>b" + call("get_time", hours=12))
    names = [
        getattr(getattr(event, "delta", None), "type", event.type)
        for event in client.messages.create(
            model="m", max_tokens=200, messages=user("Hi"), tools=TOOLS, stream=True
        )
    ]
    assert [name for name, before in zip(names, ["", *names], strict=False) if name != before] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_a_message_says_why_it_ended(stage, client, stream):
    stage.says("one two END three", "one two three four five six", call("get_time", hours=12))
    stopped = ask(client, stream, stop_sequences=["END"], **PLAIN)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    assert [block.text.strip() for block in stopped.content] == ["one two"]
    assert ask(client, stream, max_tokens=2, **PLAIN).stop_reason == "max_tokens"
    cut = ask(client, stream, tools=TOOLS, stop_sequences=["ours"], **PLAIN)
    assert (cut.stop_reason, cut.content[-1].input) == ("stop_sequence", {})


@pytest.mark.slow
def test_a_reply_that_fills_the_context_says_so(stage, client):
    def count(words):
        request = {"model": "m", "messages": user(" a" * words)}
        return client.messages.count_tokens(**request).input_tokens

    stage.says("one two three four five six")
    reply = ask(client, messages=user(" a" * (1 + 1022 - count(1))))
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 2)
    assert count(2000) > 2000


@pytest.mark.slow
def test_a_named_tool_and_a_format_hold_the_model(stage, client):
    choice = {"type": "tool", "name": "get_time"}
    [used] = ask(client, tools=TOOLS, tool_choice=choice, **PLAIN).content
    assert (used.name, used.input["hours"] in (12, 24)) == ("get_time", True)
    form = {"type": "json_schema", "schema": {"enum": [17]}}
    [said] = ask(client, output_config={"format": form}, **PLAIN).content
    assert said.text.strip() == "17"


def test_claude_codes_requests_share_a_prompt_whatever_their_billing_line(stage):
    def prompt(version):
        marked = {"cache_control": {"type": "ephemeral"}}
        return prompt_of(
            stage,
            system=[text(f"x-anthropic-billing-header: v={version};"), text("Be brief.") | marked],
            messages=[*user("Hi"), {"role": "system", "content": [text("It is May.") | marked]}],
            tools=[TOOLS[0], {"type": "web_search_20250305", "name": "web_search"}],
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            metadata={"user_id": "someone"},
        )

    assert (seen := prompt("1.a")) == prompt("1.b")
    assert "system\nBe brief.<" in seen
    assert "It is May." in seen
    assert "web_search" not in seen


def test_a_deferred_tool_is_shown_once_it_is_named(stage):
    tools, named = [TOOLS[0], TOOLS[1] | {"defer_loading": True}], {"type": "tool_reference"}

    def shown(*messages, more=()):
        prompt = prompt_of(stage, tools=[*tools, *more], messages=[*user("Hi"), *messages])
        return [tool["name"] for tool in TOOLS if tool["description"] in prompt]

    def change(kind, name):
        return {"role": "system", "content": [{"type": kind, "tool": named | {"name": name}}]}

    used = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [named | {"tool_name": "get_time"}],
    }
    both = ["get_weather", "get_time"]
    assert shown() == ["get_weather"]
    assert shown({"role": "assistant", "content": [used]}, *user([found])) == both
    assert shown(more=[{"type": "tool_search_tool_regex_20251119", "name": "search"}]) == both
    swapped = change("tool_addition", "get_time"), change("tool_removal", "get_weather")
    assert shown(*swapped) == ["get_time"]


def test_documents_are_read_and_a_last_assistant_message_is_continued(stage):
    source = {"type": "text", "media_type": "text/plain", "data": "Rain."}
    blocks = [
        {"type": "document", "title": "Notes", "source": source},
        {"type": "search_result", "title": "Hit", "source": "wiki", "content": [text("Snow.")]},
    ]
    prompt = prompt_of(stage, messages=[*user(blocks), {"role": "assistant", "content": "It will"}])
    assert "Notes\nRain.\nHit\nwiki\nSnow." in prompt
    assert prompt.endswith("assistant\nIt will")


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": user([PDF])}, "cannot read PDFs"),
        ({"messages": user([{"type": "tool_result"}])}, "messages[0].content[0].tool_use_id"),
        ({"messages": user([{"type": "thinking", "thinking": "a"}])}, "cannot hold 'thinking'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "give an `input_schema`"),
        ({"tools": [TOOLS[0]] * 2}, "same name"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "not in `tools`"),
        ({"extra_body": {"mcp_servers": [{"name": "a"}]}}, "mcp_servers: not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(client, **fields)
    body = ErrorResponse.model_validate(refusal.value.body)
    assert (body.error.type, body.request_id) == ("invalid_request_error", refusal.value.request_id)
    assert words in body.error.message


def test_models_are_listed_and_others_refused(stage, client):
    [model] = client.models.list()
    assert (model.id, model.max_input_tokens) == ("m", 1024)
    assert client.models.retrieve("m").display_name == "m"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.models.retrieve("other")
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "not_found_error"
    with stage.anthropic("wrong") as stranger, pytest.raises(anthropic.AuthenticationError):
        ask(stranger)


def test_the_assistants_messages_in_a_row_are_one_turn(stage):
    def said(*texts):
        turns = [{"role": "assistant", "content": each} for each in texts]
        return prompt_of(stage, messages=user("Hi") + turns)

    assert said("One ", "two") == said("One two")


def test_template_variables_are_passed_on(stage):
    off = prompt_of(stage, chat_template_kwargs={"enable_thinking": False})
    assert off == prompt_of(stage, **PLAIN) != prompt_of(stage)


def test_a_hosted_tool_cannot_be_chosen(client):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    with pytest.raises(anthropic.BadRequestError, match="servers can run"):
        ask(client, tools=tools, tool_choice={"type": "tool", "name": "web_search"})


def test_the_servers_limit_on_a_reply_is_not_taken_for_a_full_context(in_process, tiny_chat_llama):
    limit = {"max_new_tokens": 1, "temperature": 0}
    with in_process(tiny_chat_llama, override_generation_config=limit) as (client, _):
        reply = client._client.post("/v1/messages", json={"max_tokens": 9, "messages": user("Hi")})
    assert reply.json()["stop_reason"] == "max_tokens"
