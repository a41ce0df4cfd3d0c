"""`engine serve` on loopback, from the request to the GPU and back."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

for _name in ("httpx", "llguidance", "pydantic", "starlette", "transformers", "typer", "uvicorn"):
    pytest.importorskip(_name)

from tests.support.models import save_tiny_llama  # noqa: E402
from tests.support.server import serve  # noqa: E402

CHAT = {"messages": [{"role": "user", "content": "Hello there."}], "max_tokens": 64, "seed": 1}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "sunny": {"type": "boolean"}},
    "required": ["city", "sunny"],
    "additionalProperties": False,
}


def test_server_streams_a_chat_while_it_follows_a_schema(platform, tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
    folder = save_tiny_llama(tmp_path, tokenizer=True, **sizes)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    flags = ["--max-num-seqs", 8, "--max-num-batched-tokens", 256, "--platform", platform]
    with serve(folder, *flags, "--kv-cache-memory-bytes", 64 << 20) as server:

        def chat(**fields):
            return server.http.post("/v1/chat/completions", json=CHAT | fields).raise_for_status()

        form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
        counted = {"stream": True, "stream_options": {"include_usage": True}}
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(chat, ignore_eos=True, frequency_penalty=0.5, **counted)
            formed = pool.submit(chat, response_format=form, max_tokens=500)
        print(server.log)

    *events, done = (line.removeprefix("data: ") for line in stream.result().iter_lines() if line)
    *chunks, usage = map(json.loads, events)
    assert (done, usage["usage"]["completion_tokens"]) == ("[DONE]", 64)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert any(chunk["choices"][0]["delta"].get("content") for chunk in chunks)

    reply = json.loads(formed.result().json()["choices"][0]["message"]["content"])
    assert reply.keys() == {"city", "sunny"}
    assert reply["city"] in ("Paris", "Rome")
    assert isinstance(reply["sunny"], bool)
