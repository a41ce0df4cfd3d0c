"""The config keys and tensor names that most families have in common. Each changes what differs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.attention import SelfAttention
from engine.models.layers.block import BlockSpec
from engine.models.layers.mlp import ACTIVATIONS, GatedMlp
from engine.models.layers.norm import Norm
from engine.models.layers.router import ExpertRouter
from engine.models.layers.vocabulary import Embedding, Head

if TYPE_CHECKING:
    from engine.plugin import Activation

T = TypeVar("T")

InnerDecoder = Callable[[Mapping[str, Any], str], DecoderSpec]
"""Reads a config as that of the named decoder, for a model that is built around one."""


def activation(config: HfConfig) -> Activation:
    return config.choice("hidden_act", ACTIVATIONS, "silu")


def layer_indices(config: HfConfig) -> range:
    return range(config.layer_count())


def layer_types(config: HfConfig, meanings: Mapping[str, T], default: Sequence[str]) -> list[T]:
    count = config.layer_count()
    return config.each("layer_types", count, lambda item, key: item.choice(key, meanings), default)


def windows(config: HfConfig, slides: Callable[[int], object]) -> list[int | None]:
    """Each layer's. `slides` says which have one if layer_types does not."""
    kinds = {"full_attention": None, "sliding_attention": config.count_or_none("sliding_window")}
    usual = [f"{'sliding' if slides(i) else 'full'}_attention" for i in layer_indices(config)]
    return layer_types(config, kinds, usual)


def norm(config: HfConfig, name: str | None) -> Norm:
    return Norm(name, config.number("rms_norm_eps", 1e-6))


def attention(config: HfConfig, index: int, **changes: Any) -> SelfAttention:
    heads = config.count("num_attention_heads")
    kv_heads, size = config.count("num_key_value_heads", heads), head_size(config)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    config.require("rope_interleaved", False)
    config.require("is_causal", True)
    config.require("use_bidirectional_attention", False)
    rope = changes.pop("rope") if "rope" in changes else read_rope(config, size)
    name, bias = f"model.layers.{index}.self_attn", config.flag("attention_bias", False)
    return replace(SelfAttention(name, heads, kv_heads, size, rope, bias), **changes)


def head_size(config: HfConfig) -> int:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return config.count("head_dim", hidden // heads)


def qk_norms(config: HfConfig, index: int, suffix: str = "norm") -> tuple[Norm, Norm, None]:
    q, k = (norm(config, f"model.layers.{index}.self_attn.{part}_{suffix}") for part in "qk")
    return q, k, None


def mlp(config: HfConfig, index: int, **changes: Any) -> GatedMlp:
    size = changes.pop("size", None) or config.count("intermediate_size")
    bias = config.flag("mlp_bias", False)
    return replace(GatedMlp(f"model.layers.{index}.mlp", size, activation(config), bias), **changes)


def router(
    config: HfConfig, name: str, key: str = "num_local_experts", **changes: Any
) -> ExpertRouter:
    """`key` gives the number of experts."""
    experts, top_k = config.count(key), config.count("num_experts_per_tok")
    if top_k > experts:
        config.refuse("num_experts_per_tok", f"there are only {experts} experts")
    wide = config.get("router_dtype") == "float32"  # As llama.cpp routes a GGUF file.
    return ExpertRouter(name, experts, top_k, **{"wide": wide} | changes)


def corrected_router(config: HfConfig, name: str, key: str = "num_local_experts") -> ExpertRouter:
    """DeepSeek V3's: sigmoid scores, with a learned correction for the choice alone."""
    groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
    made = router(
        config,
        name,
        key,
        scoring="sigmoid",
        normalized=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
        groups=(groups, kept),
        wide=True,
    )
    each, rest = divmod(made.experts, groups)
    if rest or each < 2:
        config.refuse("n_group", f"the {made.experts} experts must make equal groups of 2 or more")
    if kept > groups or kept * each < made.top_k:
        config.refuse("topk_group", f"it must pick {made.top_k} experts from {groups} groups")
    return made


def switches(
    config: HfConfig, key: str, meanings: Mapping[str, int], older: str, usual: Sequence[int]
) -> list[int]:
    """0 or 1 for each layer. `key` lists words for them, and `older` the numbers."""
    count = config.layer_count()
    if config.has(key):
        return config.each(key, count, lambda item, name: int(item.choice(name, meanings)))
    if not isinstance(config.get(older), list):
        config.require(older, 1)
        return list(usual)
    return config.each(older, count, lambda item, name: min(item.count(name, least=0), 1))


def sparse_layers(config: HfConfig, usual: Sequence[int]) -> list[int]:
    """1 for each layer that has experts."""
    return switches(config, "mlp_layer_types", {"dense": 0, "sparse": 1}, "moe_layer_freq", usual)


def predicting_layers(layers: int, extra: int) -> tuple[str, ...]:
    """For `ModelSpec.ignored`: the layers after the model's own, which predict further tokens."""
    return "*inv_freq", *(f"model.layers.{layers + i}.*" for i in range(min(extra, 64)))


def layer(config: HfConfig, index: int, mixer: BlockSpec, feed_forward: BlockSpec) -> LayerSpec:
    return (
        (norm(config, f"model.layers.{index}.input_layernorm"), mixer),
        (norm(config, f"model.layers.{index}.post_attention_layernorm"), feed_forward),
    )


def decoder(
    config: HfConfig,
    layer_at: Callable[[int], LayerSpec],
    table: str = "model.embed_tokens",
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    **changes: Any,
) -> DecoderSpec:
    """`table` is the embedding's name."""
    vocab_size, tied = config.count("vocab_size"), config.flag("tie_word_embeddings", False)
    layers = tuple(map(layer_at, layer_indices(config)))
    spec = DecoderSpec(
        vocab_size=vocab_size,
        hidden_size=config.count("hidden_size"),
        num_layers=len(layers),
        context=config.count("max_position_embeddings"),
        dtype=config.dtype(),
        tied=(f"{table}.weight", "lm_head.weight") if tied else None,
        ignored=("*inv_freq",),  # Old checkpoints store RoPE's frequencies.
        embedding=Embedding(table, vocab_size, embedding_scale),
        layers=layers,
        final_norm=norm(config, "model.norm"),
        head=Head(table if tied else "lm_head", vocab_size, logit_scale, soft_cap),
    )
    return replace(spec, **changes)
