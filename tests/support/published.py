"""The values that shape some published models, for what tiny ones hide. None needs its weights."""

import json


def _shape(layers, hidden, inner, heads, kv_heads, vocab, context, **more):
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    keys += " vocab_size max_position_embeddings"
    values = layers, hidden, inner, heads, kv_heads, vocab, context
    return dict(zip(keys.split(), values, strict=True)) | {"torch_dtype": "bfloat16"} | more


def _longrope(**more):
    factors = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    return {"model_type": "phi3", "rope_scaling": factors, "sliding_window": 262_144} | more


_GEMMA = {"model_type": "gemma3_text"}
_GEMMA4 = {"model_type": "gemma4_text", "attention_k_eq_v": True, "sliding_window": 1024}
_GEMMA4 |= {"hidden_size_per_layer_input": 0}
_SCOUT_ROPE = {"rope_type": "llama3", "factor": 16.0, "original_max_position_embeddings": 8192}
_SCOUT_ROPE |= {"high_freq_factor": 1.0, "low_freq_factor": 1.0}
DEEPSEEK_BLOCKS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
}
DEEPSEEK_INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
DEEPSEEK_V4_BLOCKS = DEEPSEEK_INDEXER | {
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_topk": 512,
    "intermediate_size": 2048,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
}
_DEEPSEEK = _shape(61, 7168, 18_432, 128, 128, 129_280, 163_840, **DEEPSEEK_BLOCKS) | {
    "model_type": "deepseek_v3",
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    | {"original_max_position_embeddings": 4096},
}
PUBLISHED = {
    "gemma-3-1b": _shape(26, 1152, 6912, 4, 1, 262_144, 32_768, sliding_window=512, **_GEMMA),
    "gemma-3-27b": _shape(62, 5376, 21_504, 32, 16, 262_208, 131_072, **_GEMMA)
    | {"head_dim": 128, "sliding_window": 1024, "query_pre_attn_scalar": 168},
    "gemma-3n-e2b": _shape(30, 2048, [8192] * 30, 8, 2, 262_400, 32_768)
    | {"model_type": "gemma3n_text", "num_kv_shared_layers": 10},
    "gemma-4-26b-a4b": _shape(30, 2816, 2112, 16, 8, 262_144, 262_144, **_GEMMA4)
    | {"num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128}
    | {"top_k_experts": 8, "moe_intermediate_size": 704},
    "gemma-4-31b": _shape(60, 5376, 21_504, 32, 16, 262_144, 262_144, **_GEMMA4)
    | {"num_global_key_value_heads": 4},
    "gpt-oss-20b": _shape(24, 2880, 2880, 64, 8, 201_088, 131_072)
    | {"model_type": "gpt_oss", "num_local_experts": 32, "num_experts_per_tok": 4},
    "llama-4-scout": _shape(48, 5120, 8192, 40, 8, 202_048, 10_485_760)
    | {"model_type": "llama4_text", "num_local_experts": 16, "intermediate_size_mlp": 16_384}
    | {"rope_theta": 500_000, "rope_scaling": _SCOUT_ROPE},
    "deepseek-v3": _DEEPSEEK,
    "deepseek-v3.2": _DEEPSEEK | DEEPSEEK_INDEXER | {"model_type": "deepseek_v32"},
    "granite-4-h-tiny": _shape(40, 1536, 512, 12, 4, 100_352, 131_072)
    | {"model_type": "granitemoehybrid", "mamba_n_heads": 48, "mamba_d_state": 128}
    | {"num_local_experts": 64, "num_experts_per_tok": 6, "tie_word_embeddings": True}
    | {"layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)]}
    | {"attention_multiplier": 0.0078125},
    "lfm2-1.2b": _shape(16, 2048, 12_288, 32, 8, 65_536, 128_000)
    | {"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "phi-3-mini-128k": _shape(32, 3072, 8192, 32, 32, 32_064, 131_072, **_longrope()),
    "phi-4-mini": _shape(32, 3072, 8192, 24, 8, 200_064, 131_072)
    | _longrope(partial_rotary_factor=0.75, tie_word_embeddings=True),
    "qwen2.5-7b": _shape(28, 3584, 18_944, 28, 4, 152_064, 32_768, model_type="qwen2"),
    "qwen3-30b-a3b": _shape(48, 2048, 6144, 32, 4, 151_936, 40_960, model_type="qwen3_moe")
    | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768},
    "mistral-7b-v0.1": _shape(32, 4096, 14_336, 32, 8, 32_000, 32_768, model_type="mistral"),
    "mamba2-130m": {"model_type": "mamba2", "num_hidden_layers": 24, "hidden_size": 768}
    | {"num_heads": 24, "n_groups": 1, "vocab_size": 50_288, "tie_word_embeddings": True},
}
BILLIONS = dict(
    zip(
        PUBLISHED,
        (
            1.0,
            27,
            4.46,
            25.2,
            30.7,
            20.9,
            108,
            671,
            671,
            6.94,
            1.17,
            3.8,
            3.8,
            7.6,
            30.5,
            7.24,
            0.13,
        ),
        strict=True,
    )
)
"""The parameters of each one's text model."""


def save_config(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name]))
    return folder
