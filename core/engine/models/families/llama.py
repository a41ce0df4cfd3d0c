"""Llama, and the families that differ little from it. Defaults are those of transformers."""

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.experts import Experts


def llama(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    config.require("sliding_window", None)
    return read.decoder(
        config, lambda i: read.layer(config, i, read.attention(config, i), read.mlp(config, i))
    )


def mistral(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    windows = read.windows(config, lambda _: True)

    def layer(i: int) -> LayerSpec:
        attention = read.attention(config, i, window=windows[i])
        return read.layer(config, i, attention, read.mlp(config, i))

    return read.decoder(config, layer)


def mixtral(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=1e6, rms_norm_eps=1e-5
    )
    size, window = config.count("intermediate_size"), config.count_or_none("sliding_window")

    def layer(i: int) -> LayerSpec:
        name, kind = f"model.layers.{i}.block_sparse_moe", read.activation(config)
        router = read.router(config, f"{name}.gate")
        experts = Experts(f"{name}.experts", router, size, kind, matrices=("w1", "w3", "w2"))
        return read.layer(config, i, read.attention(config, i, window=window), experts)

    return read.decoder(config, layer)


def phi3(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = read_rope(config, read.head_size(config), partial=True)
    window = config.count_or_none("sliding_window")

    def layer(i: int) -> LayerSpec:
        attention = read.attention(config, i, rope=rope, window=window, fused="qkv_proj")
        mlp = read.mlp(config, i, matrices=("gate_up_proj", "down_proj"))
        return read.layer(config, i, attention, mlp)

    return read.decoder(config, layer)


def smollm3(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    rotates, slides = rotating_layers(config), config.flag("use_sliding_window", False)
    windows = read.windows(config, lambda i: slides and not rotates[i])
    rope = read_rope(config, read.head_size(config))

    def layer(i: int) -> LayerSpec:
        attention = read.attention(config, i, rope=rope if rotates[i] else None, window=windows[i])
        return read.layer(config, i, attention, read.mlp(config, i))

    return read.decoder(config, layer)


def rotating_layers(config: HfConfig) -> list[int]:
    """1 for each layer that has rotary positions, which is what no_rope_layers holds."""
    every, layers = config.count("no_rope_layer_interval", 4), read.layer_indices(config)
    listed = config.indices("no_rope_layers", [])
    if 0 < len(listed) < len(layers):
        config.refuse("no_rope_layers", f"the model has {len(layers)} layers")
    return listed or [int((i + 1) % every > 0) for i in layers]
