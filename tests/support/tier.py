"""Tiny random models of the architectures that run on transformers' code."""

from dataclasses import fields

from tests.support.families import TINY_FAMILIES, WINDOW, save_random, save_tiny

TESTED = """
afmoe apertus arcee biogpt bitnet codegen cohere cohere2 cohere2_moe ctrl cwm deepseek_v2 diffllama
dots1 ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon flex_olmo gemma gemma2 glm glm4 glm4_moe
glm4_moe_lite gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe granitemoeshared helium
hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2 jetmoe llama mellum minicpm3 minimax_m2
ministral ministral3 nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phimoe qwen2_moe
seed_oss solar_open stablelm starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905
"""The model types that the parity test runs, and that docs/models.md lists."""
UNTRACED = ("deepseek_v2", "gpt_oss", "jetmoe", "phimoe")

# Each goes to the configs that have it.
_SHRUNK = {
    "head_dim": 16,
    "ffn_dim": 96,
    "word_embed_proj_dim": 64,
    "sliding_window": WINDOW,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "attention_chunk_size": WINDOW,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "moe_num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "shared_intermediate_size": 32,
    "n_shared_experts": 1,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "attn_logit_softcapping": 2.0,
}
_SPECIAL = {
    "codegen": {"rotary_dim": 8},
    "gptj": {"rotary_dim": 8},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e3,
            "factor": 64.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.1,
        }
    },
}


def save_shrunken(model_type, folder, **config):
    """One that has windows gets a windowed layer and a full one."""
    from transformers import CONFIG_MAPPING

    if model_type in TINY_FAMILIES:
        return save_tiny(model_type, folder, **config)
    kind = CONFIG_MAPPING[model_type]
    known = {field.name for field in fields(kind)} | set(kind.attribute_map)
    settings = {key: value for key, value in _SHRUNK.items() if key in known}
    if {"sliding_window", "layer_types"} <= known:
        settings["layer_types"] = ["sliding_attention", "full_attention"]
    if "kv_lora_rank" in known:
        settings["num_key_value_heads"] = 4
    return save_random(model_type, folder, **settings | _SPECIAL.get(model_type, {}) | config)


def make_checks_impossible(monkeypatch, folder):
    """No verdict is stored, and no model shrinks enough for one."""
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr("engine.models.transformers_tier.check._MOST_PARAMETERS", 0)
