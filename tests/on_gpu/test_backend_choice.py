"""Timing attention backends on the GPU itself, and waiting for it on another thread."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from engine.discovery import load_plugins
from engine.executor.device_choice import choose_device
from engine.plugin import AttentionSpec, Config
from engine.worker.attention.selector import AttentionSelector
from engine_attention.backends import TritonBackend

SPEC = AttentionSpec(1, 32, 8, 128, 128**-0.5, "float16", "float16")


class Twice(TritonBackend):
    name = "twice"

    def create(self, spec, device):
        attention = super().create(spec, device)
        once = attention.forward
        attention.forward = lambda *inputs: [once(*inputs), once(*inputs)][1]
        return attention


@pytest.fixture
def device(platform, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path))
    with closing(choose_device(load_plugins(), Config("", platform=platform)).open()) as opened:
        yield opened


def test_a_backend_that_does_the_work_twice_loses(device, monkeypatch):
    backends = {"twice": Twice(), "triton": TritonBackend()}
    monkeypatch.setattr(device, "attention_priority", lambda spec: list(backends))
    monkeypatch.setattr(device.tuner, "choose", lambda key, candidates, launch: candidates[0])
    for when in "now", "at an earlier start":
        choice = AttentionSelector().choose(backends, SPEC, device)
        print(choice.describe())
        assert choice.backend.name == "triton"
        assert f"timed {when}" in choice.measured


def test_another_thread_may_read_what_is_fetched(device):
    pending = device.fetch(torch.arange(5, device=device.torch_device) * 2)
    with ThreadPoolExecutor(1) as outputs:
        assert outputs.submit(pending.result).result().tolist() == [0, 2, 4, 6, 8]
