"""Gemma 4: dense, with experts, with per-layer inputs and shared KV, and "unified"."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model
from engine.models.checkpoint.stored import Stored
from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.gemma import kv_sources, local_layers, prepared
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.attention import SelfAttention
from engine.models.layers.block import Block, BlockSpec, Normed
from engine.models.layers.experts import Experts, look_up
from engine.models.layers.norm import Norm, NormLayer
from engine.models.layers.per_layer_inputs import PerLayerGate, PerLayerInputs, WithPerLayerInputs
from engine.models.layers.router import ExpertRouter

if TYPE_CHECKING:
    from torch import Tensor

_ROPES = {
    "sliding_attention": {"rope_theta": 10_000},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(DecoderSpec):
    per_layer_inputs: PerLayerInputs | None
    shares_kv: bool

    def build(self, parts: Parts) -> Model:
        if self.per_layer_inputs or self.shares_kv:
            parts.shard.require_one_stage()
        embedding = self.embedding  # With any images in it, which those inputs are made from too.
        if self.per_layer_inputs:
            embedding = WithPerLayerInputs(embedding, self.per_layer_inputs, self.vocab_size)
        return DecoderSpec.build(replace(self, embedding=embedding), parts)


def gemma4_unified(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    lacking = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4(HfConfig({**config.values, **lacking}))


def gemma4(config: HfConfig) -> DecoderSpec:
    config = prepared(
        config.with_defaults(
            vocab_size=262_144,
            num_hidden_layers=30,
            sliding_window=512,
            max_position_embeddings=131_072,
        )
    )
    if config.get("use_bidirectional_attention") != "vision":  # That leaves text causal.
        config.require("use_bidirectional_attention", None)
    local = [*local_layers(config, 6)[:-1], False]  # The last is full, whatever the file says.
    sources = kv_sources(config, local, 0)
    own_size = config.count("hidden_size_per_layer_input", 256, least=0)
    changes = _layer_changes(config, local)

    def norm(name: str) -> Norm:
        return read.norm(config, f"model.layers.{name}")

    def layer(i: int) -> LayerSpec:
        own = HfConfig({**config.values, **changes[i], "use_bidirectional_attention": None})
        attention = _attention(own, i, local[i], sources[i])
        doubled = sources[i] is not None and config.flag("use_double_wide_mlp", False)
        mlp: BlockSpec = read.mlp(config, i, size=config.count("intermediate_size") << doubled)
        before: Norm | None = norm(f"{i}.pre_feedforward_layernorm")
        if before and config.flag("enable_moe_block", False):
            after = (norm(f"{i}.post_feedforward_layernorm_{n}") for n in (1, 2))
            dense, experts = map(Normed, (mlp, _experts(config, i)), after)
            mlp, before = _Mixture(before, dense, experts), None
        blocks: LayerSpec = (
            (
                norm(f"{i}.input_layernorm"),
                Normed(attention, norm(f"{i}.post_attention_layernorm")),
            ),
            (before, Normed(mlp, norm(f"{i}.post_feedforward_layernorm"))),
        )
        if not own_size:
            return blocks
        gate = PerLayerGate(i, own_size, read.activation(config))
        return *blocks, (None, Normed(gate, norm(f"{i}.post_per_layer_input_norm")))

    spec = read.decoder(
        config,
        layer,
        embedding_scale=config.count("hidden_size") ** 0.5,
        soft_cap=config.number_or_none("final_logit_softcapping"),
        stream_gain="model.layers.{}.layer_scalar",
        # The published weights have keys and values for the layers that share another's, too.
        ignored=tuple(
            f"model.layers.{i}.self_attn.[kv]_*" for i, at in enumerate(sources) if at is not None
        ),
    )
    inputs = None
    if own_size:
        tokens = config.count("vocab_size_per_layer_input", 262_144)
        inputs = PerLayerInputs(spec.num_layers, own_size, tokens, spec.final_norm.eps)
    return Gemma4Spec(
        **{field.name: getattr(spec, field.name) for field in fields(spec)},
        per_layer_inputs=inputs,
        shares_kv=sources[-1] is not None,
    )


def _layer_changes(config: HfConfig, local: list[bool]) -> list[dict[str, int]]:
    """The heads of each layer, where they are not the config's. The first releases have two keys
    for the full layers, and transformers now saves a table."""
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and config.has("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return [{} if slides else full for slides in local]
    table, changes = config.nested("per_layer_config"), list[dict[str, int]]({} for _ in local)
    for key in table.values:
        if not (key.isdecimal() and len(key) < 9 and int(key) < len(local)):
            config.refuse("per_layer_config", f"{key!r:.20} is not the number of a layer")
        own = table.nested(key)
        if unknown := sorted(own.values.keys() - {"head_dim", "num_key_value_heads"}):
            config.refuse("per_layer_config", f"engine has one {unknown[0]} for all layers")
        changes[int(key)] = {name: own.count(name) for name in own.values}
    if any(own != changes[local.index(slides)] for own, slides in zip(changes, local, strict=True)):
        config.refuse("per_layer_config", "layers of one type must have the same heads")
    return changes


def _attention(config: HfConfig, index: int, local: bool, source: int | None) -> SelfAttention:
    kind = "sliding_attention" if local else "full_attention"
    ropes = config.nested("rope_parameters") if config.has("rope_parameters") else HfConfig(_ROPES)
    if not ropes.section(kind):
        config.refuse("rope_parameters", f"it must hold {kind}")
    positions = {"max_position_embeddings": config.count("max_position_embeddings")}
    rope = HfConfig({"rope_parameters": ropes.section(kind), **positions})
    q, k, _ = read.qk_norms(config, index)
    return read.attention(
        config,
        index,
        rope=read_rope(rope, read.head_size(config)),
        norms=(q, k, read.norm(config, None)) if source is None else (q, None, None),
        shares_kv_of=source,
        keys_as_values=config.flag("attention_k_eq_v", False) and not local,
        scale=1.0,
        window=config.count("sliding_window") if local else None,
    )


def _experts(config: HfConfig, index: int) -> Experts:
    name = f"model.layers.{index}"
    chosen = {"num_experts_per_tok": config.count("top_k_experts")}
    plain = read.router(HfConfig({**config.values, **chosen}), f"{name}.router.proj", "num_experts")
    router = _Router(
        **{field.name: getattr(plain, field.name) for field in fields(plain)},
        eps=read.norm(config, None).eps,
        gains=config.flag("per_expert_scale", True),
    )
    older = config.count_or_none("expert_intermediate_size")
    return Experts(
        f"{name}.experts",
        router,
        config.count("moe_intermediate_size", older),
        read.activation(config),
        norm=read.norm(config, f"{name}.pre_feedforward_layernorm_2"),
        matrices=("gate_up_proj", "down_proj"),
    )


@dataclass(frozen=True, kw_only=True)
class _Router(ExpertRouter):
    """It has a norm of its own."""

    eps: float
    gains: bool
    """It has a factor for each expert. In an NVFP4 GGUF file, the experts' scales include it."""

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows, Tensor], tuple[Tensor, Tensor]]:
        route, name, count = super().build(parts, hidden), self.name[: -len("proj")], self.experts
        stored = Stored(f"{name}scale", (hidden,), view=lambda w: w.float() * hidden**-0.5)
        norm = NormLayer(parts.vector("router", stored), self.eps)
        stored = Stored(f"{name}per_expert_scale", (count,), view=lambda w: w.repeat(count, 1))
        gains = parts.vector("router", stored) if self.gains else None

        def routed(rows: Rows, x: Tensor) -> tuple[Tensor, Tensor]:
            ops, (experts, weights) = rows.ops, route(rows, norm(rows, x))
            if gains:
                weights = ops.binary("mul", weights, look_up(ops, gains.value, experts))
            return experts, weights

        return routed


@dataclass(frozen=True)
class _Mixture:
    """A dense MLP beside the experts. Each takes the stream through a norm of its own."""

    dense_norm: Norm
    dense: BlockSpec
    experts: BlockSpec

    def build(self, parts: Parts, hidden: int) -> Block:
        norm = self.dense_norm.build(parts, hidden)
        dense, experts = (each.build(parts, hidden).finish for each in (self.dense, self.experts))
        return Block(None, lambda r, x: r.ops.binary("add", dense(r, norm(r, x)), experts(r, x)))
