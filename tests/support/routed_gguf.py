"""What llama.cpp's converter does for the routed families, beyond what `convert` does for all."""

import re

import torch

ROUTED_ARCHITECTURES = {
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "glm_moe_dsa": "glm-dsa",
    "minimax_m2": "minimax-m2",
    "lfm2_moe": "lfm2moe",
    "nemotron_h": "nemotron_h_moe",
    "mimo_v2_flash": "mimo2",
    "step3p5": "step35",
}
_NAMES = [
    (r"\w+\.(e_score_correction|expert|router)_bias$", "exp_probs_b.bias"),
    (r"^.*layers\.(\d+)\..*(exp_probs_b)", r"blk.\1.\2"),
    (r"^.*layers\.(\d+)\..*attention_sink_bias", r"blk.\1.attn_sinks.weight"),
    (r"^backbone\.(layers\.\d+)\.mixer\.experts", r"model.\1.mlp.experts"),
    (r"^model\.(.*feed_forward\.experts)", r"\1"),
]


def routed_keys(config):
    kinds, ropes = config.get("layer_types") or (), config.get("rope_parameters")
    slides = [kind == "sliding_attention" for kind in kinds]
    match config["model_type"]:
        case "glm4_moe" | "minimax_m2":
            return {"rope.dimension_count": config["head_dim"] // 2}
        case "glm4_moe_lite":
            return {"leading_dense_block_count": 1}
        case "glm_moe_dsa":
            return {"attention.indexer.types": [kind == "full" for kind in config["indexer_types"]]}
        case "lfm2_moe":
            return {"leading_dense_block_count": config["num_dense_layers"]}
        case "nemotron_h":
            kinds, heads = config["layers_block_type"], config["mamba_num_heads"]
            return {
                "block_count": len(kinds),
                "attention.head_count_kv": [2 * (kind == "full_attention") for kind in kinds],
                "ssm.state_size": config["ssm_state_size"],
                "ssm.time_step_rank": heads,
                "ssm.inner_size": heads * config["mamba_head_dim"],
            }
        case "mimo_v2_flash":
            share = ropes["full_attention"]["partial_rotary_factor"]
            return {
                "attention.head_count_kv": [config["num_key_value_heads"] << s for s in slides],
                "attention.value_length": config["v_head_dim"],
                "attention.value_scale": config["attention_value_scale"],
                "rope.dimension_count": int(share * config["head_dim"]),
            }
    other = config["attention_other_setting"]  # Step's, in its makers' keys.
    return {
        "block_count": len(kinds),
        "nextn_predict_layers": config["num_nextn_predict_layers"],
        "attention.head_count": [(config, other)[s]["num_attention_heads"] for s in slides],
        "attention.head_count_kv": [(config, other)[s]["num_attention_groups"] for s in slides],
        "attention.sliding_window_pattern": slides,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": config["rope_theta"][0],
        "rope.freq_base_swa": config["rope_theta"][1],
        "expert_count": config["moe_num_experts"],
        "expert_used_count": config["moe_top_k"],
        "expert_weights_scale": config["moe_router_scaling_factor"],
        "expert_weights_norm": config["norm_expert_weight"],
        "swiglu_clamp_exp": config["swiglu_limits"],
        "swiglu_clamp_shexp": config["swiglu_limits_shared"],
    }


def routed_tensors(config, tensors):
    def rename(name):
        for old, new in _NAMES:
            name = re.sub(old, new, name)
        return name

    tensors = {rename(name): tensor for name, tensor in tensors.items()}
    if config["model_type"] != "step3p5":
        return tensors
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](
        AutoConfig.for_model(**config), layer_type="full_attention"
    )
    plain = config["rope_theta"][0] ** -(torch.arange(len(scaled)) / len(scaled))
    return {
        name: tensor + name.endswith("norm.weight")
        for name, tensor in tensors.items()
        if not name.startswith(("vision_model.", "vit_"))
    } | {"rope_freqs.weight": torch.cat([plain / scaled, torch.ones(len(scaled))])}
