"""Qwen2, which is also Qwen2.5, and Qwen3; and the text models of their VL variants."""

from collections.abc import Callable
from typing import Any

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.rope import read_mrope, rope_settings
from engine.models.hf_config import HfConfig
from engine.models.layers.experts import Experts
from engine.models.layers.rope import Rope


def qwen2(config: HfConfig, **changes: Any) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32_768)
    windows = _windows(config, lambda i: i >= config.count("max_window_layers", 28, least=0))

    def layer(i: int) -> LayerSpec:
        attention = read.attention(
            config, i, bias=True, out_bias=False, window=windows[i], **changes
        )
        return read.layer(config, i, attention, read.mlp(config, i))

    return read.decoder(config, layer)


def qwen3(config: HfConfig, **changes: Any) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=32, head_dim=128, max_position_embeddings=32_768
    )
    windows = _windows(config, lambda i: i >= config.count("max_window_layers", 28, least=0))

    def layer(i: int) -> LayerSpec:
        norms = read.qk_norms(config, i)
        attention = read.attention(config, i, norms=norms, window=windows[i], **changes)
        return read.layer(config, i, attention, read.mlp(config, i))

    return read.decoder(config, layer)


def qwen2_vl(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=32_768,
        max_window_layers=80,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
    )
    return qwen2(config, rope=read_mrope(config, read.head_size(config), interleaved=False))


def qwen3_vl(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(head_dim=128, max_position_embeddings=128_000, rope_theta=500_000)
    return qwen3(config, rope=_qwen3_vl_rope(config))


def qwen3_vl_moe(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=16, max_position_embeddings=128_000, rope_theta=500_000
    )
    normalized = HfConfig({**config.values, "norm_topk_prob": True})  # Whatever the file says.
    return qwen3_moe(normalized, rope=_qwen3_vl_rope(config))


def _qwen3_vl_rope(config: HfConfig) -> Rope:
    settings = {"mrope_section": [24, 20, 20], **rope_settings(config).values}
    config = HfConfig({**config.values, "rope_scaling": settings})
    return read_mrope(config, read.head_size(config), interleaved=True)


def qwen3_moe(config: HfConfig, **changes: Any) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4, max_position_embeddings=32_768)
    windows, dense = _windows(config, lambda _: True), config.indices("mlp_only_layers", [])
    key = "num_local_experts" if config.has("num_local_experts") else "num_experts"

    def layer(i: int) -> LayerSpec:
        norms = read.qk_norms(config, i)
        attention = read.attention(config, i, norms=norms, window=windows[i], **changes)
        if i in dense or (i + 1) % config.count("decoder_sparse_step", 1):
            return read.layer(config, i, attention, read.mlp(config, i))
        name, size = f"model.layers.{i}.mlp", config.count("moe_intermediate_size")
        normalized = config.flag("norm_topk_prob", False)
        router = read.router(config, f"{name}.gate", key, normalized=normalized)
        experts = Experts(f"{name}.experts", router, size, read.activation(config))
        return read.layer(config, i, attention, experts)

    return read.decoder(config, layer)


def _windows(config: HfConfig, slides: Callable[[int], bool]) -> list[int | None]:
    config.require("dual_chunk_attention_config", None)
    if not config.flag("use_sliding_window", False):
        return [None] * config.layer_count()
    return read.windows(config.with_defaults(sliding_window=4096), slides)
