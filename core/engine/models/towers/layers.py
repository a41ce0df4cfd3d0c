"""The layers of an image encoder, in which every patch sees all the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Function
from engine.models.layers.mlp import ACTIVATIONS
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection, split
from engine.plugin import AttentionSpec

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation

ROPE = "rope"
"""The input that holds each patch's cosines and sines, if the layers rotate."""


class LayerNames(NamedTuple):
    layer: str
    """The prefix of the others, with {} for the layer's number."""
    qkv: tuple[str, ...]
    """One matrix, or three."""
    out: str
    mlp: tuple[str, ...]
    """Up and down, or gate, up and down."""
    before: tuple[str, str]
    """The norms before the attention and before the MLP."""
    after: tuple[str, str] | None = None
    head_norms: tuple[str, str] | None = None
    """Of queries and keys. Values then have one with no weight."""


@dataclass(frozen=True)
class TowerLayers:
    names: LayerNames
    count: int
    hidden: int
    heads: int
    head_size: int
    mlp_size: int
    activation: Activation
    eps: float
    bias: bool
    """Matrices have biases, and norms are layer norms. Else they are RMS norms."""
    rotates: bool = False
    order: Sequence[int] | None = None
    """A head's elements in the order that `Ops.rope` pairs them, if they are stored in another."""
    scale: float | None = None
    clipped: bool = False
    """Each matrix has stored bounds for its input and its result."""

    @classmethod
    def read(cls, config: HfConfig, names: LayerNames, eps: float, **more: Any) -> TowerLayers:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        if hidden % heads and not config.has("head_dim"):
            config.refuse("num_attention_heads", f"it must divide the hidden size, {hidden}")
        config.require("num_channels", 3)
        config.require("num_key_value_heads", heads)
        size, inner = config.count("head_dim", hidden // heads), config.count("intermediate_size")
        if more.get("rotates") and size % 4:
            config.refuse("num_attention_heads", f"two axes cannot share a head of {size} elements")
        activation = config.choice("hidden_act", ACTIVATIONS)
        return cls(names, config.layer_count(), hidden, heads, size, inner, activation, eps, **more)

    def cache(self, parts: Parts) -> LayerCache:
        """One layer of KV serves them all, since none reads what an earlier one wrote."""
        heads, size, dtype = self.heads, self.head_size, parts.dtype
        scale = self.scale or size**-0.5
        spec = AttentionSpec(1, heads, heads, size, scale, dtype, dtype, kind="encoder")
        return LayerCache(spec, parts.local, parts.context_peers)

    def norm(self, parts: Parts, name: str | None, size: int | None = None) -> Function:
        return Norm(name, self.eps, layer_norm=self.bias).build(parts, size or self.hidden)

    def build(self, parts: Parts, cache: LayerCache) -> list[Function]:
        return [self._layer(parts, cache, self.names.layer.format(i)) for i in range(self.count)]

    def _layer(self, parts: Parts, cache: LayerCache, prefix: str) -> Function:
        blocks = self._attention(parts, cache, prefix), self._mlp(parts, prefix)
        before, after = (
            [self.norm(parts, f"{prefix}.{name}") for name in names]
            for names in (self.names.before, self.names.after or ())
        )

        def layer(rows: Rows, x: Tensor) -> Tensor:
            for index, block in enumerate(blocks):
                change = block(rows, before[index](rows, x))
                x = rows.ops.binary("add", after[index](rows, change) if after else change, x)
            return x

        return layer

    def _attention(self, parts: Parts, cache: LayerCache, prefix: str) -> Function:
        names, hidden, size = self.names, self.hidden, self.head_size
        width, order = self.heads * size, self.order or range(size)
        stored = [f"{prefix}.{name}" for name in names.qkv]
        if len(stored) == 1:
            pieces = [projection(stored[0], 3 * width, hidden)]
        else:
            paired = [head * size + element for head in range(self.heads) for element in order]
            wanted = zip(stored, (paired, paired, None), strict=True)
            pieces = [projection(name, width, hidden, own) for name, own in wanted]
        qkv = self._linear(parts, "qkv", *pieces)
        out = self._linear(parts, "out", projection(f"{prefix}.{names.out}", hidden, width))
        norms: list[Function] = []
        if names.head_norms:
            norms += (
                Norm(f"{prefix}.{n}", self.eps).build(parts, size, order) for n in names.head_norms
            )
            norms.append(self.norm(parts, None, size))

        def attention(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            each = split(ops, qkv(rows, x), width, width, width)
            q, k, v = (ops.reshape(part, (self.heads, size)) for part in each)
            if norms:
                q, k, v = (norm(rows, part) for norm, part in zip(norms, (q, k, v), strict=True))
            if self.rotates:
                q = ops.rope_write_kv(q, k, v, rows["positions"], rows[ROPE], *cache.place)
            else:
                ops.write_kv(k, v, *cache.place)
            return out(rows, ops.reshape(cache.attend(ops, q), (width,)))

        return attention

    def _mlp(self, parts: Parts, prefix: str) -> Function:
        hidden, size, kind = self.hidden, self.mlp_size, self.activation
        *first, last = (f"{prefix}.{name}" for name in self.names.mlp)
        up = self._linear(parts, "up", *(projection(name, size, hidden) for name in first))
        down = self._linear(parts, "down", projection(last, hidden, size))
        if len(first) == 2:
            return lambda rows, x: down(rows, rows.ops.gated_act(kind, up(rows, x)))
        return lambda rows, x: down(rows, rows.ops.unary(kind, up(rows, x)))

    def _linear(self, parts: Parts, role: str, *pieces: Stored) -> Function:
        if not self.clipped:
            return parts.linear(role, *pieces, bias=self.bias)
        each = [_clipped(parts, role, piece) for piece in pieces]
        if len(each) == 1:
            return each[0]
        return lambda rows, x: rows.ops.concat([linear(rows, x) for linear in each])


def _clipped(parts: Parts, role: str, matrix: Stored) -> Function:
    linear, name = parts.linear(role, matrix), matrix.name.removesuffix("weight")
    bounds = {
        end: parts.vector(role, Stored(name + end, (), view=lambda value: value.reshape(1)))
        for end in ("input_min", "input_max", "output_min", "output_max")
    }

    def within(rows: Rows, x: Tensor, side: str) -> Tensor:
        x = rows.ops.binary("max", x, bounds[f"{side}_min"].value)
        return rows.ops.binary("min", x, bounds[f"{side}_max"].value)

    return lambda rows, x: within(rows, linear(rows, within(rows, x, "input")), "output")
