"""Each native family against transformers, through the scheduler and the CPU's kernels."""

import numpy as np
import pytest

from engine import LLM, SamplingParams
from engine.models.families import DECODERS
from engine_attention.reference_attention import ReferenceAttention
from tests.support.families import (
    EACH_FAMILY,
    SIZES,
    TINY_FAMILIES,
    WINDOW,
    assert_matches,
    assert_parity,
    load_eagerly,
    save_tiny,
    tiny_llm,
)
from tests.support.models import load_reference, real_folder
from tests.support.routed_families import UNDER_OTHER_NAMES
from tests.support.texts import english

ODD = {"hidden_size": 72, "intermediate_size": 52}
VARIANTS = {
    "qwen2 with a window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3 with biases, tied": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_moe normalised": ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    "phi3 with a window": ("phi3", {"sliding_window": WINDOW, "rope_parameters": None}),
    "phi3 within its trained length": ("phi3", {"original_max_position_embeddings": 128}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    "mixtral of odd sizes": ("mixtral", ODD | {"sliding_window": WINDOW}),
    "gpt_oss of odd sizes": ("gpt_oss", ODD),
    "llama4 as Maverick": ("llama4_text", ODD | {"use_qk_norm": False, "num_experts_per_tok": 1}),
    "deepseek as Moonlight": (
        "deepseek_v3",
        {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    ),
    "deepseek otherwise": (
        "deepseek_v3",
        {
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
            "kv_lora_rank": 24,
            "rope_parameters": None,
        },
    ),
    "gemma3n unshared": ("gemma3n_text", {"num_kv_shared_layers": 0, "altup_correct_scale": False}),
    "mamba2 otherwise": (
        "mamba2",
        {
            "time_step_limit": (0.01, 0.1),
            "use_bias": True,
            "use_conv_bias": False,
            "conv_kernel": 2,
        },
    ),
    "granite dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "lfm2 as written": ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": False}),
}


@pytest.fixture(scope="module", params=EACH_FAMILY)
def folder(request, tmp_path_factory):
    return save_tiny(request.param, tmp_path_factory.mktemp(request.param))


def tokens(length, seed=0):
    return np.random.default_rng(seed).integers(3, 300, size=length).tolist()


def test_logprobs_match_transformers(folder):
    assert_parity(folder, model_impl="native")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_match_transformers(tmp_path, variant):
    family, config = VARIANTS[variant]
    assert_parity(save_tiny(family, tmp_path, **config), model_impl="native")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3n_text", {"sliding_window": WINDOW + 1}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gpt_oss", {"swiglu_limit": 1.1}),
        ("llama4_text", {"floor_scale": 14}),
        ("deepseek_v3", {"topk_group": 3}),
        ("deepseek_v32", {"index_topk": WINDOW + 1}),
        ("deepseek_v4", {"index_topk": 8}),
        ("deepseek_v4", {"hc_sinkhorn_iters": 2}),
        ("mamba2", {"time_step_limit": [0.0, 0.1]}),
    ],
)
def test_the_check_notices_a_small_difference(tmp_path, family, change):
    reference = load_eagerly(save_tiny(family, tmp_path / "theirs"))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_parity(save_tiny(family, tmp_path / "ours", **change), reference=reference)


def test_every_text_architecture_has_a_tiny_model():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as names

    texts = {name for name in DECODERS if not name.endswith("ForConditionalGeneration")}
    # Those for which transformers has no such class are in test_routed_families.py.
    assert texts - {names[family] for family in TINY_FAMILIES} == set(UNDER_OTHER_NAMES)


@pytest.mark.parametrize(
    "format",
    [
        {"dtype": "bfloat16"},
        pytest.param({"dtype": "float16"}, marks=pytest.mark.slow),
        pytest.param({"dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param({"dtype": "auto", "quantization": "int4"}, marks=pytest.mark.slow),
    ],
    ids=["bfloat16", "float16", "float32", "int4"],
)
def test_it_is_one_recording_whose_bits_do_not_depend_on_the_batch(folder, format):
    prompt, others = tokens(300), [tokens(5 + 23 * i, i + 1) for i in range(5)]
    params = SamplingParams(max_tokens=12, seed=3, ignore_eos=True, logprobs=3)
    with tiny_llm(folder, cpu_threads=1, **format) as llm:
        assert "each step replayed in one native call" in llm.notes["kernels"]
        [alone] = llm.generate([prompt], params)
    with tiny_llm(folder, cpu_threads=2, max_num_batched_tokens=41, **format) as llm:
        crowded = llm.generate([*others[:3], prompt, *others[3:]], params)[3]
        [again] = llm.generate([prompt], params)
    assert again.num_cached_tokens > 0
    assert alone.outputs == crowded.outputs == again.outputs


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {}),
        ("llama4_text", {"no_rope_layer_interval": 99}),
        ("mamba2", {}),
    ],
    ids=["window", "chunk", "state"],
)
def test_kv_use_stops_growing(tmp_path, family, config):
    folder = save_tiny(family, tmp_path, **config)
    settings = {"block_size": 32, "max_num_batched_tokens": 32}
    with tiny_llm(folder, **settings) as llm:
        two_blocks = 2 * llm._model.capacity.block_bytes
    # Were all of it kept, this would take 32 blocks.
    with tiny_llm(folder, kv_cache_memory_bytes=two_blocks, **settings) as llm:
        assert llm.stats().kv_blocks_total == 2
        params = SamplingParams(max_tokens=70, ignore_eos=True, logprobs=1, seed=0)
        [output] = llm.generate([tokens(950)], params)
        assert llm.stats().preemptions == 0
    assert len(output.outputs[0].token_ids) == 70
    assert_matches(output, load_eagerly(folder))


def test_latent_attention_stores_the_latent_alone(tmp_path):
    with tiny_llm(save_tiny("deepseek_v3", tmp_path, kv_lora_rank=48, qk_rope_head_dim=16)) as llm:
        capacity = llm._model.capacity
        floats = capacity.block_bytes / capacity.block_size / SIZES["num_hidden_layers"] / 4
    assert floats == 48 + 16  # The four heads' keys and values would be 224.


def test_layers_that_share_kv_store_none_and_see_only_the_logit_rows(tmp_path, monkeypatch):
    folder, seen = save_tiny("gemma3n_text", tmp_path), []
    with tiny_llm(folder, enforce_eager=True, attention_backend="reference") as llm:
        capacity = llm._model.capacity
        forward = ReferenceAttention.forward

        def counted(self, layer, queries):
            seen.append(len(queries))
            return forward(self, layer, queries)

        monkeypatch.setattr(ReferenceAttention, "forward", counted)
        llm.generate([tokens(90)], SamplingParams(max_tokens=1))
    assert seen == [90, 90, 1, 1]
    layer_bytes = 2 * SIZES["num_key_value_heads"] * TINY_FAMILIES["gemma3n_text"]["head_dim"] * 4
    assert len(capacity.tables) * capacity.block_bytes == 2 * layer_bytes * capacity.block_size


@pytest.mark.slow
def test_gpt2_matches_transformers_with_its_real_weights():
    folder = real_folder("openai-community/gpt2")
    reference = load_reference(folder)
    assert_parity(folder, reference=reference, kv_cache_memory_bytes=128 << 20)
    with LLM(folder, platform="cpu", dtype="float32", kv_cache_memory_bytes=128 << 20) as llm:
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=5, prompt_logprobs=5)
        [output] = llm.generate(english()[:1000], params)
    assert_matches(output, reference)
