"""`engine pull` and `engine list`, against a hub of ours."""

import json

import pytest

from engine.cli import main
from engine.models.hub.progress import ProgressLines
from engine.plugin import Config
from engine.server.models.catalog import DownloadedModels
from engine.server.settings import ModelSettings
from tests.support.gguf_files import write_gguf
from tests.support.hub import local_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def engine(capsys):
    def engine(*words, status=0):
        with pytest.raises(SystemExit, match=str(status)):
            main(words)
        return capsys.readouterr()

    return engine


def listed(engine):
    return json.loads(engine("list", "--json").out)["models"]


def test_pull_shows_progress_in_lines_and_list_shows_what_is_whole(hub, engine, tiny_chat_llama):
    assert "engine pull" in engine("list").out
    first = hub.publish("a/b", tiny_chat_llama)
    hub.publish("a/half", tiny_chat_llama)
    hub.errors["model.safetensors"] = "GatedRepo"
    assert "is gated" in engine("pull", "a/half", status=1).err
    hub.errors.clear()

    done = engine("pull", "a/b")
    assert first in done.out
    assert "\r" not in done.err
    assert done.err.splitlines()[-1].startswith("Downloading model.safetensors: 100% of ")
    hub.asked.clear()
    [model] = listed(engine)
    weights = (tiny_chat_llama / "model.safetensors").stat().st_size
    assert (model["name"], model["task"], model["size_bytes"]) == ("a/b", "generate", weights)
    assert engine("list").out.splitlines()[1].split()[:2] == ["a/b", "generate"]
    assert not hub.asked

    second = hub.publish("a/b", tiny_chat_llama, {"README.md": b"Later."})
    engine("pull", "a/b")
    assert listed(engine)[0]["path"].endswith(second)


def test_an_update_that_fails_leaves_the_model_as_it_was(hub, engine, tiny_chat_llama):
    first = hub.publish("a/b", tiny_chat_llama)
    engine("pull", "a/b")
    hub.publish("a/b", tiny_chat_llama, {"model.safetensors": b"Retrained."})
    hub.errors["model.safetensors"] = "GatedRepo"
    engine("pull", "a/b", status=1)
    assert [model["path"][-40:] for model in listed(engine)] == [first]


def test_a_server_finds_what_is_pulled_later_and_loads_it_by_its_path(hub, engine, tiny_chat_llama):
    downloaded = DownloadedModels(Config("", max_model_len=5000), ModelSettings())
    assert downloaded.scan() == []
    commit = hub.publish("a/b", tiny_chat_llama)
    engine("pull", "a/b")
    [model] = downloaded.scan()
    assert (model.name, model.config.max_model_len) == ("a/b", 1024)
    assert model.config.model.endswith(f"/snapshots/{commit}")
    assert downloaded.scan() == [model]


def test_a_gguf_file_is_listed_by_its_tag(hub, engine, tiny_llama, tmp_path):
    write_gguf(tiny_llama, file := tmp_path / "m-F32.gguf")
    hub.publish("a/b", files=dict.fromkeys((file.name, "m-Q8_0.gguf"), file.read_bytes()))
    assert "as in a/b:F32" in engine("pull", "a/b", status=1).err
    engine("pull", "a/b:f32")
    assert [model["name"] for model in listed(engine)] == ["a/b:F32"]
    hub.publish("a/b", files=dict.fromkeys((file.name, "m-Q8_0.gguf"), file.read_bytes()))
    engine("pull", "a/b:Q8_0")  # Of a later commit.
    assert [model["name"] for model in listed(engine)] == ["a/b:F32", "a/b:Q8_0"]


def test_a_long_download_writes_a_line_now_and_then(capsys):
    now = [0.0]
    with ProgressLines(desc="big", total=4_000_000, unit="B", unit_scale=True) as bar:
        bar._time, bar.start_t, bar.last_print_t = lambda: now[0], 0, 0
        for now[0] in (1, 6, 7, 8):
            bar.update(1_000_000)
    shares = [line.split()[2] for line in capsys.readouterr().err.splitlines()]
    assert shares == ["0%", "50%", "100%"]
