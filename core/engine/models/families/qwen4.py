"""Qwen4: Qwen3.5's layers on several residual streams, with attention to chosen groups of tokens.
Those with experts may also have tables of n-grams."""

from collections.abc import Callable
from dataclasses import fields, replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.decoder.gated_streams import GatedStreamsSpec
from engine.models.families import qwen3_5
from engine.models.families import reading as read
from engine.models.hf_config import HfConfig
from engine.models.layers.attention import SelfAttention
from engine.models.layers.block import BlockSpec
from engine.models.layers.group_indexer import GroupIndexer
from engine.models.layers.ngrams import NgramMemory

_DEFAULTS = qwen3_5.DEFAULTS | {"partial_rotary_factor": 1}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
MOST_HEADS, MOST_ROWS = 256, 1 << 30  # Of all the tables of n-grams, and of one head.


def qwen4(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS, **_INDEXER, indexer_n_heads=16)
    return _decoder(config, lambda i: read.mlp(config, i))


def qwen4_moe(config: HfConfig) -> DecoderSpec:
    return qwen4_exp(config.with_defaults(**_INDEXER, indexer_n_heads=4))


def qwen4_exp(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    normalized = config.flag("norm_topk_prob", True)
    spec = _decoder(config, lambda i: qwen3_5.experts(config, f"model.layers.{i}.mlp", normalized))
    numbers = sorted(set(config.indices("ple_layer_ids", [])))
    if not all(0 < number <= spec.num_layers for number in numbers):
        config.refuse("ple_layer_ids", f"the layers are counted from 1 to {spec.num_layers}")
    memories = {n - 1: _memory(config, n - 1, before) for before, n in enumerate(numbers)}
    return replace(spec, memories=memories, ignored=(*spec.ignored, "*.ngram_heads_*"))


def _decoder(config: HfConfig, feed_forward: Callable[[int], BlockSpec]) -> GatedStreamsSpec:
    attends = qwen3_5.attends(config, "indexed_attention")

    def layer(i: int) -> LayerSpec:
        name = f"model.layers.{i}"
        mixer: BlockSpec
        if attends[i]:
            mixer = _attention(config, f"{name}.self_attn")
        else:
            mixer = qwen3_5.delta_net(config, f"{name}.linear_attn", "sigmoid")
        first, second = (
            qwen3_5.norm(config, f"{name}.{part}_hyper_connection.hc_norm")
            for part in ("attn", "mlp")
        )
        return (first, mixer), (second, feed_forward(i))

    final_norm = qwen3_5.norm(config, "model.hyper_connection_mixer.hc_norm")
    spec = qwen3_5.decoder(config, layer, final_norm)
    return GatedStreamsSpec(
        **{field.name: getattr(spec, field.name) for field in fields(spec)},
        streams=config.count("hc_count", 4, least=2),
        rank=config.count("hc_lowrank", 320),
    )


def _attention(config: HfConfig, name: str) -> SelfAttention:
    attention = qwen3_5.attention(config, name)
    assert attention.rope is not None
    config.require("indexer_kv_heads", 1)
    turned = attention.rope.rotary_dim or attention.head_size
    size = config.count("indexer_head_dim", least=turned)
    group, budget = config.count("indexer_compress_ratio", least=2), config.count("indexer_budget")
    if size % 2:
        config.refuse("indexer_head_dim", "rotary positions need an even head size")
    if budget % group:
        config.refuse("indexer_budget", f"it must be whole groups of {group} tokens")
    name, heads = f"{name}.indexer", config.count("indexer_n_heads")
    q_norm, k_norm = (qwen3_5.norm(config, f"{name}.{part}_layernorm") for part in "qk")
    rope = replace(attention.rope, rotary_dim=turned)
    indexer = GroupIndexer(name, heads, size, group, budget // group, rope, (q_norm, k_norm))
    return replace(attention, indexer=indexer)


def _memory(config: HfConfig, layer: int, before: int) -> NgramMemory:
    """`before` counts the earlier layers that have one."""
    longest, each = config.count("ngram_size", 3, least=2), config.count("heads_per_ngram", 8)
    heads, size = (longest - 1) * each, config.count("ple_embed_dim", config.count("hidden_size"))
    if heads * (before + 1) > MOST_HEADS:
        config.refuse("heads_per_ngram", f"engine takes at most {MOST_HEADS} in all")
    if size % heads:
        config.refuse("ple_embed_dim", f"it must be {heads} equal heads")
    if (least := config.count("ngram_vocab_size_base", 20_000_000)) > MOST_ROWS:
        config.refuse("ngram_vocab_size_base", f"engine takes at most {MOST_ROWS:,} rows")
    end = "ngram_separator" if config.has("ngram_separator") else "eos_token_id"  # A GGUF file's.
    ends = config.indices(end) if isinstance(config.get(end), list) else []
    return NgramMemory(
        f"model.layers.{layer}.ple",
        longest,
        each,
        size // heads,
        (least, before * heads),
        config.count("make_ngram_vocab_size_divisible_by", 128),
        config.count("split_ngram_parts", 512),
        ends[0] if ends else config.count(end, least=0),
        config.count("ple_conv_kernel_size", 4, least=2),
        config.number("rms_norm_eps", 1e-6),
    )
