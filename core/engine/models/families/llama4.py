"""Llama 4's text model."""

from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.llama import rotating_layers
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.block import BlockSpec
from engine.models.layers.experts import Experts


def llama4(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=500_000,
        attention_chunk_size=8192,
        num_experts_per_tok=1,
    )
    layers, rotates = read.layer_indices(config), rotating_layers(config)
    kinds = {
        "chunked_attention": config.count_or_none("attention_chunk_size"),
        "full_attention": None,
    }
    usual = [f"{'chunked' if rotates[i] else 'full'}_attention" for i in layers]
    chunks = read.layer_types(config, kinds, usual)
    step = config.count("interleave_moe_layer_step", 1)
    sparse = config.indices("moe_layers", layers[step - 1 :: step])
    rope = replace(read_rope(config, read.head_size(config)), interleaved=True)
    # The model normalises after rotating. Before is the same, so long as rotating keeps lengths.
    unit = read.norm(config, None) if config.flag("use_qk_norm", True) else None
    rope = replace(rope, attention_factor=1) if unit else rope
    temperature = config.count("floor_scale", 8192), config.amount("attn_scale", 0.1), 1
    tuned = config.values.get("attn_temperature_tuning", True)  # The first files have a 4 here.

    def feed_forward(i: int) -> BlockSpec:
        name = f"model.layers.{i}.feed_forward"
        if i not in sparse:
            return read.mlp(config, i, name=name, size=config.count("intermediate_size_mlp"))
        shared = read.mlp(config, i, name=f"{name}.shared_expert")
        return Experts(
            f"{name}.experts",
            read.router(config, f"{name}.router", scoring="sigmoid", normalized=False),
            shared.size,
            shared.activation,
            shared,
            weighs_inputs=True,
            matrices=("gate_up_proj", "down_proj"),
            layout="transposed",
        )

    def layer(i: int) -> LayerSpec:
        attention = read.attention(config, i, rope=None, chunk=chunks[i])
        if rotates[i]:
            attention = replace(attention, rope=rope, norms=(unit, unit, None))
        elif tuned:
            attention = replace(attention, temperature=temperature)
        return read.layer(config, i, attention, feed_forward(i))

    return read.decoder(config, layer)
