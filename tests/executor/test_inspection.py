import pytest

from engine import EngineError
from engine.executor import describe_setup
from engine.plugin import Config
from engine_cpu.device import CpuDevice


def test_a_draft_model_counts_towards_what_must_fit(tiny_llama, monkeypatch):
    alone = describe_setup(Config(str(tiny_llama), platform="cpu", max_model_len=8))
    monkeypatch.setattr(CpuDevice, "free_memory", lambda self: 3 * alone.weight_bytes // 2)
    without, both = (
        describe_setup(Config(str(tiny_llama), platform="cpu", max_model_len=8, **more))
        for more in ({}, {"speculative_config": {"model": str(tiny_llama)}})
    )
    assert (without.fits, both.fits) == (True, False)
    assert both.weight_bytes == 2 * alone.weight_bytes
    assert [each.kind for each in both.attention] == ["standard", "draft standard"]


def test_more_stages_than_layers_are_refused_as_a_start_would(tiny_llama):
    with pytest.raises(EngineError, match="only 2 layers"):
        describe_setup(Config(str(tiny_llama), platform="cpu", pipeline_parallel_size=3))
