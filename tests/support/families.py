"""Tiny random models that transformers writes, and the parity check that each must pass."""

import json
from copy import deepcopy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from engine import LLM, SamplingParams
from engine.scheduler import Scheduler
from tests.support.models import load_reference, reference_logprobs
from tests.support.routed_families import ROUTED_FAMILIES, SLOW_FAMILIES

VOCAB = 300
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = 11  # Small against the prompts and against a block, and no divisor of one.
SWITCH = 42  # longrope's. `assert_parity` has prompts on both sides, and a reply that crosses it.

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
_GEMMA = {"head_dim": 32, "sliding_window": WINDOW}
_GEMMA4 = _GEMMA | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
_ALTERNATING = ["sliding_attention", "full_attention"]
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_parameters": _YARN | {"rope_theta": 1e3, "mscale": 1.0, "mscale_all_dim": 0.7},
}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_QWEN4 = _DELTA | {
    "hc_count": 3,
    "hc_lowrank": 8,
    "indexer_n_heads": 24,  # With few heads, many groups would score exactly 0.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "partial_rotary_factor": 0.5,
}
_NGRAMS = {"ple_layer_ids": [1, 3], "heads_per_ngram": 2, "ngram_vocab_size_base": 50}

TINY_FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0}
        | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
    },
    "mixtral": {"num_local_experts": 4},
    "phi3": {
        "original_max_position_embeddings": SWITCH,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e3,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    },
    "smollm3": _SLIDING | {"no_rope_layer_interval": 2},
    "qwen2": {"rope_parameters": _YARN | {"rope_theta": 1e3}},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "moe_intermediate_size": 32,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "mlp_only_layers": [0],
    },
    "qwen3_next": _DELTA | _QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_EXPERTS,
    "qwen4_text": _QWEN4 | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": _QWEN4
    | _QWEN_EXPERTS
    | _NGRAMS
    | {"split_ngram_parts": 7, "ple_conv_kernel_size": 2},
    "qwen4_exp_text": _QWEN4 | _QWEN_EXPERTS | {"indexer_compress_ratio": 2},
    "gpt2": {"n_inner": 96, "scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": WINDOW,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "rope_parameters": _YARN | {"rope_theta": 1e3, "truncate": False},
    },
    "gemma2": _GEMMA
    | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "query_pre_attn_scalar": 20,
        "layer_types": _ALTERNATING,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
        },
    },
    "gemma3n_text": _GEMMA
    | {
        "head_dim": 16,
        "num_hidden_layers": 4,
        "layer_types": _ALTERNATING * 2,
        "num_kv_shared_layers": 2,
        "intermediate_size": [96, 64, 96, 64],
        "activation_sparsity_pattern": [0.7, 0.0, 0.6, 0.0],
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 8,
        "altup_num_inputs": 3,
        "laurel_rank": 8,
        "final_logit_softcapping": 3.0,
    },
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": _ALTERNATING * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified_text": _GEMMA4
    | {"layer_types": _ALTERNATING, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "llama4_text": {
        "head_dim": 16,
        "attention_chunk_size": WINDOW,
        "no_rope_layer_interval": 2,
        "floor_scale": 13,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 128,
    },
    "deepseek_v3": _DEEPSEEK,
    # With few heads, many keys would score exactly 0, and transformers breaks ties as it likes.
    "deepseek_v32": _DEEPSEEK | {"index_topk": WINDOW, "index_n_heads": 24, "index_head_dim": 32},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "num_hash_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 48,
        "qk_rope_head_dim": 12,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 24,
        "sliding_window": WINDOW,
        "index_topk": 7,
        "index_n_heads": 24,
        "index_head_dim": 32,
        "intermediate_size": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.0,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 3,
        "compress_rope_theta": 1e3,
        "rope_theta": 100.0,
        "rope_parameters": _YARN,
    },
    "kimi_linear": {key: value for key, value in _DEEPSEEK.items() if "lora" in key or "dim" in key}
    | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "moe_intermediate_size": 32,
        "num_experts": 6,
        "num_experts_per_token": 2,
        "linear_attn_config": {
            "full_attn_layers": [2],
            "kda_layers": [1, 3],
            "num_heads": 4,
            "head_dim": 16,
            "short_conv_kernel_size": 3,
        },
    },
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 32},
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 32,
        "num_local_experts": 4,
        "intermediate_size": 32,
        "shared_intermediate_size": 64,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.4,
        "logits_scaling": 0.8,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_multiple_of": 32,
        "conv_bias": True,
    },
    **ROUTED_FAMILIES,
}
"""By transformers' model type: what each adds to `SIZES`."""

_SLOW = {
    *SLOW_FAMILIES,
    "qwen3_next",
    "qwen3_5_text",
    "qwen4_text",
    "qwen4_exp_text",
    "kimi_linear",
}
EACH_FAMILY = [
    pytest.param(name, marks=pytest.mark.slow if name in _SLOW else ()) for name in TINY_FAMILIES
]


def tiny_config(family: str) -> dict:
    """The config.json that `save_tiny` writes."""
    from transformers import AutoConfig

    settings = AutoConfig.for_model(family, **deepcopy(SIZES | TINY_FAMILIES[family]))
    return json.loads(settings.to_json_string())


def save_tiny(family, folder, **config):
    """A tiny float32 model of one of `TINY_FAMILIES`, with 300 tokens and no tokenizer."""
    return save_random(family, folder, **TINY_FAMILIES[family] | config)


def save_random(model_type, folder, **config):
    """The same for any of transformers' model types. `config` is laid over `SIZES`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.random.fork_rng():
        torch.manual_seed(0)
        settings = AutoConfig.for_model(model_type, **deepcopy(SIZES | config))
        model = AutoModelForCausalLM.from_config(settings)
        shake(model)
    model.save_pretrained(folder)
    return Path(folder)


def shake(model):
    """Make every weight matter: norms start at 1, biases at 0 and matrices too small to show."""
    import torch

    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):  # Each token's experts, which all start as the first.
                order = torch.rand(len(tensor), model.config.n_routed_experts).argsort()
                tensor.copy_(order[:, : tensor.shape[1]])
            if not tensor.is_floating_point() or "inv_freq" in name:
                continue
            if name.endswith("A_log"):
                tensor.uniform_(-4, 0)  # Slow decay, so that a state lost long ago still shows.
            elif tensor.dim() < 2:
                tensor += 0.2 * torch.randn_like(tensor)
            else:
                tensor.normal_(std=0.4 if max(tensor.shape[1:]) < 10 else 0.12)


def tiny_llm(folder, **settings):
    usual = {"platform": "cpu", "dtype": "float32", "skip_tokenizer_init": True}
    if "platform" not in settings:
        usual["cpu_threads"] = 1  # More only wait for each other, with a model so small.
    return LLM(str(folder), **usual | {"kv_cache_memory_bytes": 8 << 20} | settings)


def assert_parity(folder, *, reference=None, atol=1e-3, **settings):
    """Check logprobs against transformers' through chunked prefill, decode, batching, a prefix
    hit and preemption. `settings` are `LLM`'s."""
    reference = reference or load_eagerly(folder)
    random = np.random.default_rng(1)

    def prompt(length):
        return random.integers(3, VOCAB, size=length).tolist()

    def run(llm, prompts, new, **params):
        params = SamplingParams(max_tokens=new, seed=0, ignore_eos=True, logprobs=5, **params)
        outputs = llm.generate([{"prompt_token_ids": each} for each in prompts], params)
        for output in outputs:
            assert_matches(output, reference, atol)
        return outputs

    settings = {"block_size": 32, "max_num_batched_tokens": 37, "max_model_len": 128} | settings
    with tiny_llm(folder, **settings) as llm:
        run(llm, [prompt(101), prompt(7), prompt(40)], 4, prompt_logprobs=5)
        run(llm, [shared := prompt(97)], 1)
        [hit] = run(llm, [shared[:96] + prompt(9)], 3)
        assert hit.num_cached_tokens >= 32, "The prefix cache was not used."

        # The first reply needs a new block, which a large recurrent state makes longer.
        size = llm._model.capacity.block_size
        with _blocks_running_out():
            run(llm, [prompt((size if 64 % size else 64) - 5), prompt(26), prompt(27)], 10)
        assert llm.stats().preemptions, "No sequence was preempted."


def _blocks_running_out():
    """Take every free block from the moment that three sequences run until one is preempted. By
    themselves, windowed and recurrent layers need too few for that ever to happen."""
    step, taken = Scheduler.step, []

    def pressed(scheduler):
        pool = scheduler.pool
        if scheduler.counts.preemptions:
            pool.release(taken)
            taken.clear()
        elif len(scheduler.running) == 3 and all(
            s.computed >= s.prompt_len for s in scheduler.running
        ):
            taken.extend(pool.allocate() for _ in range(pool.free))
        return step(scheduler)

    return patch.object(Scheduler, "step", pressed)


def load_eagerly(folder):
    """transformers' plainest code: its faster attentions leave out soft caps and sinks."""
    reference = load_reference(folder)
    reference.set_attn_implementation("eager")
    return reference


def assert_matches(output, reference, atol=1e-3):
    """Every logprob that a request was given is transformers' for the same tokens."""
    [choice] = output.outputs
    tokens, length = output.prompt_token_ids + choice.token_ids, len(output.prompt_token_ids)
    expected = reference_logprobs(reference, tokens)
    # With longrope, a token that is drawn before the switch does not know that one will follow.
    rope = getattr(reference.config, "rope_parameters", None) or {}
    if "long_factor" in rope and length <= (switch := rope["original_max_position_embeddings"]):
        expected[:switch] = reference_logprobs(reference, tokens[:switch])
    prompt = output.prompt_logprobs or [None] * len(output.prompt_token_ids)
    found = [
        (position, token, entry.logprob)
        for position, entries in enumerate(prompt[1:] + choice.logprobs)
        for token, entry in (entries or {}).items()
    ]
    positions, tokens, logprobs = map(list, zip(*found, strict=True))
    np.testing.assert_allclose(logprobs, expected[positions, tokens], rtol=0, atol=atol)
