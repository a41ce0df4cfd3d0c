"""DeepSeek V4. Its tensors keep the names that DeepSeek gives them."""

from dataclasses import fields
from typing import Any

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.decoder.hyper_connections import HyperConnectedSpec
from engine.models.families import reading as read
from engine.models.families.rope import read_rope, rope_settings
from engine.models.hf_config import HfConfig
from engine.models.layers.compressed_attention import (
    CompressedAttention,
    Compressor,
    GroupIndexer,
    TrailingRope,
)
from engine.models.layers.experts import Experts
from engine.models.layers.mlp import GatedMlp
from engine.models.layers.softplus_router import SoftplusRouter

_SLIDING, _SPARSE, _HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
_RATIOS = {_SLIDING: 0, _SPARSE: 4, _HEAVY: 128}  # As compress_ratios lists the kinds of layer.
_LARGEST_GROUP = 1024  # tokens. A page of the cache is whole groups.
_RENAMES = (
    (r"^model\.", ""),  # transformers saves these first four otherwise.
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"^head\.", "lm_head."),
    (r"\.scale$", ".weight_scale_inv"),
)


def deepseek_v4(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=1 << 20)
    config.require("scoring_func", "sqrtsoftplus")
    config.require("topk_method", "noaux_tc")
    for key in ("num_key_value_heads", "n_shared_experts", "norm_topk_prob"):
        config.require(key, 1)
    for key in ("attention_bias", "mlp_bias"):
        config.require(key, False)
    layers, first = read.layer_indices(config), config.count("num_hash_layers", 3, least=0)
    usual, routings = (
        ["hash_moe" if i < first else "moe" for i in layers],
        {"hash_moe": 1, "moe": 0},
    )
    hashed = config.each("mlp_layer_types", len(layers), lambda c, k: c.choice(k, routings), usual)
    kinds = _layer_kinds(config)

    def layer(i: int) -> LayerSpec:
        return (
            (read.norm(config, f"layers.{i}.attn_norm"), _attention(config, i, kinds[i])),
            (read.norm(config, f"layers.{i}.ffn_norm"), _experts(config, i, bool(hashed[i]))),
        )

    unused = (f"layers.{i}.ffn.gate.bias" for i in layers if hashed[i])
    plain = read.decoder(
        config,
        layer,
        table="embed",
        final_norm=read.norm(config, "norm"),
        renames=_RENAMES,
        ignored=("mtp.*", *unused),
    )
    return HyperConnectedSpec(
        **{field.name: getattr(plain, field.name) for field in fields(plain)},
        streams=config.count("hc_mult", 4),
        connections=("layers.{}.hc_attn", "layers.{}.hc_ffn"),
        final_connection="hc_head",
        sinkhorn_iterations=config.count("hc_sinkhorn_iters", 20),
        floor=config.number("hc_eps", 1e-6),
        eps=plain.final_norm.eps,
    )


def _layer_kinds(config: HfConfig) -> list[str]:
    count, by_ratio = config.layer_count(), {ratio: kind for kind, ratio in _RATIOS.items()}
    if config.has("layer_types"):
        return read.layer_types(config, {kind: kind for kind in _RATIOS}, ())
    usual = [4 if i > 1 and i % 2 else 128 for i in range(count)]
    ratios = config.indices("compress_ratios", usual)[:count]  # Those of MTP layers may follow.
    if len(ratios) < count or not set(ratios) <= set(by_ratio):
        config.refuse("compress_ratios", f"it must give each of the {count} layers 0, 4 or 128")
    return [by_ratio[ratio] for ratio in ratios]


def _attention(config: HfConfig, i: int, kind: str) -> CompressedAttention:
    heads, groups = config.count("num_attention_heads"), config.count("o_groups")
    if heads % groups:
        config.refuse("o_groups", f"it must divide the {heads} attention heads")
    rope, compressor, indexer = _rope(config, kind != _SLIDING), None, None
    if kind != _SLIDING:
        older = "compress_rate_csa" if kind == _SPARSE else "compress_rate_hca"
        rates, key = (
            (config, older) if config.has(older) else (config.nested("compress_rates"), kind)
        )
        if (group := rates.count(key, _RATIOS[kind], least=2)) > _LARGEST_GROUP:
            rates.refuse(key, f"engine takes groups of at most {_LARGEST_GROUP} tokens")
        compressor = Compressor(group, overlaps=kind == _SPARSE)
    if kind == _SPARSE:
        size = config.count("index_head_dim", least=rope.size + 1)
        indexer = GroupIndexer(config.count("index_n_heads"), size, config.count("index_topk"))
    return CompressedAttention(
        f"layers.{i}.attn",
        heads,
        config.count("head_dim", least=rope.size + 1),
        config.count("q_lora_rank"),
        config.count("sliding_window"),
        rope,
        groups,
        config.count("o_lora_rank"),
        read.norm(config, None).eps,
        compressor,
        indexer,
    )


def _rope(config: HfConfig, compressed: bool) -> TrailingRope:
    """Layers that compress have a base of their own, and only they are scaled: without the gain
    that YaRN usually brings."""
    head_size, given = config.count("head_dim"), rope_settings(config)
    size = config.count("qk_rope_head_dim", head_size // 8)
    if given.has("main") and given.has("compress"):  # As transformers writes it.
        own = given.section("compress" if compressed else "main")
    elif compressed:
        theta = config.number("compress_rope_theta", 160_000)
        own = {"attention_factor": 1.0, **given.values, "rope_theta": theta}
    else:
        own = {"rope_theta": config.number("rope_theta", 10_000)}
    if share := HfConfig({**given.values, **own}).number_or_none("partial_rotary_factor"):
        size = int(head_size * share)
    if size % 2 or not size:
        config.refuse("qk_rope_head_dim", f"rotary positions need an even size, not {size}")
    context = config.count("max_position_embeddings")
    own = own | {"partial_rotary_factor": 1}
    rope = read_rope(HfConfig({"rope_parameters": own, "max_position_embeddings": context}), size)
    if rope.longrope:
        config.refuse("rope_parameters", "engine does not implement longrope for this model")
    return TrailingRope(rope, size)


def _experts(config: HfConfig, i: int, hashed: bool) -> Experts:
    name, size = f"layers.{i}.ffn", config.count("moe_intermediate_size")
    kind, limit = read.activation(config), config.number("swiglu_limit", 10)
    usual = read.router(config, f"{name}.gate", "n_routed_experts")
    router = SoftplusRouter(
        usual.name,
        usual.experts,
        usual.top_k,
        scale=config.number("routed_scaling_factor", 1.5),
        hashed_tokens=config.count("vocab_size") if hashed else None,
    )
    both: dict[str, Any] = {"matrices": ("w1", "w3", "w2"), "cap": limit, "cap_first": True}
    shared = GatedMlp(f"{name}.shared_experts", size, kind, **both)
    return Experts(f"{name}.experts", router, size, kind, shared, **both)
