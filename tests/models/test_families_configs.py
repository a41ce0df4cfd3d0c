"""Families as they are published: older configs, missing keys, other names and spare tensors."""

import copy
import inspect
import json
import math
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine import EngineError
from engine.models.families import DECODERS, gemma, gpt, llama, qwen
from engine.models.registry import architecture, decoder_spec
from tests.support.families import (
    TINY_FAMILIES,
    assert_parity,
    load_eagerly,
    save_tiny,
    tiny_config,
)
from tests.support.published import DEEPSEEK_BLOCKS, DEEPSEEK_INDEXER, DEEPSEEK_V4_BLOCKS
from tests.support.routed_families import OLDER_KEYS, ROUTED_BLOCKS
from tests.support.wrong_values import assert_wrong_values_are_only_refused

SHAPE = {
    "vocab_size": 1000,
    "hidden_size": 4096,
    "intermediate_size": 1024,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
}
EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
NEEDED = {
    "mixtral": EXPERTS,
    **dict.fromkeys(("qwen3_moe", "qwen3_next", "qwen3_5_moe_text"), QWEN_EXPERTS),
    "qwen4_moe_text": QWEN_EXPERTS | {"ple_layer_ids": [2], "eos_token_id": [7, 9]},
    "qwen4_exp_text": QWEN_EXPERTS | {"layer_types": ["linear_attention"] * 40},
    "gpt2": {"n_embd": 4096, "n_head": 32, "n_layer": 40},
    "gpt_oss": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 2048},
    "deepseek_v3": DEEPSEEK_BLOCKS,
    "deepseek_v32": DEEPSEEK_BLOCKS | DEEPSEEK_INDEXER,
    "deepseek_v4": DEEPSEEK_V4_BLOCKS,
    "granitemoehybrid": EXPERTS,
    "kimi_linear": DEEPSEEK_BLOCKS | {"n_routed_experts": None},
    **ROUTED_BLOCKS,
}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
FACTORS = {"short_factor": [1.5] * 48, "long_factor": [4] * 48}
OLDER = [
    ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN, "sliding_window": 32768}),
    ("qwen3", {"use_sliding_window": True, "max_window_layers": 3, "rope_scaling": None}),
    ("deepseek_v4", {"rope_scaling": YARN, "compress_ratios": [0, 4, 128] * 14}),
    ("mistral", {"sliding_window": None, "rope_theta": 1e6}),
    *(
        ("phi3", {"partial_rotary_factor": 0.75, "rope_scaling": FACTORS | {"type": kind}})
        for kind in ("longrope", "su", "yarn")
    ),
    ("gemma2", {"hidden_act": "gelu", "final_logit_softcapping": None}),
    (
        "gemma3_text",
        {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 500.0,
            "sliding_window_pattern": 4,
        },
    ),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    ("gemma4_text", {"global_head_dim": 256, "num_global_key_value_heads": 2}),
    ("llama4_text", {"no_rope_layers": [], "interleave_moe_layer_step": 2}),
    ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    ("mamba2", {"time_step_limit": [0.0, math.inf]}),
    ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 20}),
    ("lfm2", {"full_attn_idxs": [2, 5], "block_ff_dim": 6656, "tie_embedding": False}),
    *OLDER_KEYS,
]


def bare(family, **changes):
    return SHAPE | NEEDED.get(family, {}) | {"model_type": family} | changes


def assert_read_as_transformers_reads(values):
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    assert decoder_spec(values) == decoder_spec(json.loads(settings.to_json_string(use_diff=False)))


@pytest.mark.parametrize(("family", "changes"), [(f, {}) for f in TINY_FAMILIES] + OLDER)
def test_missing_and_older_keys_mean_what_they_do_to_transformers(family, changes):
    assert_read_as_transformers_reads(bare(family, **changes))


@pytest.mark.parametrize(
    "family", ["gemma3_text", "gemma3n_text", "gemma4_text", "gemma4_unified_text"]
)
def test_a_gemma_text_config_may_leave_out_everything(family):
    assert_read_as_transformers_reads({"model_type": family})


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type = 'dynamic'.*yarn"),
        (
            "qwen2",
            {"dual_chunk_attention_config": {"chunk_size": 8}},
            "dual_chunk_attention_config",
        ),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("phi3", {"partial_rotary_factor": 1.5}, "partial_rotary_factor = 1.5"),
        ("phi3", {"rope_scaling": FACTORS | {"type": "longrope"}}, "short_factor.*list of 64"),
        ("mistral", {"layer_types": ["full_attention"]}, "layer_types.*list of 40"),
        ("gemma2", {"layer_types": ["spiral"] * 40}, r"layer_types\[0\] = 'spiral'"),
        ("gemma2", {"hidden_activation": "mish"}, "hidden_activation = 'mish'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters"),
        ("gemma3n_text", {"num_kv_shared_layers": 38}, "num_kv_shared_layers = 38"),
        ("gemma3n_text", {"altup_active_idx": 1}, "altup_active_idx = 1"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 4}}}, "one sliding_window"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 4}}}, "the same heads"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_num_key_heads = 5"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate = False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("mixtral", {"num_experts_per_tok": 17}, "only 16 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ("deepseek_v3", {"n_group": 7}, "n_group = 7"),
        ("deepseek_v32", {"q_lora_rank": None}, "no q_lora_rank"),
        ("deepseek_v4", {"compress_ratios": [2] * 40}, "compress_ratios.*0, 4 or 128"),
        ("deepseek_v4", {"scoring_func": "sigmoid"}, "scoring_func = 'sigmoid'"),
        ("kimi_linear", {"attn_res_block_size": 12}, "attn_res_block_size = 12"),
        ("mamba2", {"n_groups": 3}, "n_groups = 3"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "'alibi'"),
        ("llama", {"num_hidden_layers": 10**9}, "at most 4096 layers"),
    ],
)
def test_a_value_that_is_not_implemented_is_refused_by_name(family, changes, message):
    with pytest.raises(EngineError, match=message):
        decoder_spec(bare(family, **changes))


@pytest.mark.parametrize("family", TINY_FAMILIES)
def test_no_wrong_value_gives_anything_but_a_refusal(family):
    values = tiny_config(family)
    assert_wrong_values_are_only_refused(values, values)


def rewrite(folder, rename=str, spare=(), config=dict):
    path, settings = folder / "model.safetensors", folder / "config.json"
    tensors = {rename(name): tensor for name, tensor in load_file(path).items()}
    save_file(tensors | {name: torch.ones(2) for name in spare}, path)
    settings.write_text(json.dumps(config(json.loads(settings.read_text()))))


def within(name):
    def wrap(text):
        return {"architectures": [name], "text_config": text, "vision_config": {}}

    return wrap


LAYOUTS = {
    "gpt2": {
        "rename": lambda name: name.removeprefix("transformer."),
        "spare": ["h.0.attn.bias", "h.1.attn.masked_bias"],
    },
    "deepseek_v3": {"spare": ["model.layers.2.eh_proj.weight"]},
    "llama4_text": {
        "rename": lambda name: f"language_model.{name}",
        "spare": ["vision_model.class_embedding", "multi_modal_projector.linear_1.weight"],
        "config": within("Llama4ForConditionalGeneration"),
    },
    "gemma3n_text": {
        "rename": lambda name: re.sub(
            r"^model\.(language_model\.)?", "model.language_model.", name
        ),
        "spare": [
            *(f"model.{tower}.weight" for tower in ("vision_tower", "audio_tower", "embed_audio")),
            "model.language_model.layers.3.self_attn.k_proj.weight",
        ],
        "config": within("Gemma3nForConditionalGeneration"),
    },
}


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.slow
def test_the_published_layouts_load(tmp_path, family):
    reference = load_eagerly(save_tiny(family, tmp_path / "plain"))
    rewrite(folder := save_tiny(family, tmp_path / "published"), **LAYOUTS[family])
    assert_parity(folder, reference=reference)


def test_a_config_with_no_architectures_goes_by_its_model_type():
    assert all(architecture({"model_type": family}) in DECODERS for family in TINY_FAMILIES)


def test_a_dense_family_takes_under_60_lines():
    dense = [llama.llama, llama.mistral, llama.phi3, llama.smollm3, qwen.qwen2, qwen.qwen3]
    for family in (*dense, gpt.gpt2, gemma.gemma2, gemma.gemma3):
        assert len(inspect.getsourcelines(family)[0]) < 60
