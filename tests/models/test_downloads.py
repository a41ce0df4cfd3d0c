"""The hub's own client, against a hub of ours."""

import json
import os
import signal
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from engine.models.checkpoints.finding import find_checkpoint
from engine.plugin import Config, EngineError

COMMIT = "a" * 40
SHARDS = [f"model-{number}-of-3.safetensors" for number in (1, 2, 3)]
BERT = {"model_type": "bert", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8}
BERT |= {"num_hidden_layers": 1, "num_attention_heads": 1}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, name = self.server.files, self.path.partition("/resolve/")[2].partition("/")[2]
        self.server.asked.append(self.path)
        if "/tree/" in self.path:
            listed = [{"path": n, "size": len(data), "oid": "b" * 40} for n, data in files.items()]
            body = json.dumps([{"type": "file"} | each for each in listed]).encode()
        elif "/api/" in self.path:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files.get(name, b"")
        error = self.server.errors.get(name) or (None if body else "EntryNotFound")
        self.send_response({None: 200, "EntryNotFound": 404, "GatedRepo": 403}[error])
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", sha1(name.encode()).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if self.path.endswith(tuple(SHARDS)):
            self.server.before_a_shard()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.errors, server.asked = {}, {}, []
        server.before_a_shard, server.handle_error = lambda: None, lambda *_: None
        url, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "cache")
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": False}
        for name, value in (constants | {"HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}
        for name, value in (environment | {"HF_HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def sharded(hub, tiny_llama):
    index = json.dumps({"weight_map": dict(zip("abc", SHARDS, strict=True))}).encode()
    hub.files |= {name: name.encode() for name in SHARDS} | {"model.safetensors.index.json": index}
    hub.files["config.json"] = (tiny_llama / "config.json").read_bytes()
    return hub


def find():
    return find_checkpoint(Config("a/b", skip_tokenizer_init=True))


def test_shards_are_downloaded_together(sharded):
    together = threading.Barrier(len(SHARDS), timeout=30)
    sharded.before_a_shard = together.wait
    assert [file.read_text() for file in find().weight_files()] == SHARDS
    assert not together.broken


@pytest.mark.slow
def test_a_shard_that_fails_is_reported_once(sharded, capfd):
    sharded.errors[SHARDS[1]] = "GatedRepo"
    with pytest.raises(EngineError, match="is gated"):
        find()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ended_download_leaves_no_process_and_no_part_of_a_shard(sharded, tmp_path, number):
    begun, over = threading.Barrier(len(SHARDS) + 1, timeout=120), threading.Event()
    sharded.before_a_shard = lambda: (begun.wait(), over.wait())
    command = ["env", "--default-signal=INT", sys.executable, "-m", "engine", "complete", "a/b"]
    with psutil.Popen([*command, "Hi"], stderr=subprocess.PIPE, process_group=0) as process:
        try:
            begun.wait()
            assert len(list(tmp_path.rglob("*.incomplete"))) == len(SHARDS)
            os.killpg(process.pid, number)
            log = process.communicate(timeout=60)[1].decode()  # The child holds this pipe too.
        finally:
            over.set()
    assert process.returncode == -number
    assert "Traceback" not in log
    assert f"Fetching {len(SHARDS)} files" in log
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize("mode", ["cls", None])
def test_an_embedder_that_transformers_has_cached_gets_its_pooling_files(hub, mode):
    from huggingface_hub import hf_hub_download

    hub.files |= {"config.json": json.dumps(BERT).encode(), "model.safetensors": b"weights"}
    for name in hub.files:
        hf_hub_download("a/b", name)
    if mode:
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [{"path": p, "type": f"sentence_transformers.{k}"} for p, k in kinds.items()]
        hub.files["modules.json"] = json.dumps(modules).encode()
        hub.files["1_Pooling/config.json"] = json.dumps({"pooling_mode": mode}).encode()
    assert find().spec.pooling.modes == (mode or "mean",)
    hub.asked.clear()
    assert find().spec.pooling.modes == (mode or "mean",)
    assert not hub.asked


def test_such_an_embedder_starts_offline_once_its_pooling_is_known(hub, monkeypatch):
    from huggingface_hub import hf_hub_download

    hub.files |= {"config.json": json.dumps(BERT).encode(), "model.safetensors": b"weights"}
    for name in hub.files:
        hf_hub_download("a/b", name)
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(EngineError, match=f"lacks modules.json.*once online.*{COMMIT}"):
            find()
    find()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert find().spec.task == "embed"
