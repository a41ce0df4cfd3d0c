"""Tiny models that transformers has only together with a vision tower."""

from copy import deepcopy

import torch

from tests.support.families import SIZES, TINY_FAMILIES, WINDOW, shake

_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
STEP = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"} | {
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,  # So each list has a fourth entry.
    "pad_token_id": 1,
    "head_dim": 16,
    "num_attention_groups": 2,
    "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2},
    "layer_types": ["full_attention", "sliding_attention"] * 2,
    "sliding_window": WINDOW,
    "rope_theta": [1e3, 1e2] * 2,
    "partial_rotary_factors": [0.5, 1.0] * 2,
    "rope_scaling": {"rope_type": "llama3", "factor": 2.0, "original_max_position_embeddings": 64}
    | {"low_freq_factor": 1.0, "high_freq_factor": 32.0},
    "moe_layers_enum": "1,2",
    "moe_num_experts": 6,
    "moe_top_k": 2,
    "moe_intermediate_size": 64,
    "share_expert_dim": 32,
    "moe_router_scaling_factor": 3.0,
    "norm_expert_weight": True,
    "swiglu_limits": [0.0, 0.0, 0.7, 0.0],
    "swiglu_limits_shared": [0.0, 0.9, 0.0, 0.0],
}
"""In its makers' keys."""


def save_step(folder, text=STEP):
    return _save("step3p7", folder, text, _TOWER | {"image_size": 56, "mlp_ratio": 2.0})


def save_kimi(folder, text=SIZES | TINY_FAMILIES["deepseek_v3"]):
    tower = _TOWER | {"intermediate_size": 16, "pos_emb_height": 2, "pos_emb_width": 2}
    return _save("kimi_k25", folder, text, tower, tie_word_embeddings=False)


def _save(model_type, folder, text, vision, **outer):
    """Returns the model, to compare with."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    parts = deepcopy({"text_config": text, "vision_config": vision})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **parts, **outer)
        shake(model := AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    return model.eval()
