"""The plugin that `engine plugin new --own-memory` writes, whose buffers torch cannot see."""

import json
import os
import sys
import tracemalloc
from importlib import import_module

import numpy as np
import pytest

from engine import SamplingParams
from engine.cli.app import run
from engine.plugin import LoweredOps
from tests.support.boundaries import trespasses
from tests.support.families import assert_parity, save_tiny, tiny_llm
from tests.support.packages import run_engine
from tools.checkout import link_checkout

PROMPTS = [[5, 6, 7], list(range(3, 40))]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Where the plugin's entry point and package are found."""
    folder = tmp_path_factory.mktemp("own_memory")
    with pytest.raises(SystemExit) as ending:
        run(["plugin", "new", "own", "--own-memory", "--dir", str(folder / "plugin")])
    assert ending.value.code == 0
    yield link_checkout(folder / "site", str(folder / "plugin"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "engine_own"]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def installed(paths, monkeypatch):
    for path in paths:
        monkeypatch.syspath_prepend(path)


def replies(llm, **params):
    params = SamplingParams(max_tokens=8, seed=1, ignore_eos=True, **params)
    return [output.outputs[0].token_ids for output in llm.generate(PROMPTS, params)]


def test_it_uses_only_the_public_api(paths):
    files = list(paths[1].glob("engine_own/*.py"))
    assert len(files) == 5
    assert [line for file in files for line in trespasses(file.read_text(), "engine_own")] == []


@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(f, marks=pytest.mark.slow) for f in ("gpt2", "mixtral", "gpt_oss"))],
)
def test_it_matches_transformers_with_or_without_a_kernel_for_each_op(family, tmp_path):
    assert_parity(save_tiny(family, tmp_path), platform="own")


def test_only_tokens_come_to_the_host_and_no_step_waits_for_them(tiny_llama, monkeypatch):
    with tiny_llm(tiny_llama) as llm:
        expected = replies(llm, temperature=0.8, top_k=20)
    queue, kernels = import_module("engine_own.driver").Queue, import_module("engine_own.kernels")
    reads, fed, read, feed = [], [], queue.read, kernels.feed_tokens
    monkeypatch.setitem(kernels.KERNELS, "feed_tokens", lambda **a: fed.append(1) or feed(**a))
    with tiny_llm(tiny_llama, platform="own") as llm:
        monkeypatch.setattr(queue, "download", None)  # It waits, so a call of it must fail.
        monkeypatch.setattr(queue, "read", lambda *a: reads.append(read(*a)) or reads[-1])
        assert replies(llm, temperature=0.8, top_k=20) == expected
    assert {(each.result().dtype.name, each.result().ndim) for each in reads} == {("int32", 1)}
    assert len(fed) >= 7


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sampling_ops_that_it_lacks_run_on_the_host(tiny_llama, eager):
    params = {"repetition_penalty": 1.5, "logit_bias": {9: 3}, "logprobs": 2, "temperature": 0}
    with tiny_llm(tiny_llama) as llm:
        expected = replies(llm, **params)
        assert expected != replies(llm, temperature=0)
    with tiny_llm(tiny_llama, platform="own", enforce_eager=eager) as llm:
        assert replies(llm, **params) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("level", "movable"), [(1, True), (1, False), (2, True)])
def test_sleep_frees_the_weights_in_its_buffers(tiny_llama, monkeypatch, caplog, level, movable):
    def on_device():
        """NumPy reports its arrays to tracemalloc, and torch does not."""
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([arrays]).traces)

    if not movable:
        monkeypatch.setattr(LoweredOps, "offload", lambda ops, weight: None)
    with tiny_llm(tiny_llama, platform="own", kv_cache_memory_bytes=1 << 16) as llm:
        expected, weight_bytes = replies(llm), llm._model.capacity.weight_bytes
        llm.sleep(level)
        tracemalloc.start()
        try:
            llm.wake_up()
            assert replies(llm) == expected
            assert on_device() > weight_bytes
            llm.sleep(level)
            assert on_device() < weight_bytes / 10
        finally:
            tracemalloc.stop()
    assert ("read the checkpoint again" in caplog.text) == (not movable)


@pytest.mark.slow
def test_it_passes_the_whole_check(paths):
    path = os.pathsep.join(map(str, paths))
    checked = json.loads(run_engine("plugin", "check", "own", "--json", PYTHONPATH=path).stdout)
    assert checked["ok"], [each for each in checked["results"] if each["status"] == "failed"]
    passed = {each["check"] for each in checked["results"] if each["status"] == "passed"}
    assert passed >= {"ops", "sampling", "attention", "replay", "model"}
