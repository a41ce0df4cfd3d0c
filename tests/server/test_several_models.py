"""One server of several models, each in a process of its own."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anthropic
import ollama
import openai
import psutil
import pytest

from engine.cli import main
from tests.support.adapters import save_adapter
from tests.support.hub import local_hub
from tests.support.models import SMALL, real_folder
from tests.support.pooling import EMBEDDER, RERANKER, save_tiny
from tests.support.server import serve, wait_for

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
DOCUMENTS = ["Paris is the capital of France.", "Bananas are yellow.", "Whales are mammals."]


@contextmanager
def peak_memory(server):
    """Of all its processes together. Pages that they share count for each."""
    root, peak, done = psutil.Process(server.process.pid), [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            with suppress(psutil.Error):
                processes = [root, *root.children(recursive=True)]
                peak[0] = max(peak[0], sum(each.memory_info().rss for each in processes))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield peak
        finally:
            done.set()
    watching.result()


def loaded(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"] if card["loaded"]]


def test_a_budget_for_two_of_three_models_serves_200_interleaved_requests():
    budget, question = 1900 << 20, "What is the capital of France?"
    for name in (SMALL, EMBEDDER, RERANKER):
        real_folder(name)

    def ask(number):
        if number % 3 == 0:
            messages = [{"role": "user", "content": f"{DOCUMENTS[0]}\n\n{question}"}]
            options = {"model": SMALL, "temperature": 0, "max_tokens": 8}
            reply = client.chat.completions.create(messages=messages, **options)
            return reply.choices[0].message.content
        if number % 3 == 1:
            return tuple(client.embeddings.create(model=EMBEDDER, input=question).data[0].embedding)
        body = {"model": RERANKER, "query": question, "documents": DOCUMENTS}
        reply = server.http.post("/v1/rerank", json=body, timeout=600).raise_for_status()
        return tuple((x["index"], x["relevance_score"]) for x in reply.json()["results"])

    with (
        serve(SMALL, EMBEDDER, RERANKER, "--memory-budget-bytes", budget) as server,
        peak_memory(server) as peak,
        ThreadPoolExecutor(100) as clients,
    ):
        client = server.client().with_options(timeout=600)
        answers = list(clients.map(ask, range(200)))
        metrics, children = server.metrics(), psutil.Process(server.process.pid).children()
        loads, parts = (
            sum(value for key, value in metrics.items() if key.startswith(f"engine_model_{name}"))
            for name in ("loads_total", "memory_bytes")
        )
        assert len(loaded(server)) == len(children) == 2
        assert sum(child.memory_info().rss for child in children) <= parts <= budget
    [reply], [vector], [ranking] = (set(answers[kind::3]) for kind in range(3))
    assert ("Paris" in reply, len(vector), ranking[0][0]) == (True, 384, 0)
    assert loads > 3  # Some were loaded again.
    assert 0 < peak[0] <= budget


@pytest.fixture(scope="module")
def server(tiny_chat_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    shutil.copytree(tiny_chat_llama, folder / "broken")
    (folder / "broken/model.safetensors").write_bytes(b"torn")
    models = {
        "chat": {"model": str(tiny_chat_llama), "max-model-len": 1000},
        "vectors": {"model": str(save_tiny(folder / "bert", "BertModel"))},
        "broken": {"model": str(folder / "broken")},
        "huge": {"model": str(tiny_chat_llama), "kv-cache-memory-bytes": "1T"},
    }
    save_adapter(tiny_chat_llama, folder / "lora")
    models["chat"]["lora-modules"] = [f"tuned={folder / 'lora'}"]
    (folder / "engine.yaml").write_text(json.dumps({"max-model-len": 512, "models": models}))
    with serve("--config", folder / "engine.yaml", "--api-key", "unused") as server:
        server.http.headers["authorization"] = "Bearer unused"
        yield server


@pytest.fixture
def llama(server):
    return ollama.Client(server.url, headers={"authorization": "Bearer unused"}, trust_env=False)


def test_listing_describing_and_refusing_load_nothing(server, llama, tiny_chat_llama):
    before, client = loaded(server), server.client()
    cards = [(x.id, x.parent, x.task, x.max_model_len, x.images) for x in client.models.list()]
    assert cards[:3] == [
        ("chat", None, "generate", 1000, False),
        ("tuned", "chat", "generate", 1000, False),
        ("vectors", None, "embed", 66, False),
    ]
    assert [x.model for x in llama.list().models] == [f"{card[0]}:latest" for card in cards]
    assert "<|im_start|>" in llama.show("chat").template
    assert llama.show("vectors:latest").capabilities == ["embedding"]
    with pytest.raises(openai.BadRequestError, match="makes embeddings, and cannot generate"):
        client.chat.completions.create(model="vectors", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="Use 'chat' or 'tuned'"):
        client.chat.completions.create(model=str(tiny_chat_llama), messages=HELLO)
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 400
    for path in ("/", "/health", "/version", "/openapi.json", "/metrics", "/v1/models/tuned"):
        server.http.get(path).raise_for_status()
    assert loaded(server) == before


def test_every_dialect_reaches_the_model_that_it_names(server, llama):
    client, options = server.client(), {"messages": HELLO, "max_tokens": 8, "temperature": 0}
    plain, tuned = (client.chat.completions.create(model=x, **options) for x in ("chat", "tuned"))
    assert (plain.model, tuned.model) == ("chat", "tuned")
    text = tuned.choices[0].message.content
    assert text != plain.choices[0].message.content
    reply = llama.chat("tuned", HELLO, options={"temperature": 0, "num_predict": 8})
    assert reply.message.content == text
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="unused", http_client=http) as claude:
        assert claude.messages.create(model="tuned", messages=HELLO, max_tokens=2).model == "tuned"
    first = client.responses.create(model="chat", input="Hi", max_output_tokens=16)
    second = client.responses.create(
        model="tuned", input="More", max_output_tokens=16, previous_response_id=first.id
    )
    assert second.usage.input_tokens > first.usage.input_tokens
    assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "vectors"
    words = server.http.post("/tokenize", json={"model": "vectors", "prompt": "hello"}).json()
    assert words["tokens"] == [101, 7592, 102]
    metrics = server.metrics()
    assert metrics['engine_generation_tokens_total{model_name="chat"}'] >= 24
    assert metrics['engine_generation_tokens_total{model_name="vectors"}'] == 0


def test_a_crash_or_a_failed_load_harms_no_other_model(server):
    client = server.client()
    vector = client.embeddings.create(model="vectors", input="a").data[0].embedding
    for name, why in (("broken", "model.safetensors"), ("huge", "--memory-budget-bytes")):
        with pytest.raises(openai.InternalServerError, match=f"cannot be loaded.*{why}"):
            client.chat.completions.create(model=name, messages=HELLO)
    options = {"model": "chat", "prompt": "a", "max_tokens": 900, "temperature": 0}
    options["extra_body"] = {"ignore_eos": True}
    whole = client.completions.create(**options).choices[0].text

    def busiest():
        children = psutil.Process(server.process.pid).children()
        before = {child: sum(child.cpu_times()[:2]) for child in children}
        client.completions.create(**options)
        return max(children, key=lambda child: sum(child.cpu_times()[:2]) - before[child])

    process = busiest()
    os.kill(process.pid, signal.SIGSTOP)
    with client.completions.create(**options, stream=True) as stream:
        assert client.embeddings.create(model="vectors", input="a").data[0].embedding == vector
        process.kill()
        assert server.http.get("/health").status_code == 200
        assert "".join(chunk.choices[0].text for chunk in stream) == whole
    restarts = 'engine_worker_restarts_total{model_name="%s"}'
    assert [server.metrics()[restarts % name] for name in ("chat", "vectors")] == [1, 0]


def test_keep_alive_unloads_and_ps_shows_it(server, llama, capsys):
    def ps(*flags, status=0):
        with pytest.raises(SystemExit, match=str(status)):
            main(["ps", "--base-url", f"{server.url}/v1", *flags])
        return capsys.readouterr()

    llama.embed("vectors", "a", keep_alive="3h")
    assert llama.generate("chat", keep_alive=-1).done_reason == "load"
    rows = [line.split() for line in ps("--api-key", "unused").out.splitlines()[1:]]
    assert [(row[0], *row[3:]) for row in rows] == [
        ("chat", "1,000", "never"),
        ("tuned", "1,000", "never"),
        ("vectors", "66", "in", "3", "h"),
    ]
    assert "--api-key" in ps(status=1).err
    with pytest.raises(ollama.ResponseError, match="keep_alive: give seconds"):
        llama.generate("chat", keep_alive="soon")
    assert llama.generate("vectors", keep_alive=0).done_reason == "unload"
    assert loaded(server) == ["chat", "tuned"]
    llama.generate("chat", "Hi", keep_alive=0.1, options={"num_predict": 2})
    wait_for(lambda: not psutil.Process(server.process.pid).children())
    assert json.loads(ps("--api-key", "unused", "--json").out) == {"version": 1, "models": []}


def test_with_no_model_it_offers_the_downloaded_ones_and_downloads_none(
    tiny_chat_llama, tmp_path, monkeypatch
):
    with local_hub(tmp_path, monkeypatch) as hub, serve() as server:
        hub.publish("a/b", tiny_chat_llama)
        client = server.client()
        with pytest.raises(openai.NotFoundError, match="engine pull"):
            client.chat.completions.create(model="a/b", messages=HELLO)
        assert not hub.asked
        with pytest.raises(SystemExit, match="0"):
            main(["pull", "a/b"])
        hub.asked.clear()
        assert client.chat.completions.create(model="a/b", messages=HELLO, max_tokens=1).choices
        assert not hub.asked
        [child] = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert (server.process.wait(), child.is_running()) == (0, False)
