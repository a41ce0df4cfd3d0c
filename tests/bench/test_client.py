import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engine.plugin import EngineError
from engine_bench.client import Client, first_model
from engine_bench.connection import Address
from engine_bench.timing import run_load
from engine_bench.workloads import BenchRequest

USAGE = {"prompt_tokens": 7, "completion_tokens": 9}


@contextmanager
def replying(parts, status=200):
    """A server that sends these parts one by one. Gives its URL and the requests that it got."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.path, self.headers, body and json.loads(body)))
            self.send_response(status)
            self.end_headers()
            for part in parts:
                self.wfile.write(part.encode())
                time.sleep(0.002)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def event(text=None, finish=None, **more):
    choices = [] if text is None else [{"text": text, "finish_reason": finish}]
    return f"data: {json.dumps({'choices': choices, **more})}\n\n"


def time_one(url, **settings):
    return run_load(Client(Address(url), "m", **settings).send, [BenchRequest("hi", 9)])[0]


def tokens_by_chunk(parts, **settings):
    with replying(parts) as (url, _):
        timing = time_one(url, **settings)
    assert (timing.error, timing.prompt_tokens, timing.output_tokens) == (None, 7, 9)
    return [tokens for _, tokens in timing.chunks]


def test_tokens_are_counted_from_usage_and_shared_out_by_text():
    parts = [event("a"), event("b" * 4), event("c" * 8), event("", "length"), event(usage=USAGE)]
    assert tokens_by_chunk([*parts, "data: [DONE]\n\n"]) == [1, 3, 5]


def test_running_counts_say_exactly_what_each_chunk_held():
    parts = [
        event("x", finish, usage=USAGE | {"completion_tokens": count})
        for count, finish in ((2, None), (3, None), (9, "length"))
    ]
    assert tokens_by_chunk(parts) == [2, 1, 6]


def test_events_may_be_cut_anywhere_and_end_in_crlf():
    stream = ": ping\n\n" + event("a") * 8 + event("a", "length", usage=USAGE)
    stream = stream.replace("\n", "\r\n")
    assert tokens_by_chunk([stream[i : i + 37] for i in range(0, len(stream), 37)]) == [1] * 9


def test_a_chats_opening_chunk_is_not_its_first_token():
    deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {"content": "b"}]
    parts = [event(choices=[{"delta": delta}]) for delta in deltas]
    parts.append(event(choices=[{"delta": {}, "finish_reason": "length"}], usage=USAGE))
    assert tokens_by_chunk(parts, chat=True) == [1, 8]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_the_request_has_the_path_key_and_fields_of_the_api(suffix):
    with replying([event("a", "length", usage=USAGE)]) as (url, seen):
        client = Client(Address(f"{url}/proxy{suffix}", "secret"), "m", chat=True)
        run_load(client.send, [BenchRequest("hi", 9, ignore_eos=False)])
    [(path, headers, body)] = seen
    assert (path, headers["Authorization"]) == ("/proxy/v1/chat/completions", "Bearer secret")
    assert body == {
        "model": "m",
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 9,
        "temperature": 0,
        "top_p": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(
    ("status", "parts", "reason"),
    [
        (429, ['{"error": {"message": "Too busy"}}'], "HTTP 429: Too busy"),
        (502, ["<h1>Bad gateway</h1>"], "HTTP 502: <h1>Bad gateway"),
        (200, [event("a", usage=USAGE)], "ended before the reply was finished"),
        (200, [event("a", "length")], "include_usage"),
        (200, [event("a"), event(error={"message": "NaN"})], "ended in an error: NaN"),
        (200, ["data: [1]\n\n"], "not in the OpenAI API's form"),
    ],
)
def test_a_bad_reply_fails_its_request_with_the_reason(status, parts, reason):
    with replying(parts, status) as (url, _):
        assert reason in time_one(url).error


def test_a_silent_server_times_out_and_an_absent_one_is_named():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(EngineError, match=f"{url}: Connection refused"):
            first_model(Address(url), 5)
        port.listen()
        assert "not finished within 0.05 s" in time_one(url, timeout=0.05).error


@pytest.mark.parametrize("url", ["ftp://host", "http://", "http://a:b", "http://u:p@host", "a/?x"])
def test_an_unusable_url_is_refused(url):
    with pytest.raises(EngineError, match="--base-url must look like"):
        Address(url)
