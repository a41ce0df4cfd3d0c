"""A large request or reply holds up no other. No test here measures time."""

import asyncio
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.server import transport
from engine.server.errors import ApiError
from engine.server.protocol import json_text
from engine.server.protocol.json_text import count_structure, read_json, write_json, write_reply
from tests.support.server import wait_for

TEXT = st.text('"\\[]{}:,a\né', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda items: st.lists(items, max_size=4) | st.dictionaries(TEXT, items, max_size=4),
)


def structure_of(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(structure_of, value.values()))
    return 1 + sum(map(structure_of, value)) if isinstance(value, list) else 0


@given(VALUES, st.booleans())
def test_structure_is_counted_as_a_parser_finds_it(value, in_ascii):
    text = json.dumps(value, ensure_ascii=in_ascii).encode()
    assert count_structure(text) == structure_of(value)


@pytest.mark.parametrize("item", [b"[]", b"[1]", b"{}", b"[[[[]]]]", b'{"type":"text","text":""}'])
def test_a_body_of_millions_of_arrays_or_objects_is_refused_before_any_is_made(item):
    body = b'{"prompt":[%b]}' % b",".join([item] * (7_900_000 // (len(item) + 1)))
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="arrays, objects and keys, and the limit is 250,000"):
            read_json(body)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()


def test_large_ordinary_bodies_are_read():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    for body in (
        {"prompt": '{"a": [1], "b": "\\"}' * 200_000},
        {"prompt": [[1] * 500] * 2048},
        {"messages": [{"role": "assistant", "content": "", "tool_calls": [call] * 2}] * 10_000},
    ):
        assert read_json(json.dumps(body).encode()) == body


def test_large_bodies_are_parsed_in_turn_and_others_are_served_meanwhile(
    in_process, tiny_chat_llama, monkeypatch
):
    release, begun = threading.Event(), []

    def held(data):
        if len(data) > 1_000_000:
            begun.append(threading.current_thread())
            assert release.wait(60)
        return read_json(data)

    monkeypatch.setattr(transport, "read_json", held)
    with in_process(tiny_chat_llama) as (client, _), ThreadPoolExecutor(4) as pool:
        http, large = client._client, {"prompt": "a", "user": " " * 1_000_000}
        try:
            replies = [pool.submit(http.post, "/v1/completions", json=large) for _ in range(4)]
            wait_for(lambda: begun)
            assert http.get("/health").is_success
            assert http.post("/tokenize", json={"prompt": "a " * 20_000}).is_success
        finally:
            release.set()
        assert all(reply.result().is_success for reply in replies)
    assert len(set(begun)) == 1


@given(st.dictionaries(TEXT, VALUES))
def test_a_reply_in_pieces_is_the_reply(reply):
    assert json.loads(asyncio.run(write_reply(reply))) == reply


SCORES = [{"token": "a", "logprob": -0.5, "bytes": [97]}] * 50_000


@pytest.mark.parametrize(
    "reply",
    [
        {"tokens": list(range(300_000))},
        {"data": [{"embedding": [0.125] * 2000}] * 200},
        {"choices": [{"logprobs": {"content": SCORES}}] * 2},
        {"output": [{"content": [{"logprobs": SCORES}]}]},
    ],
    ids=lambda reply: next(iter(reply)),
)
def test_the_loop_gets_turns_while_a_long_reply_is_written(reply, monkeypatch):
    sizes = []

    def watched(value):
        sizes[-1] += len(text := write_json(value))
        return text

    async def write_beside_a_bystander():
        writing = asyncio.create_task(write_reply(reply))
        while not writing.done():
            sizes.append(0)
            await asyncio.sleep(0)
        return writing.result()

    monkeypatch.setattr(json_text, "write_json", watched)
    assert asyncio.run(write_beside_a_bystander()) == write_json(reply)
    assert max(sizes) < 400_000 < sum(sizes)
