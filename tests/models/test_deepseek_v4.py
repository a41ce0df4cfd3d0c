"""DeepSeek V4 as it is published: its groups of 4 and 128, its files, and its cache."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineError, SamplingParams
from tests.support.deepseek_v4 import RATIOS, convert, save_published
from tests.support.families import assert_matches, load_eagerly, save_tiny, tiny_llm

pytestmark = pytest.mark.slow

PARAMS = SamplingParams(max_tokens=5, logprobs=3, prompt_logprobs=3, ignore_eos=True, seed=0)


def tokens(length, seed=0):
    return np.random.default_rng(seed).integers(3, 300, size=length).tolist()


def generated(path, length=254, **settings):
    with tiny_llm(path, max_model_len=512, kv_cache_memory_bytes=64 << 20, **settings) as llm:
        return llm.generate([tokens(length)], PARAMS)[0], llm.notes


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp4")
    return folder, save_published(folder, "fp4")


def test_groups_of_the_published_sizes_match_transformers_after_a_prefix_hit(tmp_path):
    folder = save_tiny("deepseek_v4", tmp_path, compress_rates=RATIOS, sliding_window=128)
    reference, shared = load_eagerly(folder), tokens(382)
    with tiny_llm(folder, max_num_batched_tokens=99, kv_cache_memory_bytes=64 << 20) as llm:
        [first] = llm.generate([shared], PARAMS)
        params = SamplingParams(max_tokens=3, logprobs=3, ignore_eos=True, seed=0)
        [second] = llm.generate([shared[:300] + tokens(90, 1)], params)
    assert second.num_cached_tokens == 256
    assert_matches(first, reference)
    assert_matches(second, reference)


def test_guesses_that_end_a_group_leave_nothing_behind(tmp_path):
    folder, prompt = save_tiny("deepseek_v4", tmp_path), [5, 6, 7, 8, 9] * 5
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=1, ignore_eos=True)
    draft = {"model": str(save_tiny("llama", tmp_path / "draft")), "num_speculative_tokens": 5}
    with tiny_llm(folder, speculative_config=draft) as llm:
        [guessed] = llm.generate([prompt], params)
        assert llm.stats().draft_tokens > llm.stats().accepted_tokens
    with tiny_llm(folder, speculative_config={"method": "none"}) as llm:
        assert llm.generate([prompt], params)[0].outputs == guessed.outputs


def test_only_the_compressed_keys_grow_with_the_context(tmp_path):
    with tiny_llm(save_tiny("deepseek_v4", tmp_path, compress_rates=RATIOS)) as llm:
        capacity = llm._model.capacity
    assert capacity.block_size == 128
    assert [table.window for table in capacity.tables].count(None) == 1


@pytest.mark.parametrize(
    ("experts", "kind"), [("fp4", "MXFP4"), ("fp8", "FP8"), ("nvfp4", "NVFP4")]
)
def test_a_published_checkpoint_gives_the_logprobs_of_its_values(
    tmp_path, monkeypatch, experts, kind
):
    reference = save_published(tmp_path, experts)
    output, notes = generated(tmp_path, 6, dtype="auto")
    assert kind in notes["weights"]
    assert "as stored" in notes["weights"]
    assert "each step replayed in one native call" in notes["kernels"]
    assert_matches(output, reference, atol=0.3)  # Its kernels round activations to 8 bits.
    monkeypatch.setattr("engine_cpu.ops.CpuOps.stored_kinds", ())
    assert_matches(generated(tmp_path)[0], reference)


def test_a_gguf_file_gives_the_logprobs_of_its_model(published):
    folder, reference = published
    assert_matches(generated(convert(folder))[0], reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expert_gating_func": 2}, "expert_gating_func 2"),
        ({"swiglu_clamp_shexp": [1.0, 2.0, 1.0]}, "swiglu_clamp_shexp that differ"),
        ({"attention.compress_ratios": [0, 8, 4]}, "compress_ratios.*0, 4 or 128"),
    ],
)
def test_a_gguf_setting_that_is_not_implemented_is_refused_by_name(published, change, message):
    with pytest.raises(EngineError, match=message):
        tiny_llm(convert(published[0], **change))


@pytest.mark.parametrize("value", [8, -1, 0.5])
def test_a_table_that_names_no_expert_is_refused(tmp_path, value):
    path = save_tiny("deepseek_v4", tmp_path) / "model.safetensors"
    tensors, name = load_file(path), "model.layers.0.ffn.gate.tid2eid"
    save_file(tensors | {name: torch.full((300, 3), value)}, path)
    with pytest.raises(EngineError, match=r"tid2eid .* whole numbers from 0 to 7"):
        tiny_llm(tmp_path)


def test_pipeline_stages_hand_on_every_stream(tmp_path):
    folder = save_tiny("deepseek_v4", tmp_path, num_hash_layers=3)
    output, _ = generated(folder, 40, pipeline_parallel_size=2, cpu_threads=2)
    assert_matches(output, load_eagerly(folder))
