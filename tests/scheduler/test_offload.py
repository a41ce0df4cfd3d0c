"""The host's tier, with real workers."""

import numpy as np
import pytest

from engine import LLM, SamplingParams
from engine.plugin import EngineError, HostResources
from engine.worker.kv import offload
from tests.support.families import VOCAB, save_tiny, tiny_llm

PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2)
SMALL_CACHE = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**18, "max_model_len": 256}


@pytest.mark.parametrize("platform", ["cpu", "xla"])
def test_a_returning_prompt_is_restored_and_not_recomputed(tiny_llama, platform):
    prompt, *others = np.random.default_rng(0).integers(300, size=(4, 240)).tolist()
    settings = SMALL_CACHE | {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    with LLM(tiny_llama, platform=platform, swap_space=0.01, **settings) as llm:
        size = llm._model.capacity.block_size
        assert llm._model.capacity.num_blocks * size < len(others) * len(prompt)
        [fresh], [from_device] = llm.generate(prompt, PARAMS), llm.generate(prompt, PARAMS)
        llm.generate(others, PARAMS)
        assert llm.stats().restored_blocks == 0
        [from_host] = llm.generate(prompt, PARAMS)
        assert llm.stats().restored_blocks == (len(prompt) - 1) // size
        assert from_host.num_cached_tokens == llm.stats().restored_blocks * size
    assert from_host.outputs[0].token_ids == fresh.outputs[0].token_ids
    assert from_host.outputs[0].logprobs == from_device.outputs[0].logprobs


@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("gemma3n_text", False),
        ("granitemoehybrid", False),
        ("deepseek_v32", False),
        ("gemma2", True),
    ],
)
def test_every_kind_of_block_comes_back(tmp_path, family, drafts):
    save_tiny(family, tmp_path)
    prompt, *others = np.random.default_rng(0).integers(3, VOCAB, size=(40, 100)).tolist()
    settings = {"swap_space": 0.1, "kv_cache_memory_bytes": 2**20, "max_model_len": 128}
    settings |= {
        "block_size": 32,
        "speculative_config": {"model": str(tmp_path)} if drafts else None,
    }
    with tiny_llm(tmp_path, **settings) as llm:
        [fresh] = llm.generate(prompt, PARAMS)
        llm.generate(others, SamplingParams(max_tokens=1))
        [restored], stats = llm.generate(prompt, PARAMS), llm.stats()
    size = llm._model.capacity.block_size
    assert restored.num_cached_tokens >= (64 if family == "granitemoehybrid" else 96)
    assert stats.restored_blocks >= 99 // size
    assert restored.outputs[0] == fresh.outputs[0]
    # A model that drafts for itself is always right, unless the draft's KV has been spoilt.
    assert (stats.accepted_tokens > 0, stats.accepted_tokens) == (drafts, stats.draft_tokens)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preempted_requests_come_back_from_the_host(tiny_llama, prefix_caching):
    prompts = np.random.default_rng(0).integers(300, size=(4, 40)).tolist()
    params = SamplingParams(max_tokens=200, seed=0, ignore_eos=True, logprobs=2)
    with tiny_llm(tiny_llama) as llm:
        expected = [output.outputs for output in llm.generate(prompts, params)]
    settings = SMALL_CACHE | {"swap_space": 0.01, "enable_prefix_caching": prefix_caching}
    with tiny_llm(tiny_llama, **settings) as llm:
        assert [output.outputs for output in llm.generate(prompts, params)] == expected
        stats = llm.stats()
    assert stats.restored_blocks > stats.preemptions > stats.cached_tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize("split", ["pipeline_parallel_size", "decode_context_parallel_size"])
def test_it_serves_several_workers_and_their_draft_model(tiny_llama, split):
    prompt, *others = np.random.default_rng(0).integers(300, size=(9, 240)).tolist()
    settings = SMALL_CACHE | {"kv_cache_memory_bytes": 2**19, "swap_space": 0.01, split: 2}
    with LLM(tiny_llama, speculative_config={"model": str(tiny_llama)}, **settings) as llm:
        [fresh] = llm.generate(prompt, PARAMS)
        llm.generate(others, SamplingParams(max_tokens=1))
        [restored], stats = llm.generate(prompt, PARAMS), llm.stats()
    assert restored.outputs[0].token_ids == fresh.outputs[0].token_ids
    assert stats.restored_blocks > 0
    assert stats.accepted_tokens == stats.draft_tokens > 0


@pytest.mark.parametrize("gibibytes", [1e-9, 0.2, 1e308])
def test_a_size_that_cannot_be_had_is_refused(tiny_llama, monkeypatch, gibibytes):
    monkeypatch.setattr(
        offload,
        "host_resources",
        lambda: HostResources(memory_bytes=2**40, free_bytes=2**27, cpu_quota=None),
    )
    with pytest.raises(EngineError, match="--swap-space"):
        LLM(tiny_llama, swap_space=gibibytes, **SMALL_CACHE)
