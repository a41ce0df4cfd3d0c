"""Fields beyond OpenAI's, which clients send to any server."""

import pytest

from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.embeddings import EmbeddingRequest
from engine.server.errors import ApiError
from engine.server.protocol.base import Object
from engine.server.protocol.ignored import IgnoredNames
from engine.server.protocol.limits import MAX_IGNORED_NAMES
from tests.support.chat import user

HINTS = {
    "store": True,
    "client_metadata": {"session": "1"},
    "prompt_cache_retention": "24h",
    "priority": 3,
    "keep_alive": "5m",
}


@pytest.fixture
def logged(monkeypatch, caplog):
    monkeypatch.setattr(Object, "ignored_names", IgnoredNames())
    caplog.set_level("WARNING", "engine")
    return lambda: caplog.messages


def test_unknown_fields_at_any_depth_are_ignored_and_logged_once(logged):
    part = {"type": "text", "text": "Hi"}
    message = {"role": "user", "content": [part | {"cache_control": {"type": "ephemeral"}}]}
    body = {"messages": [message | {"provider_specific_fields": {}}] * 2, **HINTS}
    for _ in range(2):
        assert ChatRequest.parse(body) == ChatRequest.parse({"messages": user([part]) * 2})
    names = [line.split("'")[1] for line in logged()]
    assert sorted(names) == sorted([*HINTS, "cache_control", "provider_specific_fields"])
    assert not any("Did you mean" in line for line in logged())


def test_the_log_has_the_field_that_a_misspelt_one_is_near(logged):
    assert ChatRequest.parse({"messages": user("Hi"), "temprature": 1}).temperature is None
    [line] = logged()
    assert line.endswith("Did you mean 'temperature'?")


def test_names_can_neither_forge_a_line_nor_flood_the_log(logged):
    for number in range(MAX_IGNORED_NAMES + 50):
        ChatRequest.parse({"messages": user("Hi"), f"{number}\n\x1b[2J\u202e%s" + "a" * 999: 1})
    assert len(logged()) == MAX_IGNORED_NAMES + 1
    assert "No more are logged" in logged()[-1]
    assert all(line.isascii() and line.isprintable() and len(line) < 200 for line in logged())


def test_llama_servers_fields_are_honoured(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama, max_model_len=64, block_size=16) as (client, _):

        def complete(**fields):
            fields = {"temperature": 0, "ignore_eos": True} | fields
            return client.completions.create(model="m", prompt=[9] * 40, extra_body=fields)

        def text(**fields):
            return complete(**fields).choices[0].text

        assert text(stop="") == text(stop=[""]) == text()
        assert text(repeat_penalty=0.01) == text(repetition_penalty=0.01) != text()
        assert text(temperature=2, seed=-1) != text(temperature=2, seed=-1)
        assert text(temperature=2, seed=-2) == text(temperature=2, seed=-2)
        assert complete(max_tokens=-1).usage.total_tokens == 64
        assert complete(n_predict=-1).usage.total_tokens == 64
        assert complete(n_predict=3).usage.completion_tokens == 3
        cached = [
            complete(cache_prompt=reuse).usage.prompt_tokens_details.cached_tokens
            for reuse in (True, False, False)
        ]
        assert cached == [32, 0, 0]
        unlimited = {"max_tokens": -1, "extra_body": {"ignore_eos": True}}
        chat = client.chat.completions.create(model="m", messages=user("Hi"), **unlimited)
        assert chat.usage.total_tokens == 64


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def form(**json_schema):
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_in_llama_servers_place_holds_the_reply(kind):
    body = {"messages": user("Hi"), "response_format": {"type": kind, "schema": SCHEMA}}
    assert ChatRequest.parse(body).form().json == SCHEMA


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (form(**SCHEMA), "response_format.json_schema.type"),
        (form(name="a", enum=[1]), "response_format.json_schema.enum"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format.schema"),
        (tool(input_schema=SCHEMA), "tools[0].function.input_schema"),
        ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "messages[0].images"),
        ({"system": "Be brief."}, "system"),
        ({"stop_sequences": ["a"]}, "stop_sequences"),
        ({"input": "a", "normalize": False}, "normalize"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
    ],
)
def test_what_would_be_lost_is_refused(fields, param):
    kind = EmbeddingRequest if "input" in fields else ChatRequest
    with pytest.raises(ApiError) as caught:
        kind.parse(fields if "input" in fields else {"messages": user("Hi")} | fields)
    assert caught.value.param == param


def test_a_stray_key_beside_the_right_field_is_ignored():
    strays = form(schema=SCHEMA, type="object") | tool(parameters=SCHEMA, input_schema=SCHEMA)
    clean = form(schema=SCHEMA) | tool(parameters=SCHEMA)
    chat = {"messages": user("Hi")}
    assert ChatRequest.parse(chat | strays) == ChatRequest.parse(chat | clean)
