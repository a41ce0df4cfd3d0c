"""The layers of an encoder, in which every token sees its whole sequence."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Function
from engine.models.layers.mlp import ACTIVATIONS, Mlp
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection, split
from engine.plugin import AttentionSpec

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation


class LayerNames(NamedTuple):
    layer: str
    """The prefix of the others, with {} for the layer's number."""
    qkv: tuple[str, str, str]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


@dataclass(frozen=True)
class DistanceBias:
    """A learned score for each head and bucket of distances, the same in every layer. Half of the
    32 buckets are for later keys. Of a half, 8 hold one distance each, and the others grow
    geometrically up to `reach`."""

    name: str
    rows: int
    """Of the stored table."""
    reach: int = 128

    def build(self, parts: Parts, heads: int) -> Constant:
        """As `Ops.attend_with_bias` takes it."""
        import torch

        after = torch.arange(-self.reach, self.reach + 1)
        beyond = (after.abs().clamp(min=8) / 8).log() / math.log(self.reach / 8)  # from 0 to 1
        buckets = (after.abs().clamp(max=8) + (8 * beyond).long()).clamp(max=15) + 16 * (after > 0)
        stored = Stored(
            f"{self.name}.weight", (self.rows, heads), view=lambda t: t[buckets].T.contiguous()
        )
        return parts.shared(self, lambda: parts.vector("positions", stored, wide=True))


@dataclass(frozen=True)
class EncoderLayers:
    names: LayerNames
    count: int
    hidden: int
    heads: int
    mlp_size: int
    activation: Activation
    eps: float
    norm_first: bool
    """Each block's input is normalised, and not its sum with the result."""
    distance_bias: DistanceBias | None = None

    @classmethod
    def read(cls, config: HfConfig, names: LayerNames, norm_first: bool) -> EncoderLayers:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        if hidden % heads:
            config.refuse("num_attention_heads", f"it must divide the hidden size, {hidden}")
        count, size = config.layer_count(), config.count("intermediate_size")
        activation, eps = config.choice("hidden_act", ACTIVATIONS), config.number("layer_norm_eps")
        return cls(names, count, hidden, heads, size, activation, eps, norm_first)

    def cache(self, parts: Parts) -> LayerCache:
        """One layer of KV serves them all, since none reads what an earlier one wrote."""
        heads, size, dtype = self.heads, self.hidden // self.heads, parts.dtype
        spec = AttentionSpec(1, heads, heads, size, size**-0.5, dtype, dtype, kind="encoder")
        spec = replace(spec, bias_reach=self.distance_bias.reach if self.distance_bias else None)
        return LayerCache(spec, parts.local, parts.context_peers)

    def norm(self, parts: Parts, name: str) -> Function:
        return Norm(name, self.eps, layer_norm=True).build(parts, self.hidden)

    def build(self, parts: Parts, cache: LayerCache) -> Function:
        parts = replace(parts, linears=[])  # No adapter may change them.
        blocks = [
            block
            for index in range(self.count)
            for block in self._layer(parts, cache, self.names.layer.format(index))
        ]

        def encode(rows: Rows, x: Tensor) -> Tensor:
            for norm, block in blocks:
                if self.norm_first:
                    x = rows.ops.binary("add", block(rows, norm(rows, x)), x)
                else:
                    x = norm(rows, rows.ops.binary("add", block(rows, x), x))
            return x

        return encode

    def _layer(
        self, parts: Parts, cache: LayerCache, prefix: str
    ) -> list[tuple[Function, Function]]:
        names, hidden, shape = self.names, self.hidden, (self.heads, self.hidden // self.heads)
        pieces = (projection(f"{prefix}.{name}", hidden, hidden) for name in names.qkv)
        qkv = parts.linear("qkv", *pieces, bias=True)
        out = parts.linear("out", projection(f"{prefix}.{names.out}", hidden, hidden), bias=True)
        mlp = Mlp(f"{prefix}.{names.up}", f"{prefix}.{names.down}", self.mlp_size, self.activation)
        bias = self.distance_bias.build(parts, self.heads) if self.distance_bias else None

        def attention(rows: Rows, x: Tensor) -> Tensor:
            ops, x = rows.ops, qkv(rows, x)
            q, k, v = (ops.reshape(part, shape) for part in split(ops, x, hidden, hidden, hidden))
            ops.write_kv(k, v, *cache.place)
            x = ops.attend_with_bias(q, bias.value, *cache.place) if bias else cache.attend(ops, q)
            return out(rows, ops.reshape(x, (hidden,)))

        return [
            (self.norm(parts, f"{prefix}.{names.attention_norm}"), attention),
            (self.norm(parts, f"{prefix}.{names.mlp_norm}"), mlp.build(parts, hidden).finish),
        ]
