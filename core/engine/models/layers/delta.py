"""Linear attention by the gated delta rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored
from engine.models.layers.block import Block
from engine.models.layers.norm import Norm
from engine.models.layers.projection import as_range, elements, projection, split
from engine.models.layers.recurrent import convolution

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation, Unary


@dataclass(frozen=True)
class GatedDeltaNet:
    """Queries, keys and values are convolved, each head's state follows `Ops.delta_rule`, and its
    result is normalised and gated."""

    name: str
    heads: int
    head_size: int
    key_heads: int
    """Each serves a run of neighbouring heads."""
    key_size: int
    width: int
    """Of the convolution."""
    activation: Activation
    gate: Unary
    eps: float

    # How the checkpoint stores it.
    by_key_head: bool = False
    """Its inputs have two matrices, not four, in which each key head's rows lie together."""
    tiled: bool = False
    """The output matrix takes the first head of every key head, then the second, and so on. Its
    blocks cannot be put in another order, so the heads are. It is named `tiled_out_proj`."""

    def build(self, parts: Parts, hidden: int) -> Block:
        import torch

        name, size, key_size = self.name, self.head_size, self.key_size
        places, own, own_keys = self._share(parts)
        heads, groups, inner = len(own), len(own_keys), len(own) * size
        stored, small = self._inputs(hidden, own, own_keys)
        project, project_gates = parts.linear("qkv", *stored), parts.linear("gates", *small)
        project_gates.matrix.quantize = False
        channels = self._channels(own, own_keys)
        taps = Stored(f"{name}.conv1d.weight", (self._all_channels, 1, self.width), channels)
        convolve = convolution(parts, taps)
        per_head = Stored(f"{name}.dt_bias", (self.heads,), own)
        step_bias = parts.vector("delta", per_head, wide=True)
        logs = replace(per_head, name=f"{name}.A_log", view=_rates)
        rates = parts.vector("delta", logs, wide=True)
        shared_by = heads if self.tiled else groups
        cache = parts.recurrent_state("delta", (heads, size, key_size), shared_by)
        norm = Norm(f"{name}.norm", self.eps).build(parts, size)
        last = f"{name}.{'tiled_' * self.tiled}out_proj"
        last_stored = projection(last, hidden, self.heads * size, columns=elements(places, size))
        out = parts.linear("out", last_stored, row_parallel=True)

        def mix(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops

            def by_head(keys: Tensor) -> Tensor:
                if shared_by > groups:  # The key heads come round again.
                    counts = (min(groups, heads - first) for first in range(0, heads, groups))
                    keys = ops.concat([ops.narrow(keys, 0, count * key_size) for count in counts])
                return ops.reshape(keys, (shared_by, key_size))

            mixed, gate = split(ops, project(rows, x), len(channels), inner)
            mixed = ops.unary(self.activation, convolve(rows, mixed))
            q, k, v = split(ops, mixed, groups * key_size, groups * key_size, inner)
            gates = ops.cast(project_gates(rows, x), torch.float32)
            strengths, step = split(ops, gates, heads, heads)
            step = ops.unary("softplus", ops.binary("add", step, step_bias.value))
            log_decay = ops.reshape(ops.binary("mul", step, rates.value), (heads, 1))
            v, strengths = ops.reshape(v, (heads, size)), ops.unary("sigmoid", strengths)
            y = ops.delta_rule(by_head(q), by_head(k), v, log_decay, strengths, *cache.place)
            y = ops.reshape(norm(rows, y), (inner,))
            return ops.binary("mul", y, ops.unary(self.gate, gate))

        return Block(mix, out)

    def _share(self, parts: Parts) -> tuple[range, Sequence[int], Sequence[int]]:
        """This worker's places among the output matrix's heads, those heads, and their keys'."""
        if not self.tiled:
            own, keys = parts.shard.tensor.heads(self.heads, self.key_heads)
            return own, own, keys
        places, _ = parts.shard.tensor.heads(self.heads, self.heads)
        group = self.heads // self.key_heads
        heads = [place % self.key_heads * group + place // self.key_heads for place in places]
        return places, heads, [head // group for head in heads[: self.key_heads]]

    @property
    def _all_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.head_size

    def _channels(self, own: Sequence[int], own_keys: Sequence[int]) -> Sequence[int]:
        """This worker's queries, keys and values, among all the queries, keys and values."""
        size, keys = self.key_size, self.key_heads * self.key_size
        q, k = (_rows(own_keys, size, start) for start in (0, keys))
        return as_range([*q, *k, *_rows(own, self.head_size, 2 * keys)])

    def _inputs(
        self, hidden: int, own: Sequence[int], own_keys: Sequence[int]
    ) -> tuple[list[Stored], list[Stored]]:
        """What is convolved, and the output's gate; then each head's strength, and its step."""

        def matrix(end: str, outputs: int, rows: Sequence[int]) -> Stored:
            return projection(f"{self.name}.in_proj_{end}", outputs, hidden, rows)

        inner, channels = self.heads * self.head_size, self._channels(own, own_keys)
        gate = _rows(own, self.head_size)
        if not self.by_key_head:
            large = [matrix("qkv", self._all_channels, channels), matrix("z", inner, gate)]
            return large, [matrix(end, self.heads, own) for end in "ba"]
        group = self.heads // self.key_heads
        widths = (self.key_size,) * 2 + (group * self.head_size,) * 2
        large_rows = rows_by_key_head(self.key_heads, widths)
        small_rows = rows_by_key_head(self.key_heads, (group, group))
        wanted = [large_rows[i] for i in (*channels, *(self._all_channels + i for i in gate))]
        pairs = [small_rows[start + head] for start in (0, self.heads) for head in own]
        return [matrix("qkvz", len(large_rows), wanted)], [matrix("ba", len(small_rows), pairs)]


@dataclass(frozen=True)
class KimiDeltaAttention:
    """Like `GatedDeltaNet`, but each element of a key has its own decay. The decays and the
    output's gate come through a bottleneck of one head's size."""

    name: str
    heads: int
    head_size: int
    width: int
    """Of the convolution."""
    activation: Activation
    eps: float

    def build(self, parts: Parts, hidden: int) -> Block:
        import torch

        name, size, whole = self.name, self.head_size, self.heads * self.head_size
        own, _ = parts.shard.tensor.heads(self.heads, self.heads)
        heads, mine = len(own), elements(own, size)
        stored = (projection(f"{name}.{part}_proj", whole, hidden, mine) for part in "qkv")
        project = parts.linear("qkv", *stored)
        taps = (Stored(f"{name}.{n}_conv1d.weight", (whole, 1, self.width), mine) for n in "qkv")
        convolve = convolution(parts, *taps)
        narrow = [projection(f"{name}.{part}_a_proj", size, hidden) for part in "fg"]
        narrow.append(projection(f"{name}.b_proj", self.heads, hidden, own))
        project_gates = parts.linear("gates", *narrow)
        project_gates.matrix.quantize = False
        to_step, to_gate = (
            parts.linear(role, projection(f"{name}.{part}_b_proj", whole, size, mine))
            for role, part in (("step", "f"), ("gate", "g"))
        )
        step_bias = parts.vector("delta", Stored(f"{name}.dt_bias", (whole,), mine), wide=True)
        logs = Stored(f"{name}.A_log", (1, 1, self.heads, 1), own, view=lambda x: _rates(x[0, 0]))
        rates = parts.vector("delta", logs, wide=True)
        cache = parts.recurrent_state("delta", (heads, size, size), heads)
        norm = Norm(f"{name}.o_norm", self.eps).build(parts, size)
        last = projection(f"{name}.o_proj", hidden, whole, columns=mine)
        out = parts.linear("out", last, row_parallel=True)

        def mix(rows: Rows, x: Tensor) -> Tensor:
            ops, wide = rows.ops, torch.float32
            mixed = ops.unary(self.activation, convolve(rows, project(rows, x)))
            q, k, v = (
                ops.reshape(each, (heads, size)) for each in split(ops, mixed, *[len(mine)] * 3)
            )
            step, gate, strengths = split(ops, project_gates(rows, x), size, size, heads)
            step = ops.binary("add", ops.cast(to_step(rows, step), wide), step_bias.value)
            step = ops.reshape(ops.unary("softplus", step), (heads, size))
            log_decay = ops.binary("mul", step, rates.value)
            strengths = ops.unary("sigmoid", ops.cast(strengths, wide))
            y = norm(rows, ops.delta_rule(q, k, v, log_decay, strengths, *cache.place))
            gate = ops.unary("sigmoid", to_gate(rows, gate))
            return ops.binary("mul", ops.reshape(y, (len(mine),)), gate)

        return Block(mix, out)


def _rates(logs: Tensor) -> Tensor:
    return -logs.float().exp()


def rows_by_key_head(key_heads: int, widths: Sequence[int]) -> list[int]:
    """Where the rows of several matrices lie in one that has `widths` of each for a key head."""
    starts, total = (sum(widths[:index]) for index in range(len(widths))), sum(widths)
    return [
        head * total + start + row
        for start, width in zip(starts, widths, strict=True)
        for head in range(key_heads)
        for row in range(width)
    ]


def _rows(heads: Sequence[int], size: int, start: int = 0) -> list[int]:
    return [start + head * size + element for head in heads for element in range(size)]
