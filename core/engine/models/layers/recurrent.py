"""Layers that mix tokens through a state of fixed size."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored, read_floats
from engine.models.formats.block_formats import GROUP
from engine.models.layers.block import Block, Function
from engine.models.layers.projection import as_range, elements, projection, split

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation

_LARGEST = 3.4e38  # of float32. Some configs write 1e308 for infinity.


def convolution(parts: Parts, *pieces: Stored, bias: bool = False) -> Function:
    """Each piece is some channels' taps, stored as [channels, 1, width]."""
    parts.names.update(piece.name for piece in pieces)
    taps = parts.constant(
        "taps", lambda read: read_floats(pieces, read)[:, 0].T.contiguous(), wide=True
    )
    added = parts.vector("taps", *(piece.bias() for piece in pieces)) if bias else None
    channels = sum(piece.result_shape[0] for piece in pieces)
    cache = parts.recurrent_state("conv", (channels, pieces[0].result_shape[2] - 1))

    def convolve(rows: Rows, x: Tensor) -> Tensor:
        x = rows.ops.convolve(x, taps.value, *cache.place)
        return rows.ops.binary("add", x, added.value) if added else x

    return convolve


@dataclass(frozen=True)
class ShortConvolution:
    """A convolution over the last few tokens, with a gate before it and another after."""

    name: str
    width: int
    bias: bool = False

    def build(self, parts: Parts, hidden: int) -> Block:
        name, own = self.name, parts.shard.tensor.of(hidden, GROUP)
        thirds = [third * hidden + i for third in range(3) for i in own]
        stored = projection(f"{name}.in_proj", 3 * hidden, hidden, thirds)
        project = parts.linear("in", stored, bias=self.bias)
        taps = Stored(f"{name}.conv.weight", (hidden, 1, self.width), own)
        convolve = convolution(parts, taps, bias=self.bias)
        stored = projection(f"{name}.out_proj", hidden, hidden, columns=own)

        def mix(rows: Rows, x: Tensor) -> Tensor:
            before, after, x = split(rows.ops, project(rows, x), *[len(own)] * 3)
            return rows.ops.binary("mul", after, convolve(rows, rows.ops.binary("mul", before, x)))

        return Block(mix, parts.linear("out", stored, bias=self.bias, row_parallel=True))


@dataclass(frozen=True)
class Mamba2:
    name: str
    heads: int
    head_size: int
    groups: int
    """Of heads that share B and C, and are normalised together."""
    state_size: int
    width: int
    """Of the convolution."""
    activation: Activation
    eps: float
    bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float]

    def build(self, parts: Parts, hidden: int) -> Block:
        import torch

        name, size, state = self.name, self.head_size, self.state_size
        own, own_groups = parts.shard.tensor.heads(self.heads, self.groups)
        heads, groups, inner = len(own), len(own_groups), self.heads * size
        # The projection gives the gate, what is convolved (x, B and C), and each head's step.
        channels, mine = inner + 2 * self.groups * state, elements(own, size)
        b_and_c = (elements(own_groups, state, inner + i * self.groups * state) for i in (0, 1))
        convolved = [row for rows in (mine, *b_and_c) for row in rows]
        wanted = [*mine, *(inner + i for i in convolved), *elements(own, 1, inner + channels)]
        stored = projection(f"{name}.in_proj", inner + channels + self.heads, hidden, wanted)
        project = parts.linear("in", stored, bias=self.bias)
        taps = Stored(f"{name}.conv1d.weight", (channels, 1, self.width), as_range(convolved))
        convolve = convolution(parts, taps, bias=self.convolution_bias)
        per_head = Stored(f"{name}.dt_bias", (self.heads,), own)
        step_bias = parts.vector("ssm", per_head, wide=True)
        stored = replace(per_head, name=f"{name}.A_log", view=lambda log: -log.float().exp())
        rates = parts.vector("ssm", stored, wide=True)
        stored = replace(per_head, name=f"{name}.D", view=lambda skips: skips[:, None])
        skips = parts.vector("ssm", stored, wide=True)
        cache = parts.recurrent_state("ssm", (heads, size, state), groups)
        norm = self._norm(parts, mine, own_groups)
        stored = projection(f"{name}.out_proj", hidden, inner, columns=mine)
        out = parts.linear("out", stored, bias=self.bias, row_parallel=True)
        shortest, longest = self.step_limits

        def mix(rows: Rows, x: Tensor) -> Tensor:
            ops, wide = rows.ops, torch.float32
            gate, x, step = split(ops, project(rows, x), len(mine), len(convolved), heads)
            x = ops.cast(ops.unary(self.activation, convolve(rows, x)), wide)
            x, b, c = split(ops, x, len(mine), groups * state, groups * state)
            x = ops.reshape(x, (heads, size))
            b, c = ops.reshape(b, (groups, state)), ops.reshape(c, (groups, state))
            step = ops.unary("softplus", ops.binary("add", ops.cast(step, wide), step_bias.value))
            step = ops.binary("max", step, shortest) if shortest else step
            step = ops.binary("min", step, longest) if longest < _LARGEST else step
            decay = ops.unary("exp", ops.binary("mul", step, rates.value))
            stepped = ops.binary("mul", x, ops.reshape(step, (heads, 1)))
            y = ops.scan(stepped, decay, b, c, *cache.place)
            y = ops.reshape(ops.binary("add", y, ops.binary("mul", x, skips.value)), (len(mine),))
            return ops.binary("mul", y, ops.unary("silu", ops.cast(gate, wide)))

        return Block(mix, lambda rows, x: out(rows, norm(rows, x)))

    def _norm(self, parts: Parts, mine: range, groups: range) -> Function:
        """An RMS norm of each group, from float32 to the activations' dtype."""
        import torch

        inner, peers = self.heads * self.head_size, parts.tensor_peers
        weight = parts.vector("norm", Stored(f"{self.name}.norm.weight", (inner,), mine))
        # Where workers outnumber groups, each holds a part of one, and they pool their sums.
        pooled = parts.shard.tensor.size > self.groups
        place = torch.eye(self.groups)[groups.start]
        own = parts.constant("norm", lambda _: place, wide=True) if pooled else None

        def norm(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            x = ops.reshape(x, (len(groups), len(mine) // len(groups)))
            total = ops.reduce("sum", ops.binary("mul", x, x))
            if own:
                spread = ops.binary("mul", ops.concat([total] * self.groups), own.value)
                totals = ops.all_reduce(ops.reshape(spread, (self.groups,)), peers.value)
                total = ops.reshape(ops.reduce("sum", ops.binary("mul", totals, own.value)), (1, 1))
            mean = ops.binary("add", ops.binary("mul", total, self.groups / inner), self.eps)
            x = ops.reshape(ops.binary("mul", x, ops.unary("rsqrt", mean)), (len(mine),))
            return ops.binary("mul", ops.cast(x, ops.dtype), weight.value)

        return norm
