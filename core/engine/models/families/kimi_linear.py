"""Kimi Linear: layers of the delta rule beside latent attention that has no positions."""

from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec
from engine.models.families import deepseek
from engine.models.families import reading as read
from engine.models.hf_config import HfConfig
from engine.models.layers.block import BlockSpec
from engine.models.layers.delta import KimiDeltaAttention

# DeepSeek V3's names for its keys, and their defaults.
_KEYS = {
    "model_max_length": ("max_position_embeddings", 1 << 20),
    "moe_renormalize": ("norm_topk_prob", True),
    "num_expert_group": ("n_group", 1),
    "num_experts": ("n_routed_experts", 256),
    "num_experts_per_token": ("num_experts_per_tok", 8),
    "num_shared_experts": ("n_shared_experts", 1),
}
_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    *((rf"\.w{n}\.", f".{part}_proj.") for n, part in enumerate(("gate", "down", "up"), 1)),
)


def kimi_linear(config: HfConfig) -> DecoderSpec:
    own = {name: config.get(key, config.get(name, usual)) for key, (name, usual) in _KEYS.items()}
    config = HfConfig({**config.values, **own}).with_defaults(
        rms_norm_eps=1e-5, first_k_dense_replace=1, routed_scaling_factor=2.446
    )
    config.require("mla_use_nope", True)
    config.require("moe_router_activation_func", "sigmoid")
    linear = config.nested("linear_attn_config")
    # What Kimi K3 adds.
    config.require("mla_use_output_gate", False)
    config.require("attn_res_block_size", None)
    config.require("routed_expert_hidden_size", None)
    linear.require("gate_lower_bound", None)
    linear.require("use_full_rank_gate", False)

    layers = read.layer_indices(config)
    full = linear.indices("full_attn_layers", [i + 1 for i in layers[4::4]])  # Counted from 1.
    usual = [f"{'full' if i + 1 in full else 'linear'}_attention" for i in layers]
    attends = read.layer_types(config, {"full_attention": True, "linear_attention": False}, usual)

    def mixer(i: int) -> BlockSpec:
        if attends[i]:
            latent = deepseek.latent_attention(config, i)
            return replace(latent, rope=None, scale=(latent.nope_dim + latent.rope_dim) ** -0.5)
        width = config.count("linear_conv_kernel_dim", 4, least=2)
        return KimiDeltaAttention(
            f"model.layers.{i}.self_attn",
            linear.count("num_heads", config.count("linear_num_heads", 32)),
            linear.count("head_dim", config.count("linear_head_dim", 128)),
            linear.count("short_conv_kernel_size", width, least=2),
            read.activation(config),
            config.number("rms_norm_eps"),
        )

    return replace(deepseek.mixture(config, mixer, predicts=False), renames=_RENAMES)
