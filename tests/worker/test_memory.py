import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from engine import EngineError
from engine.executor import describe_setup
from engine.plugin import Attention, Config, host_resources
from engine_cpu.device import CpuDevice
from tests.support.families import save_tiny
from tests.support.models import save_tiny_llama
from tests.support.steps import score, start

BLOCK = 2 * 2 * 2 * 32 * 32 * 4  # layers, KV heads, keys and values, tokens, padded head, float32


def with_free_memory(monkeypatch, free):
    monkeypatch.setattr(CpuDevice, "free_memory", lambda device: free)


def test_the_cache_takes_at_most_half_of_the_free_memory(tiny_llama, monkeypatch):
    with_free_memory(monkeypatch, 200 * BLOCK)
    with closing(start(tiny_llama)) as executor:
        assert executor.capacity.num_blocks == 100


@pytest.mark.parametrize(("pieces", "blocks"), [(1, 10), (4, 40)])
def test_the_cache_keeps_to_the_largest_allocation(tiny_llama, monkeypatch, pieces, blocks):
    monkeypatch.setattr(CpuDevice, "largest_allocation", 10 * BLOCK + 3)
    monkeypatch.setattr(Attention, "pieces", pieces)
    with closing(start(tiny_llama)) as executor:
        assert executor.capacity.num_blocks == blocks
        assert "the most that the device allocates at once" in executor.notes["KV cache"]


def test_a_request_that_the_largest_allocation_cannot_hold_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr(CpuDevice, "largest_allocation", 3 * BLOCK)
    with pytest.raises(EngineError, match=r"one allocation.*96 tokens.*Lower --max-model-len"):
        start(tiny_llama, max_model_len=100)


def test_shared_pages_are_one_allocation(tmp_path, monkeypatch):
    limit, pages = 20 * BLOCK, CpuDevice.pages

    def refusing(device, size):
        assert size <= limit
        return pages(device, size)

    monkeypatch.setattr(CpuDevice, "largest_allocation", limit)
    monkeypatch.setattr(CpuDevice, "pages", refusing)
    monkeypatch.setattr(Attention, "pieces", 4)
    with closing(start(save_tiny("gemma2", tmp_path))) as executor:
        capacity = executor.capacity
        assert "for 2 tables" in executor.notes["KV cache"]
    assert capacity.num_blocks == limit // capacity.block_bytes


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
    ],
)
def test_what_cannot_be_had_is_refused_with_the_flag(tiny_llama, settings, message):
    with pytest.raises(EngineError, match=message):
        start(tiny_llama, **settings)


@pytest.mark.parametrize(
    ("settings", "shares_memory", "tokens"),
    [
        ({}, True, 8192 + 63 * 1024),
        ({"max_num_seqs": 128}, True, 8192 + 127 * 1024),
        ({"max_model_len": 256}, True, 64 * 256),
        ({"max_num_seqs": 1}, True, 8192 + 63 * 1024),
        ({"max_num_seqs": 1, "enable_prefix_caching": False}, True, 8192),
        ({}, False, 64 * 8192),
    ],
)
def test_the_cache_takes_what_its_requests_can_use(
    tmp_path, monkeypatch, settings, shares_memory, tokens
):
    with_free_memory(monkeypatch, 1 << 40)
    if not shares_memory:
        monkeypatch.setattr(CpuDevice, "shares_memory", False)
    folder = save_tiny_llama(tmp_path, max_position_embeddings=8192)
    with closing(start(folder, **settings)) as executor:
        capacity = executor.capacity
    assert capacity.num_blocks * capacity.block_size == tokens + capacity.limits.max_tokens


UNDER_A_LIMIT = """
import resource, sys, psutil, torch
from engine import LLM, SamplingParams

kind, used = {"v": (resource.RLIMIT_AS, "vms"), "d": (resource.RLIMIT_DATA, "data")}[sys.argv[2]]
resource.setrlimit(kind, [getattr(psutil.Process().memory_info(), used) + 2**30] * 2)
with LLM(sys.argv[1], platform="cpu", skip_tokenizer_init=True, max_num_seqs=4096) as llm:
    llm.generate([[5] * 600], SamplingParams(max_tokens=4))
    print(llm.stats().kv_blocks_total)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["v", "d"])
def test_the_cache_stays_within_ulimit(tiny_llama, flag):
    command = [sys.executable, "-c", UNDER_A_LIMIT, tiny_llama, flag]
    assert 2**27 < int(subprocess.check_output(command)) * BLOCK <= 2**29


def test_strict_overcommit_limits_the_free_memory(tmp_path):
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("CommitLimit:   5000 kB\nCommitted_AS:  3000 kB\n")
    for mode, limited in (("0", False), ("2", True)):
        (tmp_path / "proc/sys/vm/overcommit_memory").write_text(f"{mode}\n")
        assert (host_resources(root=tmp_path).free_bytes == 2000 << 10) == limited


def test_a_dtype_that_the_device_lacks_is_refused_with_those_that_it_has(tiny_llama, monkeypatch):
    monkeypatch.setattr(CpuDevice, "dtypes", ("bfloat16", "float32"))
    with pytest.raises(EngineError, match="Use --dtype bfloat16 or --dtype float32"):
        start(tiny_llama, dtype="float16")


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
