"""The families with recurrent layers: Mamba 2, Granite 4 and LFM2."""

import math
from collections.abc import Callable
from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.block import BlockSpec, Scaled
from engine.models.layers.experts import Experts
from engine.models.layers.mlp import GatedMlp
from engine.models.layers.norm import Norm
from engine.models.layers.recurrent import Mamba2, ShortConvolution

_LFM2_MATRICES = "w1", "w3", "w2"


def mamba2(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
        max_position_embeddings=131_072,  # It has no limit of its own, but block tables need one.
        n_groups=8,
        state_size=128,
    )
    config.require("rms_norm", True)
    keys = (
        "num_heads",
        "n_groups",
        "state_size",
        "conv_kernel",
        "expand",
        "use_bias",
        "use_conv_bias",
    )

    def norm(name: str) -> Norm:
        return replace(read.norm(config, name), fp32_residual=config.flag("residual_in_fp32", True))

    def layer(i: int) -> LayerSpec:
        name = f"backbone.layers.{i}"
        return ((norm(f"{name}.norm"), mamba(config, f"{name}.mixer", keys)),)

    return read.decoder(
        config,
        layer,
        "backbone.embeddings",
        final_norm=norm("backbone.norm_f"),
        renames=((r"^backbone\.embedding\.", "backbone.embeddings."),),
    )


def granite_hybrid(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=2048, mamba_n_groups=1, mamba_d_state=256)
    config.require("normalization_function", "rmsnorm")
    kinds = {"mamba": False, "linear_attention": False, "attention": True, "full_attention": True}
    attends = read.layer_types(config, kinds, ["mamba"] * config.layer_count())
    rotates = config.choice("position_embedding_type", {"rope": True, "nope": False}, "nope")
    rope = read_rope(config, read.head_size(config)) if rotates else None
    scale, residual = (config.number(f"{key}_multiplier", 1) for key in ("attention", "residual"))
    ends = ("n_heads", "n_groups", "d_state", "d_conv", "expand", "proj_bias", "conv_bias")
    keys = tuple(f"mamba_{end}" for end in ends)

    def feed_forward(i: int) -> BlockSpec:
        name, size = f"model.layers.{i}", config.count("shared_intermediate_size", 1024)
        matrices = "input_linear", "output_linear"
        shared = read.mlp(config, i, name=f"{name}.shared_mlp", size=size, matrices=matrices)
        if not config.count("num_local_experts", least=0):
            return shared
        name, size = f"{name}.block_sparse_moe", config.count("intermediate_size")
        router = read.router(config, f"{name}.router.layer")
        stacks = tuple(f"{matrix}.weight" for matrix in matrices)
        return Experts(name, router, size, shared.activation, shared, matrices=stacks)

    def layer(i: int) -> LayerSpec:
        mixer: BlockSpec
        if attends[i]:
            mixer = read.attention(config, i, rope=rope, scale=scale)
        else:
            mixer = mamba(config, f"model.layers.{i}.mamba", keys)
        return read.layer(config, i, Scaled(mixer, residual), Scaled(feed_forward(i), residual))

    return read.decoder(
        config,
        layer,
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def lfm2(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(block_ffn_dim_multiplier=1)
    size = config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if multiplier := config.number_or_none("block_ffn_dim_multiplier"):
            unit = config.count("block_multiple_of", 256)
            size = math.ceil(int(multiplier * size) / unit) * unit
    return _lfm2(config, lambda _, name: GatedMlp(name, size, "silu", matrices=_LFM2_MATRICES))


def lfm2_moe(config: HfConfig) -> DecoderSpec:
    def feed_forward(i: int, name: str) -> BlockSpec:
        if i < config.count("num_dense_layers", 2, least=0):
            size = config.count("intermediate_size")
            return GatedMlp(name, size, "silu", matrices=_LFM2_MATRICES)
        router = read.corrected_router(config, f"{name}.gate", "num_experts")
        router = router if config.flag("use_expert_bias", True) else replace(router, groups=None)
        size = config.count("moe_intermediate_size")
        return Experts(f"{name}.experts", router, size, "silu", matrices=_LFM2_MATRICES)

    renames = ((r"\.expert_bias$", ".gate.e_score_correction_bias"),)
    return replace(_lfm2(config, feed_forward), renames=renames)


def _lfm2(config: HfConfig, feed_forward: Callable[[int, str], BlockSpec]) -> DecoderSpec:
    """`feed_forward` takes a layer's index, and the block's name."""
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=128_000,
        rope_theta=1e6,
        rms_norm_eps=config.number("norm_eps", 1e-5),
        tie_word_embeddings=config.flag("tie_embedding", True),
    )
    layers = read.layer_indices(config)
    listed = config.indices("full_attn_idxs", layers)
    usual = ["full_attention" if i in listed else "conv" for i in layers]
    attends = read.layer_types(config, {"full_attention": True, "conv": False}, usual)

    def layer(i: int) -> LayerSpec:
        name = f"model.layers.{i}"
        mixer: BlockSpec
        if attends[i]:
            norms = read.qk_norms(config, i, "layernorm")
            mixer = read.attention(config, i, norms=norms, out="out_proj")
        else:
            width, bias = config.count("conv_L_cache", 3, least=2), config.flag("conv_bias", False)
            mixer = ShortConvolution(f"{name}.conv", width, bias)
        first, second = (read.norm(config, f"{name}.{part}_norm") for part in ("operator", "ffn"))
        return (first, mixer), (second, feed_forward(i, f"{name}.feed_forward"))

    return read.decoder(config, layer, final_norm=read.norm(config, "model.embedding_norm"))


def mamba(config: HfConfig, name: str, keys: tuple[str, ...], size: int | None = None) -> Mamba2:
    """`keys` are the family's own names for the settings. `size` is a head's, if it is given."""
    heads_key, groups_key, state, width, expand, bias, convolution_bias = keys
    heads, groups = config.count(heads_key, 128), config.count(groups_key)
    inner = heads * size if size else config.count(expand, 2) * config.count("hidden_size")
    if inner % heads:
        config.refuse(heads_key, f"it must divide the inner size, {inner}")
    if heads % groups:
        config.refuse(groups_key, f"it must divide the {heads} heads")
    shortest, longest = config.each("time_step_limit", 2, HfConfig.amount, (0, math.inf))
    return Mamba2(
        name,
        heads,
        inner // heads,
        groups,
        config.count(state),
        config.count(width, 4, least=2),
        read.activation(config),
        config.number("rms_norm_eps", 1e-6),
        config.flag(bias, False),
        config.flag(convolution_bias, True),
        (shortest, longest),
    )
