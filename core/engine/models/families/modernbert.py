"""ModernBERT: a decoder's layers, with layer norms and with attention that goes both ways."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.decoder.pooling import Dense, Mode, Pooling
from engine.models.families import reading as read
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.attention import SelfAttention
from engine.models.layers.mlp import ACTIVATIONS, GatedMlp
from engine.models.layers.norm import Norm
from engine.models.layers.rope import Rope
from engine.models.layers.vocabulary import Embedding

if TYPE_CHECKING:
    from torch import Tensor

_MODES: dict[str, Mode] = {"cls": "cls", "mean": "mean"}


def modernbert(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=8192)
    config.require("auto_map", None)  # The model's own code, which may differ in any way.
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden % heads:
        config.refuse("num_attention_heads", f"it must divide the hidden size, {hidden}")
    period, indices = config.count("global_attn_every_n_layers", 3), read.layer_indices(config)
    usual = [f"{'sliding' if i % period else 'full'}_attention" for i in indices]
    local = read.layer_types(config, {"sliding_attention": True, "full_attention": False}, usual)
    window = config.count("local_attention", 128) // 2 + 1
    size, activation = (
        config.count("intermediate_size"),
        config.choice("hidden_activation", ACTIVATIONS, "gelu"),
    )

    def layer(i: int) -> LayerSpec:
        name, rope = f"layers.{i}", _rope(config, local[i], hidden // heads)
        attention = _BothWays(
            *(f"{name}.attn", heads, heads, hidden // heads, rope),
            bias=config.flag("attention_bias", False),
            window=window if local[i] else None,
            fused="Wqkv",
            out="Wo",
        )
        mlp = GatedMlp(
            f"{name}.mlp", size, activation, config.flag("mlp_bias", False), ("Wi", "Wo")
        )
        first = _norm(config, f"{name}.attn_norm") if i else None  # The embedding's serves.
        return (first, attention), (_norm(config, f"{name}.mlp_norm"), mlp)

    words = Embedding("embeddings.tok_embeddings", config.count("vocab_size"))
    return DecoderSpec(
        vocab_size=words.vocab_size,
        hidden_size=hidden,
        num_layers=len(indices),
        context=config.count("max_position_embeddings"),
        dtype=config.dtype() or "float32",
        renames=((r"^model\.", ""),),
        ignored=("head.*", "decoder.*"),  # Those of pre-training.
        embedding=_NormedEmbedding(words, _norm(config, "embeddings.norm")),
        layers=tuple(map(layer, indices)),
        final_norm=_norm(config, "final_norm"),
        head=None,
    )


def classifier(config: HfConfig, hidden: int, labels: int) -> Pooling:
    activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
    first = Dense("head.dense", hidden, hidden, activation, config.flag("classifier_bias", False))
    layers = replace(first, norm=_norm(config, "head.norm")), Dense("classifier", hidden, labels)
    return Pooling((config.choice("classifier_pooling", _MODES, "cls"),), layers)


def _norm(config: HfConfig, name: str) -> Norm:
    eps, bias = config.number("norm_eps", 1e-5), config.flag("norm_bias", False)
    return Norm(name, eps, layer_norm=True, bias=bias)


def _rope(config: HfConfig, local: bool, head_size: int) -> Rope:
    kind, key = ("sliding", "local") if local else ("full", "global")
    theta = config.number("global_rope_theta", 160_000)
    if config.values.get(f"{key}_rope_theta", True) is not None:  # A null means the global one.
        theta = config.number(f"{key}_rope_theta", 10_000 if local else theta)
    own = config.nested("rope_parameters").section(f"{kind}_attention")
    changed = {"rope_theta": theta, "rope_parameters": own | config.section("rope_scaling")}
    return read_rope(HfConfig({**config.values, **changed, "rope_scaling": None}), head_size)


@dataclass(frozen=True)
class _BothWays(SelfAttention):
    def _cache(self, parts: Parts, own: range, own_kv: range) -> LayerCache:
        """One for all the layers of a kind, since none reads what an earlier one wrote."""
        shape, scale = (len(own), len(own_kv), self.head_size), self.head_size**-0.5
        return parts.shared(
            ("encoder", self.window),
            lambda: parts.kv_cache(*shape, scale, kind="encoder", window=self.window),
        )


@dataclass(frozen=True)
class _NormedEmbedding:
    words: Embedding
    norm: Norm

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]:
        words, norm = self.words.build(parts, hidden), self.norm.build(parts, hidden)
        return lambda rows: norm(rows, words(rows))
