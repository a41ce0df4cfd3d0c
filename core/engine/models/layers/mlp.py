"""Dense MLPs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.formats.block_formats import GROUP
from engine.models.layers.block import Block
from engine.models.layers.projection import projection, split

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation, Ops

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
"""By their names in config.json."""


@dataclass(frozen=True)
class GatedMlp:
    name: str
    size: int
    activation: Activation
    bias: bool = False
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """Two names if the first matrix holds both the gate and the up projection."""
    sparsity: float = 0
    """The share of a row's gates that are cut off, were they normally distributed."""
    cap: float | None = None
    cap_first: bool = False
    """Both as in `capped_gated_act`."""

    def build(self, parts: Parts, hidden: int) -> Block:
        size, kind = self.size, self.activation
        own = parts.shard.tensor.of(size, GROUP)
        *first, last = (f"{self.name}.{matrix}" for matrix in self.matrices)
        if len(first) == 1:
            halves = [projection(first[0], 2 * size, hidden, [*own, *(size + i for i in own)])]
        else:
            halves = [projection(name, size, hidden, own) for name in first]
        gate_up = parts.linear("gate_up", *halves, bias=self.bias)
        stored = projection(last, hidden, size, columns=own)
        down = parts.linear("down", stored, bias=self.bias, row_parallel=True)
        if cap := self.cap:
            capped = partial(capped_gated_act, cap=cap, first=self.cap_first)
            return Block(None, lambda r, x: down(r, capped(r.ops, kind, gate_up(r, x))))
        if not self.sparsity:
            return Block(None, lambda r, x: down(r, r.ops.gated_act(kind, gate_up(r, x))))
        import torch

        deviations = NormalDist().inv_cdf(self.sparsity)

        def sparse(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops

            def mean(values: Tensor) -> Tensor:
                total = ops.reduce("sum", values)
                total = ops.all_reduce(total, down.peers.value) if down.peers else total
                return ops.binary("mul", total, 1 / size)

            gate, up = split(ops, gate_up(rows, x), len(own), len(own))
            gate = ops.cast(gate, torch.float32)
            gate = ops.binary("sub", gate, mean(gate))
            spread = ops.unary("sqrt", mean(ops.binary("mul", gate, gate)))
            gate = ops.unary("relu", ops.binary("sub", gate, ops.binary("mul", spread, deviations)))
            return down(rows, ops.binary("mul", ops.unary(kind, ops.cast(gate, x.dtype)), up))

        return Block(None, sparse)


@dataclass(frozen=True)
class Mlp:
    """One with no gate."""

    up: str
    down: str
    size: int
    activation: Activation
    bias: bool = True
    transposed: bool = False
    squared: bool = False
    """Its activation is."""

    def build(self, parts: Parts, hidden: int) -> Block:
        own, kind = parts.shard.tensor.of(self.size, GROUP), self.activation
        stored = projection(self.up, self.size, hidden, own, None, self.transposed)
        up = parts.linear("up", stored, bias=self.bias)
        stored = projection(self.down, hidden, self.size, None, own, self.transposed)
        down = parts.linear("down", stored, bias=self.bias, row_parallel=True)
        return Block(None, lambda r, x: down(r, activate(r.ops, kind, up(r, x), self.squared)))


def activate(ops: Ops, kind: Activation, x: Tensor, squared: bool) -> Tensor:
    x = ops.unary(kind, x)
    return ops.binary("mul", x, x) if squared else x


def capped_gated_act(ops: Ops, kind: Activation, x: Tensor, cap: float, first: bool) -> Tensor:
    """`Ops.gated_act`, but neither of the product's two factors may be larger than `cap`. With
    `first`, the gate is held to that before its activation instead."""
    gate, up = split(ops, ops.binary("min", x, cap) if first else x, *[x.shape[-1] // 2] * 2)
    if first:
        return ops.binary("mul", ops.unary(kind, gate), ops.binary("max", up, -cap))
    up = ops.binary("max", ops.binary("min", up, cap), -cap)
    return ops.binary("mul", ops.binary("min", ops.unary(kind, gate), cap), up)
