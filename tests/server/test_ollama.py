"""Ollama's API, through its own client, which reads every reply into its types."""

import json
from datetime import datetime

import numpy as np
import ollama
import pytest

from engine.server.dialects.ollama.body import OllamaChatRequest
from engine.server.dialects.ollama.request import from_chat
from tests.support.chat import CLOCK, WEATHER, user
from tests.support.dialects import call, staged
from tests.support.pooling import save_tiny, write_modules


@pytest.fixture(scope="module")
def client(stage):
    with stage.ollama() as client:
        yield client


def chat(client, stream=False, **request):
    """The last line, with the whole message in it."""
    request = {"model": "m:latest", "messages": user("Hi")} | request
    if not stream:
        return client.chat(**request)
    *parts, last = client.chat(**request, stream=True)
    assert last.done
    assert not any(part.done for part in parts)
    last.message.content = "".join(part.message.content for part in parts)
    last.message.thinking = "".join(part.message.thinking or "" for part in parts) or None
    last.message.tool_calls = [c for part in parts for c in part.message.tool_calls or ()] or None
    return last


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_ends_and_its_second_turn_is_cached(stage, client, stream):
    calls = call("get_weather", city="Paris") + "\n" + call("get_time", hours=24)
    stage.says(f"Ask.</think>Wait.{calls}", "Known.</think>Sunny\u2028at noon.")
    messages = user(f"Ollama, {stream}: the weather and the time?")
    first = chat(client, stream, messages=messages, tools=[WEATHER, CLOCK], think=True)
    assert (first.message.thinking, first.message.content) == ("Ask.", "Wait.")
    assert [(c.function.name, c.function.arguments) for c in first.message.tool_calls] == [
        ("get_weather", {"city": "Paris"}),
        ("get_time", {"hours": 24}),
    ]
    assert (first.model, first.done_reason) == ("m:latest", "stop")
    assert datetime.fromisoformat(first.created_at).tzinfo
    assert first.total_duration >= first.prompt_eval_duration + first.eval_duration > 0

    messages += [first.message, {"role": "tool", "tool_name": "get_weather", "content": "sunny"}]
    messages += [{"role": "tool", "content": "noon"}]
    cached = stage.llm.stats().cached_tokens
    second = chat(client, stream, messages=messages, tools=[WEATHER, CLOCK], think=True)
    assert (second.message.content, second.message.tool_calls) == ("Sunny\u2028at noon.", None)
    for words in ("(after Ask.)", '{"city": "Paris"}', "tool\nsunny", "tool\nnoon"):
        assert words in stage.prompts[-1]
    block = stage.service.loaded.capacity.block_size
    assert stage.llm.stats().cached_tokens - cached > first.prompt_eval_count - 2 * block > 0


def test_results_find_their_calls_by_name_or_in_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abb"]
    results = [{"role": "tool", "tool_name": name} for name in ("b", None, "b")]
    body = {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    asked, *answers = from_chat(OllamaChatRequest.parse(body)).prompt.messages
    ids = [each.id for each in asked.tool_calls]
    assert [ids.index(answer.tool_call_id) for answer in answers] == [1, 0, 2]
    assert from_chat(OllamaChatRequest.parse(body)).prompt.messages[0] == asked


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_comes_as_text(stage, client, stream):
    stage.says(call("get_weather", city="Paris"))
    reply = chat(client, stream, tools=[WEATHER], think=False, options={"stop": ["ris"]})
    assert reply.message.tool_calls is None
    assert '"get_weather", "arguments": {"city": "Pa' in reply.message.content


def test_options_reach_the_sampler(stage, client):
    same = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "seed": 3, "stop": ["zz"]}
    options = same | {"num_predict": 2, "repeat_penalty": 1.5, "num_ctx": 4096}
    stage.says("one two three four five")
    reply = chat(client, options=options, keep_alive="5m", logprobs=True, top_logprobs=2)
    params = stage.params[-1]
    assert {name: getattr(params, name) for name in same} == same
    assert (params.repetition_penalty, reply.eval_count, reply.done_reason) == (1.5, 2, "length")
    assert [len(token.top_logprobs) for token in reply.logprobs] == [2, 2]
    for unlimited in (-1, -2):
        stage.says("a")
        chat(client, options={"num_predict": unlimited, "seed": -1})
        assert (stage.params[-1].max_tokens, stage.params[-1].seed) == (None, None)


def test_generate_uses_the_template_unless_it_is_raw(stage, client):
    reply = client.generate("m", "Hi", system="Be brief.", think=False, format={"enum": [17]})
    assert json.loads(reply.response) == 17
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nHi" in stage.prompts[-1]
    stage.says(" a time", " a time")
    parts = client.generate("m", "Once upon", raw=True, stream=True)
    whole = client.generate("m", "Once upon", raw=True)
    assert "".join(part.response for part in parts) == whole.response == " a time"
    assert stage.prompts[-1].endswith("Once upon")
    for field, value in [("context", [1, 2]), ("template", "{{ .Prompt }}")]:
        with pytest.raises(ollama.ResponseError, match=f"{field}: not supported"):
            client.generate("m", "Hi", **{field: value})


def test_programs_can_probe_list_and_load(stage, client):
    assert stage.http.get("/").status_code == stage.http.head("/").status_code == 200
    assert stage.http.get("/api/version").json()["version"].count(".") == 2
    [listed], [running] = client.list().models, client.ps().models
    assert (listed.model, running.model, running.context_length) == ("m:latest", "m:latest", 1024)
    assert listed.size > 0
    shown = client.show(listed.model)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1024
    assert shown.capabilities == ["completion", "tools", "thinking"]
    before = len(stage.prompts)
    loads = [client.generate("m"), *client.chat("m", stream=True)]
    assert [(load.done, load.done_reason) for load in loads] == [(True, "load")] * 2
    assert len(stage.prompts) == before
    assert stage.openai().completions.create(model=listed.model, prompt="a", max_tokens=1).choices
    for ask in (client.show, client.generate, client.pull):
        with pytest.raises(ollama.ResponseError) as refusal:
            ask("other:latest")
        assert (refusal.value.status_code, type(refusal.value.error)) == (404, str)


@pytest.mark.slow
def test_embeddings_have_length_one_and_long_texts_are_cut(tmp_path):
    folder = write_modules(save_tiny(tmp_path, "BertModel"), Pooling={"a": 1})
    with staged(folder, max_model_len=32) as stage, stage.ollama() as client:
        theirs = stage.openai().embeddings.create(
            model="m", input=["Hi", "Bye"], encoding_format="float"
        )
        vectors = np.array([item.embedding for item in theirs.data])
        reply = client.embed("m", ["Hi", "Bye"])
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        np.testing.assert_allclose(reply.embeddings, units, atol=1e-6)
        assert reply.prompt_eval_count == theirs.usage.prompt_tokens
        np.testing.assert_allclose(client.embeddings("m", "Hi").embedding, vectors[0], atol=1e-6)
        assert client.embed("m").embeddings == []
        assert client.embed("m", "a " * 99).prompt_eval_count == 32
        with pytest.raises(ollama.ResponseError, match="longer than the model's context length"):
            client.embed("m", "a " * 99, truncate=False)
        assert client.show("m").capabilities == ["embedding"]
