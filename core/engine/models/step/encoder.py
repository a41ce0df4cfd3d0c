"""The layers of an encoder, in which every token sees its whole sequence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.models.blocks.block import Function
from engine.models.hf_config import HfConfig
from engine.models.parts import Linear, Parts
from engine.models.step.layer_cache import Cache
from engine.models.step.rows import Rows
from engine.models.weights.stored import Stored
from engine.plugin import AttentionSpec

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation

ACTIVATIONS: Mapping[str, Activation] = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "gelu": "gelu",
    "relu": "relu",
}


class LayerNames(NamedTuple):
    layer: str
    """The prefix of the others, with {} for the layer's number."""
    qkv: str
    """With {} for each of `qkv_parts`."""
    qkv_parts: tuple[str, str, str]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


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

    @classmethod
    def read(cls, values: Mapping[str, Any], names: LayerNames, norm_first: bool) -> EncoderLayers:
        config = HfConfig(values)
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        if hidden % heads:
            config.refuse("num_attention_heads", f"it must divide the hidden size, {hidden}")
        count, size = config.count("num_hidden_layers"), config.count("intermediate_size")
        activation, eps = config.choice("hidden_act", ACTIVATIONS), config.number("layer_norm_eps")
        return cls(names, count, hidden, heads, size, activation, eps, norm_first)

    def cache(self, parts: Parts) -> Cache:
        """One layer of KV serves them all, since none reads what an earlier one wrote."""
        heads, size, dtype = self.heads, self.hidden // self.heads, parts.dtype
        spec = AttentionSpec(1, heads, heads, size, size**-0.5, dtype, dtype, kind="encoder")
        return Cache(spec, parts.local, parts.context_peers)

    def norm(self, parts: Parts, name: str) -> Function:
        stored = Stored(f"{name}.weight", (self.hidden,))
        weight, bias = parts.vector("norm", stored), parts.vector("norm", stored.bias())
        return lambda rows, x: rows.ops.layer_norm(x, weight.value, bias.value, self.eps)

    def build(self, parts: Parts, cache: Cache, **packing: Any) -> Function:
        """`packing` are the options of `Parts.matrix`."""
        blocks = [
            block
            for index in range(self.count)
            for block in self._layer(parts, cache, self.names.layer.format(index), packing)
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
        self, parts: Parts, cache: Cache, prefix: str, packing: Mapping[str, Any]
    ) -> list[tuple[Function, Function]]:
        names, hidden, shape = self.names, self.hidden, (self.heads, self.hidden // self.heads)

        def linear(role: str, size: tuple[int, int], *modules: str) -> Linear:
            pieces = [Stored(f"{prefix}.{module}.weight", size) for module in modules]
            return biased_linear(parts, role, *pieces, **packing)

        qkv = linear("qkv", (hidden, hidden), *map(names.qkv.format, names.qkv_parts))
        out = linear("out", (hidden, hidden), names.out)
        up = linear("up", (self.mlp_size, hidden), names.up)
        down = linear("down", (hidden, self.mlp_size), names.down)

        def attention(rows: Rows, x: Tensor) -> Tensor:
            ops, x = rows.ops, qkv(rows, x)
            starts = range(0, 3 * hidden, hidden)
            q, k, v = (ops.reshape(ops.narrow(x, at, at + hidden), shape) for at in starts)
            ops.write_kv(k, v, *cache.place)
            return out(rows, ops.reshape(cache.attend(ops, q), (hidden,)))

        def mlp(rows: Rows, x: Tensor) -> Tensor:
            return down(rows, rows.ops.unary(self.activation, up(rows, x)))

        return [
            (self.norm(parts, f"{prefix}.{names.attention_norm}"), attention),
            (self.norm(parts, f"{prefix}.{names.mlp_norm}"), mlp),
        ]


def biased_linear(parts: Parts, role: str, *pieces: Stored, **packing: Any) -> Linear:
    """It is not listed among `parts.linears`, so it takes no adapter."""
    bias = parts.vector(role, *(piece.bias() for piece in pieces))
    return Linear(parts.matrix(role, *pieces, **packing), bias)
