from contextlib import closing

import psutil
import pytest

from engine import EngineError
from engine.executor import describe_setup
from engine.plugin import Config
from engine_cpu.device import CpuDevice
from tests.support.steps import score, start

BLOCK = 2 * 2 * 2 * 32 * 32 * 4  # layers, KV heads, keys and values, tokens, padded head, float32


def with_free_memory(monkeypatch, free):
    monkeypatch.setattr(CpuDevice, "free_memory", lambda device: free)


def test_the_cache_takes_half_of_the_free_memory(tiny_llama, monkeypatch):
    with_free_memory(monkeypatch, 200 * BLOCK)
    with closing(start(tiny_llama)) as executor:
        assert executor.capacity.num_blocks == 100


def test_a_small_cache_shortens_the_context_and_says_so(tiny_llama):
    with closing(start(tiny_llama, kv_cache_memory_bytes=3 * BLOCK + 5)) as executor:
        assert executor.config.max_model_len == 96
        assert "cut from 1,024" in executor.notes["KV cache"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_memory_bytes": BLOCK, "max_model_len": 100}, f"at least {4 * BLOCK}, or lower"),
        ({"kv_cache_memory_bytes": 10}, f"holds 0 tokens.*at least {BLOCK}"),
        ({"kv_cache_memory_bytes": 2**50}, "lower --kv-cache-memory-bytes"),
        ({"max_model_len": 2000}, "the model's context is 1,024"),
        ({"dtype": "float16"}, "Use --dtype bfloat16 or --dtype float32"),
    ],
)
def test_what_cannot_be_had_is_refused_with_the_flag(tiny_llama, settings, message):
    with pytest.raises(EngineError, match=message):
        start(tiny_llama, **settings)


def test_too_little_memory_for_the_weights_suggests_quantising(tiny_llama, monkeypatch):
    with_free_memory(monkeypatch, 100_000)
    with pytest.raises(EngineError, match=r"only 97\.7 KiB of memory is free.*--quantization int8"):
        start(tiny_llama)


def test_the_cache_is_touched_only_where_it_is_used(tiny_llama):
    before = psutil.Process().memory_info().rss
    with closing(start(tiny_llama, kv_cache_memory_bytes=2**30)) as executor:
        score(executor, [list(range(100))], 100)
        assert psutil.Process().memory_info().rss - before < 2**28


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_estimate_of_the_weights_is_close(tiny_llama, quantization):
    config = Config(str(tiny_llama), platform="cpu", quantization=quantization)
    with closing(start(tiny_llama, quantization=quantization)) as executor:
        loaded = executor.capacity.weight_bytes
    assert describe_setup(config).weight_bytes == pytest.approx(loaded, rel=0.03)
