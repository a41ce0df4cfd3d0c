"""Limits, isolation, metrics, keys and draining."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat import user
from tests.support.models import save_tiny_llama
from tests.support.server import serve, wait_for

KV = ("--kv-cache-memory-bytes", "256M")
SHORT = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 200_000}  # It outlasts any test.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endless")
    return save_tiny_llama(folder, tokenizer=True, max_position_embeddings=1 << 18)


@pytest.fixture(scope="module")
def limited(model):
    limits = ("--max-num-seqs", 2, "--max-queued-requests", 2, "--max-body-bytes", "1M")
    with serve(model, "--served-model-name", "m", "--client-timeout", 2, *limits, *KV) as s:
        yield s


def send(server, body, *, missing=0, buffer=None):
    """A connection on which a completion has been asked for, and nothing read."""
    connection = socket.socket()
    if buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.port))
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % (len(data) + missing) + data)
    return connection


def load(server):
    metrics = server.metrics()
    return metrics["engine_num_requests_running"], metrics["engine_num_requests_waiting"]


def answers(server):
    return server.http.post("/v1/completions", json=SHORT).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(limited, stream):
    with send(limited, ENDLESS | {"prompt": ["a", "b", "c"], "stream": stream}):
        wait_for(lambda: load(limited) == (2, 1))
    wait_for(limited.is_idle)
    wait_for(lambda: "The connection closed before the reply's end." in limited.log)


def test_a_bad_prompt_frees_the_good_ones_before_it(limited):
    reply = limited.http.post("/v1/completions", json=ENDLESS | {"prompt": [[1], [10**6]]})
    assert reply.status_code == 400
    wait_for(limited.is_idle)


def test_a_client_that_never_reads_holds_up_nobody_and_is_dropped(limited):
    with send(limited, ENDLESS | {"stream": True, "logprobs": 20}, buffer=1024):
        wait_for(lambda: load(limited) == (1, 0))
        assert answers(limited)
        wait_for(limited.is_idle)


def test_stalled_uploads_hold_up_nobody_and_time_out(limited):
    with (
        send(limited, SHORT, missing=1) as in_body,
        socket.create_connection(("127.0.0.1", limited.port), timeout=30) as in_headers,
    ):
        in_headers.sendall(b"POST /v1/completions HTTP/1.1\r\nHost:")
        assert answers(limited)
        assert in_body.recv(100).startswith(b"HTTP/1.1 408")
        assert in_headers.recv(100) == b""
    wait_for(lambda: "request_timeout: The request did not arrive within 2 seconds" in limited.log)
    assert "The headers took more than 2 seconds" in limited.log


def test_a_full_queue_refuses_with_retry_after_and_recovers(limited):
    with ExitStack() as stack:
        for expected in [(1, 0), (2, 0), (2, 1), (2, 2)]:
            stack.enter_context(send(limited, ENDLESS))
            wait_for(lambda expected=expected: load(limited) == expected)
        with pytest.raises(openai.RateLimitError) as caught:
            limited.client().chat.completions.create(model="m", messages=user("Hi"), stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert limited.http.get("/health").status_code == 200
    wait_for(limited.is_idle)
    assert answers(limited)


def test_a_body_or_headers_past_the_limit_are_refused_unread(limited):
    with send(limited, SHORT, missing=10**12) as declared:
        assert declared.recv(100).startswith(b"HTTP/1.1 413")
    chunked = limited.http.post("/v1/completions", content=iter([b" " * 2**16] * 17))
    assert (chunked.status_code, chunked.json()["error"]["code"]) == (413, "request_too_large")
    with socket.create_connection(("127.0.0.1", limited.port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"a" * 2**16)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
    assert limited.http.get("/health", headers={"long": "a" * 2**16}).status_code == 400
    assert limited.log.count("could not be read. The headers are over 65,536 bytes.") == 2


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ('"temperature": NaN', 400),
        ('"top_p": -Infinity', 400),
        ('"temperature": 1e999', 400),
        ('"seed": 1' + "0" * 5000, 400),
        ('"stop": "\\udc00"', 400),
        ('"repetition_penalty": 1e-320', 400),
        (
            '"response_format": {"type": "json_schema", "json_schema": '
            '{"strict": true, "schema": {"a": 1e999}}}',
            400,
        ),
        ('"temperature": 1e-320', 200),
        ('"top_p": 1e-320, "min_p": 1', 200),
        ('"top_k": 2147483647, "seed": -9223372036854775808', 200),
        ('"stop": "\\u0000", "logit_bias": {"5": -100, "6": 100}, "logprobs": 20', 200),
    ],
    ids=lambda value: str(value)[:24],
)
def test_extreme_values_are_served_or_refused(limited, fields, status):
    body = f'{{"prompt": "a", "max_tokens": 2, {fields}}}'
    reply = limited.http.post("/v1/completions", content=body)
    assert reply.status_code == status, reply.text


def test_unknown_routes_get_openais_error_shape(limited):
    for path, advice in {
        "/chat/completions": "Use /v1/chat/completions.",
        "/v1/v1/chat/completions/": "Use /v1/chat/completions.",
        "/v1/tokenize": "Use /tokenize.",
        "/v1": "base URL",
        "/start_profile": "--profile-dir",
        "/v1/images": "/openapi.json",
    }.items():
        reply = limited.http.post(path)
        assert reply.status_code == 404
        assert advice in reply.json()["error"]["message"]
    reply = limited.http.get("/v1/completions")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert reply.json()["error"]["code"] == "method_not_allowed"
    assert "Use POST" in reply.json()["error"]["message"]
    assert limited.http.get("/v1/models/").status_code == 404


def test_a_web_page_may_post_only_what_a_browser_asks_leave_for(limited):
    def post(**headers):
        return limited.http.post("/tokenize", content='{"prompt": "a"}', headers=headers)

    page = {"origin": "http://localhost:3000"}
    for unasked in ({}, {"content-type": "text/plain; application/json"}):
        assert post(**page, **unasked).json()["error"]["code"] == "forbidden_origin"
        assert post(**unasked).status_code == 200
    assert post(**page, **{"content-type": "Application/JSON; charset=utf-8"}).status_code == 200


def test_text_survives_tokenize_and_detokenize(limited):
    text = "Grüße 🦩\r\n"
    reply = limited.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert any(token.startswith("bytes:\\x") for token in reply["token_strs"])
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert (
        limited.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"] == text
    )
    assert limited.http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400


def test_metrics_count_the_work(limited):
    wait_for(limited.is_idle)
    before = limited.metrics()
    for _ in range(2):
        limited.http.post("/v1/completions", json=SHORT | {"prompt": list(range(200, 233))})
    limited.http.get("/v1/models/m")
    after = limited.metrics()
    expected = {
        "engine_prompt_tokens_total": 66,
        "engine_prefix_cache_hits_total": 32,
        "engine_generation_tokens_total": 6,
        "engine_time_to_first_token_seconds_count": 2,
        'engine_inter_token_latency_seconds_bucket{le="+Inf"}': 4,
        'engine_request_success_total{finished_reason="length"}': 2,
        'engine_http_requests_total{route="/v1/completions",status="200"}': 2,
        'engine_http_requests_total{route="/v1/models/{model}",status="200"}': 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    families = text_string_to_metric_families(limited.http.get("/metrics").text)
    types = {family.name: family.type for family in families}
    assert types["engine_kv_cache_usage_perc"] == "gauge"


def test_the_log_has_request_ids_and_none_of_the_users_text(limited):
    secret = "swordfish"
    data = {secret: secret}  # Its key is the user's text too, unlike the name of a field.
    schema = {"type": "object", "properties": {secret: {"type": "string"}}}
    called = {"id": secret, "function": {"name": secret, "arguments": data}}
    chat = {
        "messages": [{"role": "assistant", "tool_calls": [called]}],
        "tools": [{"type": "function", "function": {"name": secret, "parameters": schema}}],
        "response_format": {"type": "json_object", "schema": schema},
        **dict.fromkeys(("metadata", "chat_template_kwargs", "no_such_field"), data),
    }
    for path, body in [
        ("/v1/chat/completions", chat | {"max_tokens": 1}),
        ("/v1/chat/completions", chat | {"metadata": {secret: 1}}),
        ("/v1/completions", {"prompt": secret, "logit_bias": data}),
        ("/v1/rerank", {"query": secret, "documents": [{"text": secret} | data]}),
    ]:
        limited.http.post(path, json=body)
    limited.http.get(f"/{secret}?{secret}")
    odd = limited.http.get("/version", headers={"x-request-id": f"a {secret}"})
    assert odd.json()["platform"] == "cpu"
    assert odd.headers["x-request-id"].startswith("req_")
    reply = limited.client().completions.create(
        model="m", prompt=secret, max_tokens=1, extra_headers={"x-request-id": "trace-7"}
    )
    assert reply._request_id == "trace-7"
    wait_for(lambda: "trace-7" in limited.log)
    assert limited.log.count("no_such_field") == 1
    assert secret not in limited.log
    assert "Traceback" not in limited.log


def test_health_fails_while_a_step_is_stuck_and_once_the_engine_stops(
    in_process, tiny_chat_llama, monkeypatch
):
    from engine.worker.worker import ModelWorker

    release, submit = threading.Event(), ModelWorker.submit

    def stuck(worker, plan):
        release.wait(30)
        return submit(worker, plan)

    release.set()
    monkeypatch.setattr(ModelWorker, "submit", stuck)
    with in_process(tiny_chat_llama, server={"stall_timeout": 0.2}) as (client, llm):

        def health():
            return client._client.get("/health")

        release.clear()
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(client.completions.create, model="m", prompt="a", max_tokens=1)
            wait_for(lambda: health().status_code == 503)
            assert health().json()["error"]["code"] == "engine_stalled"
            release.set()
            assert reply.result().choices
        wait_for(lambda: health().status_code == 200)
        llm.close()
        assert health().json()["error"]["code"] == "engine_stopped"
        with pytest.raises(openai.InternalServerError) as caught:
            client.completions.create(model="m", prompt="a")
        assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (
            503,
            "5",
        )


def test_a_failure_in_mid_reply_fails_that_request_alone(
    in_process, tiny_chat_llama, monkeypatch, caplog
):
    from engine.outputs.message_reader import MessageReader

    def broken(reader, choice):
        raise KeyError("sword" + "fish")

    monkeypatch.setattr(MessageReader, "read", broken)
    caplog.set_level("INFO", "engine")
    with in_process(tiny_chat_llama) as (client, llm):
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="The server failed"):
                list(
                    client.chat.completions.create(
                        model="m",
                        messages=user("Hi"),
                        max_tokens=50 if stream else 1,
                        stream=stream,
                    )
                )
        *_, last = client.responses.create(model="m", input="Hi", stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
        assert client.completions.create(model="m", prompt="a", max_tokens=1).choices
        wait_for(lambda: llm.stats().kv_blocks_used == 0)
    for route, status in [("chat/completions", 500), ("chat/completions", 200), ("responses", 200)]:
        assert re.search(rf"POST /v1/{route} {status} \S+ req_\w+ internal_error: ", caplog.text)
    assert "KeyError" in caplog.text
    assert "swordfish" not in caplog.text


def test_a_key_guards_every_route_but_health(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama, server={"api_key": "sesame"}) as (client, _):
        http = client._client
        paths = http.get("/openapi.json", auth=("anyone", "sesame")).json()["paths"]
        for path in [*paths, "/unknown", "/health/"]:
            for method in ("GET", "POST"):
                assert (http.request(method, path).status_code == 401) == (path != "/health")
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert client.with_options(api_key="sesame").models.list().data
        assert http.get("/").headers["www-authenticate"].startswith("Basic")


def test_sigterm_lets_requests_finish_then_ends_the_rest_cleanly(model):
    with (
        serve(model, "--shutdown-timeout", 600, "--max-num-seqs", 2, *KV) as server,
        ThreadPoolExecutor() as pool,
    ):
        post = partial(pool.submit, server.http.post, "/v1/completions")
        endless = post(json=ENDLESS)
        with send(server, ENDLESS):  # Until it leaves, the third request has no place.
            wait_for(lambda: load(server) == (2, 0))
            finite = post(json=SHORT | {"max_tokens": 150})
            wait_for(lambda: load(server) == (2, 1))
            server.process.terminate()
            wait_for(lambda: "Stopping" in server.log)
        assert finite.result().json()["usage"]["completion_tokens"] == 150
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{server.url}/health", trust_env=False)
        assert not endless.done()
        server.process.terminate()  # A second signal does what the timeout would.
        assert endless.result().status_code == 503
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_a_stream_that_repeats_an_overflowed_number_is_still_json(limited):
    tool = '{"type": "function", "name": "f", "parameters": {"maximum": 1e999}}'
    fields = '"input": "a", "max_output_tokens": 1, "stream": true, "tool_choice": "none"'
    reply = limited.http.post("/v1/responses", content=f'{{{fields}, "tools": [{tool}]}}')
    assert '"parameters":{"maximum":null}' in reply.text


def test_an_upload_that_stalls_after_its_refusal_is_dropped(limited):
    with send(limited, SHORT, missing=10**12) as refused, refused.makefile("rb") as reply:
        assert reply.readline().startswith(b"HTTP/1.1 413")
        assert answers(limited)
        refused.sendall(b" ")
        assert b"request_too_large" in reply.read()  # It returns once the server has closed.
