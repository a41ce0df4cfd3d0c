"""A server goes on with the model that it started with."""

import shutil

import pytest
from huggingface_hub import snapshot_download

from engine import EngineStoppedError, SamplingParams
from tests.executor.workers import workers
from tests.support.adapters import save_adapter
from tests.support.families import tiny_llm
from tests.support.gguf_files import write_gguf
from tests.support.hub import local_hub
from tests.support.models import save_tiny_llama

IN_WORKERS = {"distributed_executor_backend": "mp", "cpu_threads": 1}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def retrained(tmp_path):
    """`tiny_llama` with other weights."""
    return save_tiny_llama(tmp_path / "retrained", initializer_range=0.2)


def reply(llm, **more):
    """Its tokens and logprobs, and how many of a draft model's guesses were right."""
    params = SamplingParams(max_tokens=12, temperature=0, logprobs=1, ignore_eos=True)
    before = llm.stats().accepted_tokens
    [output] = llm.generate([[5, 6, 7]], params, **more)
    return output.outputs, llm.stats().accepted_tokens - before


def update(hub, repo, folder):
    """Another program on this machine fetches a new commit, which moves the cache's `main`."""
    hub.publish(repo, folder)
    snapshot_download(repo)


@pytest.mark.slow
@pytest.mark.usefixtures("untimed_guesses")
def test_new_workers_load_the_commits_of_the_model_the_draft_and_the_adapter(
    hub, tiny_llama, retrained, tmp_path
):
    for seed in range(2):
        save_adapter(tiny_llama, tmp_path / f"adapter{seed}", seed)
    first = {"a/model": tiny_llama, "a/draft": tiny_llama, "a/lora": tmp_path / "adapter0"}
    for repo, folder in first.items():
        hub.publish(repo, folder)
    settings = {"speculative_config": {"model": "a/draft"}, "lora_modules": ["mine=a/lora"]}
    with tiny_llm("a/model", **settings | IN_WORKERS) as llm:
        expected = reply(llm), reply(llm, lora_request="mine")
        assert expected[0][1] > 0
        for repo, folder in zip(first, (retrained, retrained, tmp_path / "adapter1"), strict=True):
            update(hub, repo, folder)
        workers()[0].kill()
        assert (reply(llm), reply(llm, lora_request="mine")) == expected
        assert llm.stats().worker_restarts == 1


@pytest.mark.slow
def test_new_workers_load_the_commit_of_a_gguf_file(hub, tiny_llama, retrained, tmp_path):
    for name, model in (("old", tiny_llama), ("new", retrained)):
        (tmp_path / name).mkdir()
        write_gguf(model, tmp_path / name / "m-F32.gguf")
    hub.publish("a/model", tmp_path / "old")
    with tiny_llm("a/model:F32", **IN_WORKERS) as llm:
        expected = reply(llm)
        update(hub, "a/model", tmp_path / "new")
        workers()[0].kill()
        assert (reply(llm), llm.stats().worker_restarts) == (expected, 1)


def test_waking_loads_the_commit_of_an_adapter(hub, tiny_llama, tmp_path):
    for seed in range(2):
        save_adapter(tiny_llama, tmp_path / f"adapter{seed}", seed)
    hub.publish("a/lora", tmp_path / "adapter0")
    with tiny_llm(tiny_llama, lora_modules=["mine=a/lora"]) as llm:
        expected = reply(llm, lora_request="mine")
        llm.sleep(2)
        update(hub, "a/lora", tmp_path / "adapter1")
        llm.wake_up()
        assert reply(llm, lora_request="mine") == expected


@pytest.mark.slow
def test_new_workers_never_serve_files_that_were_replaced(
    tiny_llama, retrained, tmp_path, monkeypatch
):
    monkeypatch.setattr("engine.runtime.recovery.PAUSES", (0, 0, 0, 0))
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with tiny_llm(folder, **IN_WORKERS) as llm:
        reply(llm)
        shutil.copyfile(retrained / "model.safetensors", folder / "model.safetensors")
        workers()[0].kill()
        with pytest.raises(EngineStoppedError, match=r"model\.safetensors has changed"):
            reply(llm)


@pytest.mark.slow
def test_files_that_were_replaced_in_deep_sleep_become_the_model(tiny_llama, retrained, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with tiny_llm(folder, **IN_WORKERS) as llm:
        old = reply(llm)
        llm.sleep(2)
        shutil.copyfile(retrained / "model.safetensors", folder / "model.safetensors")
        llm.wake_up()
        new = reply(llm)
        workers()[0].kill()
        assert old != new == reply(llm)
