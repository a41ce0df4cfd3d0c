"""Tiny models of the families whose routers descend from DeepSeek V3's."""

from tests.support.published import DEEPSEEK_BLOCKS, DEEPSEEK_INDEXER

_ROUTED = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
}
_LATENT = _ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
ROUTED_FAMILIES = {
    "nemotron_h": _ROUTED
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "num_hidden_layers": 4,
        "head_dim": 32,
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
    },
    "glm4_moe": _ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _LATENT,
    # With few heads, many keys would score exactly 0, and transformers breaks ties as it likes.
    "glm_moe_dsa": _LATENT
    | {"index_topk": 11, "index_n_heads": 24, "index_head_dim": 32, "first_k_dense_replace": 2}
    | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "minimax_m2": {
        "head_dim": 32,
        "rotary_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
    },
    "lfm2_moe": {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "moe_intermediate_size": 32,
        "num_experts": 8,
    },
    "mimo_v2_flash": _ROUTED
    | {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "sliding_window": 11},
}
"""As in `TINY_FAMILIES`."""
SLOW_FAMILIES = set(ROUTED_FAMILIES) - {"nemotron_h", "glm_moe_dsa"}
UNDER_OTHER_NAMES = ("MiMoForCausalLM", "Step3p5ForCausalLM", "Step3p7FlashForCausalLM")

_SIZES = {"moe_intermediate_size": 768, "n_routed_experts": 16, "num_experts_per_tok": 2}
ROUTED_BLOCKS = {
    "nemotron_h": _SIZES
    | {"hybrid_override_pattern": "ME*-" * 10, "moe_shared_expert_intermediate_size": 512},
    "glm4_moe": _SIZES,
    "glm4_moe_lite": DEEPSEEK_BLOCKS,
    "glm_moe_dsa": DEEPSEEK_BLOCKS | DEEPSEEK_INDEXER,
    "minimax_m2": {"num_local_experts": 16, "num_experts_per_tok": 2},
    "lfm2_moe": _SIZES | {"num_experts": 16, "layer_types": ["conv", "full_attention"] * 20},
    "mimo_v2_flash": _SIZES,
}
"""The keys that a config.json of 40 layers cannot do without."""
OLDER_KEYS = [
    ("nemotron_h", {"layers_block_type": ["mamba", "attention", "moe"], "mamba_d_conv": 3}),
    ("glm4_moe", {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "head_dim": 64}),
    ("glm_moe_dsa", {"index_topk_freq": 4, "index_skip_topk_offset": 3, "num_experts": 32}),
    ("glm_moe_dsa", {"index_topk_pattern": "FSFSS" * 8}),
    ("minimax_m2", {"rotary_dim": 64}),
    ("mimo_v2_flash", {"sliding_window_size": 128, "routed_scaling_factor": None}),
]
