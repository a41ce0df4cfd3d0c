"""A mixture of experts. A worker holds its share of each, as of a dense MLP, or some of them whole.

Either way every worker sees every token, and their results are added up.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Literal

from engine.models.builder.parts import Constant, Matrix, Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored, flatten, flatten_transposed
from engine.models.formats.block_formats import GROUP
from engine.models.layers.block import Block, BlockSpec, Function
from engine.models.layers.mlp import activate, capped_gated_act
from engine.models.layers.norm import Norm
from engine.models.layers.projection import (
    as_range,
    padded,
    padding,
    projection,
    split,
    trim,
)
from engine.models.layers.router import ExpertRouter

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation, Ops

_SEPARATE, _STACKS = ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Latent:
    """Two matrices, between which the experts work on narrower vectors. Every worker has both."""

    enter: str
    leave: str
    size: int
    bias: bool = False

    def build(self, parts: Parts, hidden: int) -> tuple[Function, Function]:
        return (
            parts.linear("latent", projection(self.enter, self.size, hidden), bias=self.bias),
            parts.linear("latent_out", projection(self.leave, hidden, self.size), bias=self.bias),
        )


@dataclass(frozen=True)
class Experts:
    name: str
    router: ExpertRouter
    size: int
    activation: Activation
    shared: BlockSpec | None = None
    """An expert that every token uses."""
    bias: bool = False
    clamped: tuple[float, float] | None = None
    """(a, limit), in place of `activation`: gate * sigmoid(a * gate) * (up + 1), of values that
    are held within the limit."""
    cap: float | None = None
    cap_first: bool = False
    """Both as in `capped_gated_act`."""
    gated: bool = True
    """Without a gate, an expert has only two matrices."""
    squared: bool = False
    """The activation of an expert with no gate is."""
    latent: Latent | None = None
    weighs_inputs: bool = False
    """The router's weights multiply what goes into the experts, not what comes out."""
    norm: Norm | None = None
    """Of the experts' input, but not the router's."""

    # How the checkpoint stores it.
    matrices: tuple[str, ...] = _SEPARATE
    """Each expert's three; or two tensors that hold all the experts: gate and up, and down."""
    layout: Literal["plain", "transposed", "interleaved", "apart"] = "plain"
    """Of the two. Interleaved ones are transposed, and the gate's outputs alternate with up's.
    Apart, they are three: the gates have a tensor of their own."""

    def build(self, parts: Parts, hidden: int) -> Block:
        return self._as_stored(parts.stored, hidden)._build(parts, hidden)

    def _as_stored(self, names: Mapping[str, object], hidden: int) -> Experts:
        """Quantisers take stacks apart, and transformers can save a model either way."""
        if (
            self.matrices == _STACKS
            and not self.bias
            and f"{self.name}.0.down_proj.weight" in names
        ):
            return replace(self, matrices=_SEPARATE)
        if len(self.matrices) == 3 and f"{self.name}.gate_up_proj" in names:
            count, shapes = self.router.experts, [names.get(f"{self.name}.{m}") for m in _STACKS]
            # As transformers 4 saved Qwen3-VL's.
            turned = shapes == [(count, hidden, 2 * self.size), (count, self.size, hidden)]
            return replace(self, matrices=_STACKS, layout="transposed" if turned else "plain")
        return self

    def _build(self, parts: Parts, hidden: int) -> Block:
        route, tensor = self.router.build(parts, hidden), parts.shard.tensor
        shared = self.shared.build(parts, hidden).finish if self.shared else None
        enter, leave = self.latent.build(parts, hidden) if self.latent else (None, None)
        hidden = self.latent.size if self.latent else hidden
        held, whole = parts.shard.experts(self.router.experts), parts.shard.whole_experts
        own = range(self.size) if whole else tensor.of(self.size, GROUP)
        renumber = _renumbering(parts, held, self.router.experts) if whole else None
        inner, used = (1 + self.gated) * len(own), self.router.top_k / self.router.experts
        separate = len(self.matrices) == 2 + self.gated and self.layout != "apart"
        gate_ups, downs = (self._separate if separate else self._stacked)(hidden, held, own)
        if separate:  # Those of other workers too.
            everyone = range(self.router.experts)
            parts.names.update(
                f"{self.name}.{e}.{m}.weight" for e in everyone for m in self.matrices
            )
        gate_up = parts.matrix("gate_up", *gate_ups, used=used)
        down = parts.matrix("down", *downs, used=used)
        gate_up_bias = self._bias(parts, gate_ups[0], held) if self.bias else None
        adds = whole or not tensor.rank  # Of the workers that share an expert, one adds it for all.
        down_bias = self._bias(parts, downs[0], held, adds) if self.bias else None
        norm = self.norm.build(parts, hidden) if self.norm else None
        plain = self.gated and not (self.bias or self.clamped or self.cap or self.weighs_inputs)
        fused = plain and inner % GROUP == hidden % GROUP == 0  # What `Ops.moe` covers.

        def unfused(ops: Ops, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
            def layer(x: Tensor, stack: Matrix, bias: Constant | None, width: int) -> Tensor:
                added = bias.value if bias else None
                result = ops.segment_linear(x, stack.value, experts, padded(width), added)
                return trim(ops, result, width)

            x = layer(ops.reshape(x, (1, hidden)), gate_up, gate_up_bias, inner)
            if self.weighs_inputs:
                x = ops.binary("mul", x, ops.reshape(weights, (self.router.top_k, 1)))
                weights = ops.binary("at_least", weights, 0)  # all ones
            x = layer(self._activate(ops, x), down, down_bias, hidden)
            return ops.weighted_sum(x, weights)

        def mixture(rows: Rows, x: Tensor) -> Tensor:
            ops, (experts, weights) = rows.ops, route(rows, x)
            experts = renumber(ops, experts) if renumber else experts
            x = norm(rows, x) if norm else x
            own = enter(rows, x) if enter else x
            if fused:
                result = ops.moe(self.activation, own, experts, weights, gate_up.value, down.value)
            else:
                result = unfused(ops, own, experts, weights)
            if tensor.size > 1:
                result = ops.all_reduce(result, parts.tensor_peers.value)
            result = leave(rows, result) if leave else result
            return ops.binary("add", result, shared(rows, x)) if shared else result

        return Block(None, mixture)

    def _activate(self, ops: Ops, x: Tensor) -> Tensor:
        if not self.gated:
            return activate(ops, self.activation, x, self.squared)
        if self.cap:
            return capped_gated_act(ops, self.activation, x, self.cap, self.cap_first)
        if not self.clamped:
            return ops.gated_act(self.activation, x)
        (slope, limit), half = self.clamped, x.shape[-1] // 2
        gate, up = split(ops, ops.binary("min", x, limit), half, half)
        gate = ops.binary("mul", gate, ops.unary("sigmoid", ops.binary("mul", gate, slope)))
        return ops.binary("mul", gate, ops.binary("add", ops.binary("max", up, -limit), 1))

    def _separate(self, hidden: int, held: range, own: range) -> tuple[list[Stored], list[Stored]]:
        *gates, up, down = self.matrices
        up_rows = as_range([*own, *padding((1 + self.gated) * len(own))])
        down_rows = as_range([*range(hidden), *padding(hidden)])
        gate_ups, downs = [], []
        for expert in held:
            name = f"{self.name}.{expert}"
            gate_ups += [projection(f"{name}.{gate}", self.size, hidden, own) for gate in gates]
            gate_ups.append(projection(f"{name}.{up}", self.size, hidden, up_rows))
            downs.append(projection(f"{name}.{down}", hidden, self.size, down_rows, own))
        return gate_ups, downs

    def _stacked(self, hidden: int, held: range, own: range) -> tuple[list[Stored], list[Stored]]:
        count, size, plain = self.router.experts, self.size, self.layout in ("plain", "apart")

        def stack(name: str, outputs: int, inputs: int, *parts: range) -> Stored:
            return Stored(
                f"{self.name}.{name}",
                (count, outputs, inputs) if plain else (count, inputs, outputs),
                _stack_rows(held, outputs, parts),
                view=flatten if plain else flatten_transposed,
                viewed_shape=(count * outputs, inputs),
            )

        *firsts, down = self.matrices
        second = replace(stack(down, hidden, size, range(hidden)), columns=own)
        if self.layout == "apart":
            gates, ups = (stack(name, size, hidden, range(size)) for name in firsts)
            pieces = []
            for expert in held:
                rows = range(expert * size + own.start, expert * size + own.stop)
                ending = as_range([*rows, *padding(2 * len(own))])
                pieces += [replace(gates, rows=rows), replace(ups, rows=ending)]
            return pieces, [second]
        if self.layout == "interleaved":
            halves = [range(2 * own.start + half, 2 * own.stop, 2) for half in (0, 1)]
        else:
            halves = [own, range(size + own.start, size + own.stop)]
        return [stack(firsts[0], 2 * size, hidden, *halves)], [second]

    def _bias(self, parts: Parts, stack: Stored, held: range, adds: bool = True) -> Constant | None:
        count, outputs = self.router.experts, stack.shape[-1]
        stored = Stored(f"{stack.name}_bias", (count, outputs), stack.rows, view=_as_column)
        parts.names.add(stored.name)
        if not adds:
            return None
        return parts.constant("experts", lambda read: stored.read(read).reshape(len(held), -1))


def _renumbering(parts: Parts, held: range, count: int) -> Callable[[Ops, Tensor], Tensor]:
    """From the router's experts to their places in this worker's stacks, or -1 if it lacks them."""
    import torch

    places = [expert - held.start if expert in held else -1 for expert in range(count)]

    def make(_: object) -> Tensor:
        return torch.tensor(places, dtype=torch.int32).repeat(count, 1)

    table = parts.shared(("experts", count), lambda: parts.constant("experts", make, wide=True))
    return lambda ops, experts: look_up(ops, table.value, experts)


def look_up(ops: Ops, table: Tensor, experts: Tensor) -> Tensor:
    """A value for each of the chosen experts. Every row of `table`, [experts, experts], lists them
    all: `gather` wants a row for each token, and so any expert picks one."""
    first = ops.reshape(ops.narrow(experts, 0, 1), ())
    return ops.gather(ops.take_rows(table, first), experts)


@cache  # Every layer wants the same, which can be a million rows.
def _stack_rows(experts: range, outputs: int, parts: tuple[range, ...]) -> Sequence[int]:
    each = [row for part in parts for row in part]
    each += padding(len(each))
    if each == list(range(outputs)):
        return range(experts.start * outputs, experts.stop * outputs)
    return [-1 if row < 0 else expert * outputs + row for expert in experts for row in each]


def _as_column(biases: Tensor) -> Tensor:
    return biases.reshape(-1, 1)
