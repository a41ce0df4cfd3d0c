"""Gemma 2, 3 and 3n. Multimodal checkpoints leave out every value that is transformers' default."""

from collections.abc import Callable
from dataclasses import fields, replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.altup import AltUpSpec
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.block import BlockSpec, Normed
from engine.models.layers.mlp import ACTIVATIONS
from engine.models.layers.norm import Norm
from engine.models.layers.per_layer_inputs import PerLayerInputs
from engine.models.layers.rope import Rope

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: HfConfig) -> DecoderSpec:
    config = prepared(config).with_defaults(
        max_position_embeddings=8192, final_logit_softcapping=30, attn_logit_softcapping=50
    )
    windows = read.windows(config, lambda i: i % 2 == 0)
    scale = config.number("query_pre_attn_scalar") ** -0.5
    cap = config.number_or_none("attn_logit_softcapping")

    def blocks(i: int) -> tuple[BlockSpec, BlockSpec]:
        attention = read.attention(config, i, scale=scale, window=windows[i], soft_cap=cap)
        return attention, read.mlp(config, i)

    return _decoder(config, blocks, unit_offset=True)


def gemma3(config: HfConfig) -> DecoderSpec:
    config = prepared(config).with_defaults(vocab_size=262_208, max_position_embeddings=131_072)
    config.require("attn_logit_softcapping", None)
    local = local_layers(config, config.count("sliding_window_pattern", 6))
    scale, window = config.number("query_pre_attn_scalar") ** -0.5, config.count("sliding_window")

    def blocks(i: int) -> tuple[BlockSpec, BlockSpec]:
        q, k, _ = read.qk_norms(config, i)
        attention = read.attention(
            config,
            i,
            rope=_rope(config, local[i]),
            norms=(replace(q, unit_offset=True), replace(k, unit_offset=True), None),
            scale=scale,
            window=window if local[i] else None,
        )
        return attention, read.mlp(config, i)

    return _decoder(config, blocks, unit_offset=True)


def gemma3n(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=262_400,
        hidden_size=2048,
        intermediate_size=16_384,
        num_hidden_layers=35,
        num_key_value_heads=2,
        sliding_window=512,
        max_position_embeddings=32_768,
        final_logit_softcapping=30,
    )
    config = prepared(config)
    config.require("altup_active_idx", 0)
    local = local_layers(config, 5)
    count = len(local)
    sources = kv_sources(config, local, 15)
    writers = sources.count(None)
    if isinstance(config.values["intermediate_size"], list):
        sizes = config.each("intermediate_size", count, HfConfig.count)
    else:
        sizes = [config.count("intermediate_size")] * count
    usual = [0.95 if i < 10 < count else 0 for i in range(count)]
    sparsities = config.each("activation_sparsity_pattern", count, HfConfig.amount, usual)
    if max(sparsities) >= 1:
        config.refuse("activation_sparsity_pattern", "each must be below 1")

    def blocks(i: int) -> tuple[BlockSpec, BlockSpec]:
        q, k, _ = read.qk_norms(config, i)
        attention = read.attention(
            config,
            i,
            rope=_rope(config, local[i]),
            norms=(q, k, read.norm(config, None)) if i < writers else (q, None, None),
            shares_kv_of=sources[i],
            scale=1.0,
            window=config.count("sliding_window") if local[i] else None,
        )
        return attention, read.mlp(config, i, size=sizes[i], sparsity=sparsities[i])

    # The published weights have keys and values for the layers that share another's, too.
    unused = tuple(f"model.layers.{i}.self_attn.[kv]_*" for i in range(writers, count))
    spec = replace(_decoder(config, blocks, unit_offset=False), ignored=unused)
    return AltUpSpec(
        **{field.name: getattr(spec, field.name) for field in fields(spec)},
        streams=config.count("altup_num_inputs", 4),
        per_layer_inputs=PerLayerInputs(
            count,
            config.count("hidden_size_per_layer_input", 256),
            config.count("vocab_size_per_layer_input", 262_144),
            spec.final_norm.eps,
        ),
        laurel_rank=config.count("laurel_rank", 64),
        scales_output=config.flag("altup_correct_scale", True),
        last_kv_layer=writers - 1,
        activation=read.activation(config),
        eps=spec.final_norm.eps,
    )


def prepared(config: HfConfig) -> HfConfig:
    """Some also have a hidden_act, which is not the one that they use."""
    config.choice("hidden_activation", ACTIVATIONS, usual := "gelu_pytorch_tanh")
    activation = config.text("hidden_activation") or usual
    return HfConfig({**_DEFAULTS, **config.values, "hidden_act": activation})


def local_layers(config: HfConfig, period: int) -> list[bool]:
    usual = [
        f"{'sliding' if (i + 1) % period else 'full'}_attention" for i in read.layer_indices(config)
    ]
    return read.layer_types(config, {"sliding_attention": True, "full_attention": False}, usual)


def kv_sources(config: HfConfig, local: list[bool], usual: int) -> list[int | None]:
    """For each layer, the one whose keys and values it uses, if it has none of its own."""
    writers = len(local) - config.count("num_kv_shared_layers", usual, least=0)
    last_of_kind = {local[i]: i for i in range(writers)}
    if len(last_of_kind) < len(set(local)):
        config.refuse("num_kv_shared_layers", "each kind of layer needs one that stores keys")
    return [None if i < writers else last_of_kind[kind] for i, kind in enumerate(local)]


def _rope(config: HfConfig, local: bool) -> Rope:
    by_kind = config.nested("rope_parameters")
    if by_kind.values.keys() - {"sliding_attention", "full_attention"}:
        config.refuse("rope_parameters", "it must hold sliding_attention and full_attention")
    if local:
        theta = config.number("rope_local_base_freq", 10_000)
        own = by_kind.section("sliding_attention")
    else:
        theta = config.number("rope_theta", 1e6)
        own = by_kind.section("full_attention") | config.section("rope_scaling")
    changed = {"rope_theta": theta, "rope_scaling": None, "rope_parameters": own}
    return read_rope(HfConfig({**config.values, **changed}), read.head_size(config))


def _decoder(
    config: HfConfig, blocks: Callable[[int], tuple[BlockSpec, BlockSpec]], unit_offset: bool
) -> DecoderSpec:
    """Each block has a norm before it and another after."""

    def norm(name: str) -> Norm:
        return replace(read.norm(config, f"model.{name}"), unit_offset=unit_offset)

    def layer(i: int) -> LayerSpec:
        attention, mlp = blocks(i)
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        a, b, c, d = (norm(f"layers.{i}.{place}_layernorm") for place in places)
        return (a, Normed(attention, b)), (c, Normed(mlp, d))

    return read.decoder(
        config,
        layer,
        embedding_scale=config.count("hidden_size") ** 0.5,
        soft_cap=config.number_or_none("final_logit_softcapping"),
        final_norm=norm("norm"),
        fits_float16=not unit_offset,  # Gemma 2 and 3
    )
