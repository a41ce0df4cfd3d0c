"""Xiaomi's MiMo and MiMo-V2-Flash."""

from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import deepseek, qwen
from engine.models.families import reading as read
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Scaled

_SLIDES = {"full_attention": False, "sliding_attention": True}


def mimo(config: HfConfig) -> DecoderSpec:
    """A Qwen2, with layers that predict further tokens."""
    spec = qwen.qwen2(config)
    return replace(spec, ignored=(*spec.ignored, "model.mtp_layers.*"))


def mimo_v2_flash(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=4,
        head_dim=192,
        max_position_embeddings=131_072,
        rms_norm_eps=config.number("layernorm_epsilon", 1e-5),
        attention_value_scale=0.707,
        partial_rotary_factor=0.334,
    )
    size, values = read.head_size(config), config.count("v_head_dim", 128)
    if values > size:
        config.refuse("v_head_dim", f"it may be at most head_dim, {size}")
    config.require("swa_num_attention_heads", config.count("num_attention_heads"))
    config.require("swa_head_dim", size)
    config.require("swa_v_head_dim", values)
    config.require("add_swa_attention_sink_bias", True)
    config.require("add_full_attention_sink_bias", False)
    config.require("attention_projection_layout", "split")
    layers = read.layer_indices(config)
    usual = [int(i > 0 and i % 6 != 5) for i in layers]
    slides = read.switches(config, "layer_types", _SLIDES, "hybrid_layer_pattern", usual)
    sparse = read.sparse_layers(config, [int(i > 0) for i in layers])
    window = config.count("sliding_window", 129)
    if config.has("sliding_window_size"):  # It leaves out the query's own position.
        window = config.count("sliding_window_size") + 1
    kv_heads = config.count("swa_num_key_value_heads", 2 * config.count("num_key_value_heads"))
    settings = _of_kind(config, "full_attention", config.number("rope_theta", 5e6))
    sliding = _of_kind(config, "sliding_attention", config.number("swa_rope_theta", 10_000))
    sliding = sliding.with_values(num_key_value_heads=kv_heads)

    def layer(i: int) -> LayerSpec:
        own = sliding if slides[i] else settings
        attention = read.attention(
            own,
            i,
            rope=read_rope(own, size, partial=True),
            out_bias=False,
            value_size=values,
            window=window if slides[i] else None,
            sinks=bool(slides[i]),
        )
        mlp = deepseek.experts(config, i, shared=0) if sparse[i] else read.mlp(config, i)
        gain = config.number_or_none("attention_value_scale")
        return read.layer(config, i, Scaled(attention, gain) if gain else attention, mlp)

    renames = ((r"\.attention_sink_bias$", ".sinks"),)
    return read.decoder(config, layer, renames=renames, ignored=("*inv_freq", "model.mtp.*"))


def _of_kind(config: HfConfig, kind: str, theta: float) -> HfConfig:
    """With the rotary settings of one kind of layer."""
    config.require("rope_scaling", None)
    own = config.nested("rope_parameters").section(kind)
    return config.with_values(rope_theta=theta, rope_parameters=own)
