"""What holds in every API: keys, limits, errors, keep-alives, cancellation and CORS."""

import asyncio
import json
import re
import socket

import anthropic
import ollama
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from starlette.testclient import TestClient

from engine import EngineError
from engine.outputs.message_reader import MessageReader
from engine.server import transport
from engine.server.app import Application
from engine.server.guards.keys import Keys
from engine.server.guards.origins import listed_origins
from engine.server.job import Job
from engine.server.models.served import OneModel
from engine.server.settings import ServerSettings
from tests.support.chat import WEATHER, user
from tests.support.dialects import KEY, call, staged
from tests.support.images import data_url, noise, save_tiny_vlm
from tests.support.server import wait_for

NEW = ["/v1/messages", "/api/chat", "/api/generate"]
ALL = [*NEW, "/v1/chat/completions", "/v1/completions", "/v1/responses"]


def body(path, text="Hi", tokens=2, **more):
    if path.startswith("/api/"):
        limit = {"options": {"num_predict": tokens}}
    else:
        limit = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": tokens}
    field = {"/api/generate": "prompt", "/v1/completions": "prompt", "/v1/responses": "input"}
    said = {field[path]: text} if path in field else {"messages": user(text)}
    return said | limit | {"stream": True} | more


def refusal(reply, status, kind):
    """The message of an error, which must have its API's shape. `kind` is Anthropic's for it."""
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    if reply.url.path.startswith("/api/"):
        assert isinstance(error, str)
        return error
    if reply.url.path.startswith("/v1/messages"):
        assert (reply.json()["type"], error["type"]) == ("error", kind)
    return error["message"]


@pytest.mark.parametrize("path", NEW)
def test_guards_refuse_in_each_apis_own_shape(stage, path, monkeypatch):
    def post(headers=None, **more):
        return stage.http.post(path, json=body(path, **more), headers=headers)

    assert "key" in refusal(post({"authorization": "Bearer no"}), 401, "authentication_error")
    assert "--allowed-hosts" in refusal(post({"host": "page.example"}), 403, "permission_error")
    assert "--max-body-bytes" in refusal(post(text="a" * 100_000), 413, "request_too_large")
    assert "not served" in refusal(post(model="other"), 404, "not_found_error")
    assert "Use POST" in refusal(stage.http.get(path), 405, "invalid_request_error")
    assert "JSON" in refusal(stage.http.post(path, content="{"), 400, "invalid_request_error")
    monkeypatch.setattr(stage.service, "_max_queued", 1)
    with stage.service.room_for(1):
        assert "queue is full" in refusal(full := post(), 429, "rate_limit_error")
    assert full.headers["retry-after"]
    assert post().is_success
    metrics = stage.http.get("/metrics").text
    for status in (200, 401, 413, 429):
        assert f'engine_http_requests_total{{route="{path}",status="{status}"}}' in metrics


@pytest.mark.parametrize("path", ALL)
def test_an_overflow_has_its_status_and_the_words_that_clients_know(stage, path):
    reply = stage.http.post(path, json=body(path, " a" * 2000))
    message = refusal(reply, 400, "invalid_request_error")
    count = re.search(r"prompt is too long: (\d+) tokens > 1023 maximum", message)
    assert 2000 <= int(count[1]) < 2050


def test_either_header_may_carry_the_key():
    def tenant(keys, **headers):
        given = {k.replace("_", "-").encode(): v.encode() for k, v in headers.items()}
        return Keys(keys, ["x-api-key"]).tenant_in(given)

    alices = tenant(["alice"], authorization="Bearer alice")
    assert alices == tenant(["alice"], x_api_key="alice") == tenant([], x_api_key="alice")
    assert alices == tenant(["alice"], x_api_key="alice", authorization="Bearer unused")
    assert tenant(["alice"], x_api_key="bob") is tenant(["alice"], x_api_key="") is None
    # A proxy checked one of the two, and the other may be the same for everyone.
    pairs = [("alice", "unused"), ("bob", "unused"), ("unused", "carol"), ("unused", "unused")]
    assert len({tenant([], x_api_key=a, authorization=f"Bearer {b}") for a, b in pairs}) == 4


@pytest.fixture
def slow_start(monkeypatch):
    """No output comes until two keep-alives have been sent."""
    events, write_chunks, sent = Job.events, transport.write_chunks, []

    async def held(job):
        async with asyncio.timeout(20):
            while len(sent) < 3:  # One may be the stream's opening.
                await asyncio.sleep(0.002)
        async for event in events(job):
            yield event

    async def watched(stream, write):
        async def noted(data):
            sent.append(data)
            await write(data)

        sent.clear()
        await write_chunks(stream, noted)

    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.005)
    monkeypatch.setattr(transport, "write_chunks", watched)
    monkeypatch.setattr(Job, "events", held)
    return sent


def test_clients_read_through_the_keep_alives_of_a_long_prefill(stage, slow_start):
    stage.says(*["a</think>Hello"] * 5)
    request = {"model": "m", "messages": user("Hi")}
    with stage.anthropic() as client, client.messages.stream(**request, max_tokens=50) as events:
        assert events.get_final_text() == "Hello"
    assert slow_start[0].startswith(b"event: message_start")
    assert slow_start[1].startswith(b"event: ping")
    with stage.ollama() as client:
        parts = client.chat(**request, stream=True)
        assert "".join(part.message.content for part in parts) == "Hello"
        assert "".join(part.response for part in client.generate("m", "Hi", stream=True)) == "Hello"
    with stage.openai() as client:
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello"
        assert slow_start[1].startswith(b":")
        with client.responses.stream(model="m", input="Hi") as events:
            assert events.get_final_response().output_text == "Hello"
        # Codex's idle timer does not see comments.
        assert slow_start[1].startswith(b"event: response.in_progress")
        numbers = re.findall(rb'"sequence_number":(\d+)', b"".join(slow_start))
        assert list(map(int, numbers)) == list(range(len(numbers)))
    reply = stage.http.post("/v1/completions", json=body("/v1/completions"))
    assert reply.text.startswith(": keep-alive\n\n")


@pytest.mark.parametrize("path", NEW)
@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_client_that_leaves_ends_its_request(stage, path, stream):
    stage.says("a b " * 2000)
    before, data = (
        stage.llm.stats().generated_tokens,
        json.dumps(body(path, tokens=1000, stream=stream)),
    )
    with socket.create_connection(("127.0.0.1", stage.http.base_url.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(data)}\r\n"
        connection.sendall(f"{head}host: localhost\r\n\r\n{data}".encode())
        wait_for(lambda: stage.llm.stats().generated_tokens > before)
    wait_for(lambda: not (stage.service.open_jobs or stage.llm.stats().kv_blocks_used))
    assert stage.llm.stats().generated_tokens - before < 900


def test_a_failure_in_mid_stream_is_raised_by_each_client(stage, monkeypatch):
    monkeypatch.setattr(MessageReader, "read", None)
    request = {"model": "m", "messages": user("Hi"), "stream": True}
    with stage.anthropic() as client, pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(**request, max_tokens=5))
    with stage.ollama() as client, pytest.raises(ollama.ResponseError, match="The server failed"):
        list(client.chat(**request))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_openais_client_ends_a_tool_loop_and_its_second_turn_is_cached(stage, stream):
    def ask():
        request = {"model": "m", "messages": messages, "tools": [WEATHER]}
        if not stream:
            return client.chat.completions.create(**request)
        state = ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(**request, **options):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    stage.says("Ask.</think>" + call("get_weather", city="Rome"), "Known.</think>Sunny.")
    messages = user(f"OpenAI, {stream}: the weather?")
    with stage.openai() as client:
        [made] = (first := ask()).choices[0].message.tool_calls
        assert json.loads(made.function.arguments) == {"city": "Rome"}
        messages += [
            first.choices[0].message,
            {"role": "tool", "tool_call_id": made.id, "content": "sun"},
        ]
        second = ask()
    assert second.choices[0].message.content == "Sunny."
    cached, block = (
        second.usage.prompt_tokens_details.cached_tokens,
        stage.service.loaded.capacity.block_size,
    )
    assert cached > first.usage.prompt_tokens - 2 * block > 0


@pytest.mark.slow
def test_images_give_the_same_prompt_and_meet_the_same_limits(tmp_path):
    def bodies(*images):
        urls = [data_url(image) for image in images]
        data = [url.partition(",")[2] for url in urls]
        parts = [{"type": "image_url", "image_url": url} for url in urls]
        sources = [{"type": "base64", "media_type": "image/png", "data": each} for each in data]
        blocks, question = (
            [{"type": "image", "source": s} for s in sources],
            {"type": "text", "text": "Hi"},
        )
        message = {"role": "user", "content": "Hi", "images": data}
        return {
            "/v1/chat/completions": body("/v1/messages", [*parts, question]),
            "/v1/messages": body("/v1/messages", [*blocks, question]),
            "/api/chat": body("/api/chat", messages=[message]),
            "/api/generate": body("/api/generate", images=data),
        }

    small, limits = noise(70, 41), {"limit_mm_per_prompt": {"image": 1}, "max_image_pixels": 3000}
    with staged(save_tiny_vlm(tmp_path, "idefics3"), **limits) as stage:
        for path, request in bodies(small).items():
            stage.http.post(path, json=request).raise_for_status()
        assert stage.prompts == stage.prompts[:1] * 4
        for images, words in [([noise(60, 60)], "3,600 pixels"), ([small] * 2, "limit is 1")]:
            for path, request in bodies(*images).items():
                assert words in refusal(
                    stage.http.post(path, json=request), 400, "invalid_request_error"
                )

        image = bodies(small)["/v1/messages"]["messages"][0]["content"][0]
        used = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
        turns = [*user("Hi"), {"role": "assistant", "content": [used]}, *user([result])]
        stage.http.post(
            "/v1/messages", json=body("/v1/messages", messages=turns)
        ).raise_for_status()
        shown = [{"role": "tool", "images": [image["source"]["data"]]}]
        turns[1:] = [{"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}, *shown]
        stage.http.post("/api/chat", json=body("/api/chat", messages=turns)).raise_for_status()
        assert (
            {prompt.count("<image>") for prompt in stage.prompts}
            == {stage.prompts[0].count("<image>")}
            != {0}
        )


@pytest.mark.slow
def test_a_plain_model_answers_those_who_ask_for_reasoning_but_not_for_infill(tiny_chat_llama):
    """Claude Code always asks for reasoning."""
    asks = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    with staged(tiny_chat_llama) as stage:
        reply = stage.http.post("/api/generate", json=body("/api/generate", suffix="end"))
        assert "no fill-in-the-middle tokens" in refusal(reply, 400, "invalid_request_error")
        for path, fields in {"/v1/messages": asks, "/api/chat": {"think": True}}.items():
            reply = stage.http.post(path, json=body(path, **fields))
            assert reply.is_success, reply.text


def preflight(http, origin, **more):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    return http.options(
        "/v1/messages", headers={"origin": origin, "authorization": "", **asked, **more}
    )


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:3000", "http://[::1]:5173", "app://obsidian.md", "https://chat.example"],
)
def test_local_and_listed_pages_may_read_replies_but_need_the_key(stage, origin):
    leave = preflight(stage.http, origin)
    assert (leave.status_code, leave.headers["access-control-allow-origin"]) == (200, origin)
    assert "x-api-key" in leave.headers["access-control-allow-headers"]
    assert "access-control-allow-credentials" not in leave.headers
    for key, status in [(KEY, 200), ("wrong", 401)]:
        headers = {"origin": origin, "authorization": f"Bearer {key}"}
        reply = stage.http.post("/v1/messages", json=body("/v1/messages"), headers=headers)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, origin)
    assert preflight(stage.http, origin, host="page.example").status_code == 403


@pytest.mark.parametrize("origin", ["null", "http://chat.example", "https://chat.example:8443"])
def test_other_pages_get_no_leave(stage, origin):
    for reply in preflight(stage.http, origin), stage.http.get("/", headers={"origin": origin}):
        assert reply.status_code == 403
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("settings", "on_loopback", "shared"),
    [
        ({"allowed_hosts": ("*",)}, True, False),
        ({}, False, False),
        ({"allowed_origins": ("*",)}, True, True),
    ],
)
def test_only_allowed_origins_opens_cors(stage, settings, on_loopback, shared):
    http = TestClient(Application(OneModel(stage.service), ServerSettings(**settings), on_loopback))
    assert preflight(http, "https://page.example").is_success == shared
    reply = http.get("/v1/models", headers={"origin": "https://page.example"})
    assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (200, shared)


def test_origins_are_listed_as_words_or_in_vllms_json():
    wanted = {"https://a.example", "http://[fd00::1]:3000"}
    assert listed_origins(['["https://A.example:443/", "http://[fd00::1]:3000"]']) == wanted
    assert listed_origins(["https://a.example,http://[fd00::1]:3000"]) == wanted
    for wrong in ("a.example", "https://a.example/chat", "https://*.example"):
        with pytest.raises(EngineError, match="takes a scheme and a host"):
            listed_origins([wrong])
