"""MiniMax-M2, which is also M2.1 to M2.7."""

import math

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.across_heads import JointNorm
from engine.models.layers.experts import Experts


def minimax_m2(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=196_608, rope_theta=5e6
    )
    size, layers = read.head_size(config), config.layer_count()
    # Rounded up, since the size is multiplied by it and rounded down.
    turned = math.nextafter(config.count("rotary_dim", size) / size, math.inf)
    rope = read_rope(config.with_defaults(partial_rotary_factor=turned), size, partial=True)
    for key, only in {
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "sliding_window": None,
    }.items():
        config.require(key, only)
    if set(config.indices("attn_type_list", [])) - {1}:
        config.refuse("attn_type_list", "engine implements only full attention, which is 1")

    def layer(i: int) -> LayerSpec:
        name, eps = f"model.layers.{i}", config.number("rms_norm_eps", 1e-6)
        heads = config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        q, k = (
            JointNorm(f"{name}.self_attn.{part}_norm", eps, heads, kv_heads, part == "k")
            for part in "qk"
        )
        attention = read.attention(config, i, rope=rope, norms=(q, k, None))
        experts = Experts(
            f"{name}.block_sparse_moe.experts",
            read.corrected_router(config, f"{name}.block_sparse_moe.gate"),
            config.count("intermediate_size"),
            read.activation(config),
            matrices=("w1", "w3", "w2"),
        )
        return read.layer(config, i, attention, experts)

    return read.decoder(
        config,
        layer,
        renames=((r"moe\.e_score_correction_bias$", "moe.gate.e_score_correction_bias"),),
        ignored=read.predicting_layers(layers, config.count("num_mtp_modules", 0, least=0)),
    )
