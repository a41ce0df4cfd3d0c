"""Each test does what an error says, and must then succeed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineError, RequestError, SamplingParams
from engine_cpu.device import CpuDevice
from tests.support.families import save_tiny, tiny_llm
from tests.support.hub import local_hub
from tests.support.tier import make_checks_impossible, save_shrunken

BLOCK = 2 * 2 * 2 * 32 * 32 * 4  # Of `tiny_llama`: 32 tokens.


def flags_in(error):
    """The flags that a message gives with their values, as settings."""
    found = re.findall(r"--([a-z-]+) (?:to |to at least )?(\d+|int\d|auto)\b", str(error))
    return {name.replace("-", "_"): int(v) if v.isdigit() else v for name, v in found}


def generate(model, length=3, **settings):
    with tiny_llm(model, **settings) as llm:
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=1)
        return llm.generate([[5] * length], params)[0].outputs


def failure(model, length=3, kind=EngineError, **settings):
    with pytest.raises(kind) as caught:
        generate(model, length, **settings)
    return caught.value


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_model_len": 64}, {"max_model_len"}),
        ({"kv_cache_memory_bytes": 2 * BLOCK}, {"kv_cache_memory_bytes"}),
        (
            {"kv_cache_memory_bytes": 2 * BLOCK, "max_model_len": 40},
            {"max_model_len", "kv_cache_memory_bytes"},
        ),
        pytest.param(
            {"kv_cache_memory_bytes": BLOCK, "tensor_parallel_size": 2},
            {"kv_cache_memory_bytes"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_prompt_that_is_too_long_names_what_cut_the_context(tiny_llama, settings, named):
    flags = flags_in(failure(tiny_llama, 128, RequestError, **settings))
    assert set(flags) == named
    generate(tiny_llama, 128, **settings | flags)
    for name in named:  # No less would do.
        failure(tiny_llama, 128, **settings | flags | {name: flags[name] - 1})


def test_no_flag_is_named_for_a_prompt_that_the_model_or_its_draft_cannot_take(
    tiny_llama, tmp_path
):
    assert str(failure(tiny_llama, 1024, max_model_len=64)).endswith("Shorten it.")
    draft = {"model": str(save_tiny("llama", tmp_path, max_position_embeddings=64))}
    flags = flags_in(failure(tiny_llama, speculative_config=draft))
    assert str(failure(tiny_llama, 99, speculative_config=draft, **flags)).endswith("Shorten it.")


@pytest.mark.parametrize(
    ("free", "settings", "named"),
    [
        (350_000, {}, {"quantization"}),
        (1_500_000, {"max_model_len": 1024}, {"max_model_len"}),
        (1_500_000, {"kv_cache_memory_bytes": 1 << 30}, {"kv_cache_memory_bytes"}),
        (100_000, {}, set()),
    ],
)
def test_each_way_to_make_a_model_fit_does(tiny_llama, monkeypatch, free, settings, named):
    monkeypatch.setattr(CpuDevice, "free_memory", lambda device: free)
    settings = {"kv_cache_memory_bytes": None} | settings
    flags = flags_in(failure(tiny_llama, **settings))
    assert set(flags) == named
    for name, value in flags.items():
        generate(tiny_llama, **settings | {name: value})


def test_each_way_to_make_a_request_fit_the_cache_does(tiny_llama):
    settings = {"kv_cache_memory_bytes": BLOCK, "max_model_len": 100}
    flags = flags_in(failure(tiny_llama, **settings))
    assert set(flags) == set(settings)
    for name, value in flags.items():
        generate(tiny_llama, **settings | {name: value})


@pytest.mark.parametrize("model_impl", ["auto", "native"])
@pytest.mark.parametrize("verified", [True, False])
def test_the_flags_that_a_refused_model_names_serve_it(tmp_path, monkeypatch, verified, model_impl):
    folder, settings = save_shrunken("olmo2", tmp_path), {"model_impl": model_impl}
    if not verified:
        make_checks_impossible(monkeypatch, tmp_path)
    if not verified or model_impl == "native":
        error = failure(folder, **settings)
        settings |= flags_in(error)
        settings["allow_unverified_model"] = "--allow-unverified-model" in str(error)
    generate(folder, **settings)


@pytest.mark.parametrize("model_impl", ["auto", "native"])
@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({}, "cannot be served|does not|failed"),
        ({"architectures": ["OwnForCausalLM"], "model_type": "own"}, "never runs a model's own"),
    ],
    ids=["its attention", "its own code"],
)
def test_a_model_that_no_flag_would_serve_names_none(tmp_path, changes, why, model_impl):
    path = save_shrunken("xglm", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    message = str(failure(tmp_path, model_impl=model_impl))
    assert re.search(why, message)
    assert "--" not in message


@pytest.fixture
def pickled(tiny_llama, tmp_path):
    (folder := tmp_path / "old model").mkdir()
    (folder / "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
    torch.save(load_file(tiny_llama / "model.safetensors"), folder / "pytorch_model.bin")
    return folder


def follow(error, folder):
    """Run the commands of a message, and return the folder that it says to give."""
    sentence, *commands = str(error).splitlines()
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in commands:
        subprocess.run(command, shell=True, cwd=folder, env=os.environ | path, check=True)
    return folder / re.search("give the folder (.*):$", sentence)[1]


@pytest.mark.slow
def test_pickled_weights_in_a_folder_are_converted(pickled, tiny_llama, tmp_path):
    assert generate(follow(failure(pickled), tmp_path)) == generate(tiny_llama)


@pytest.mark.slow
def test_pickled_weights_on_the_hub_are_converted(pickled, tiny_llama, tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as hub:
        hub.publish("a/b", pickled)
        error = failure("a/b")
        assert hub.sent == ["config.json"]
        assert generate(follow(error, tmp_path)) == generate(tiny_llama)
