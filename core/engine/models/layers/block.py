"""A block is an attention, an MLP or the like: what adds its result to the residual stream."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection

if TYPE_CHECKING:
    from torch import Tensor


Function = Callable[[Rows, "Tensor"], "Tensor"]


class Block(NamedTuple):
    mix: Function | None
    """The part that needs every token of the step, if any."""
    finish: Function
    """The rest, which works row by row."""


class BlockSpec(Protocol):
    def build(self, parts: Parts, hidden: int) -> Block: ...


@dataclass(frozen=True)
class Normed:
    """A block with a norm after it."""

    block: BlockSpec
    norm: Norm

    def build(self, parts: Parts, hidden: int) -> Block:
        (mix, finish), norm = self.block.build(parts, hidden), self.norm.build(parts, hidden)
        return Block(mix, lambda rows, x: norm(rows, finish(rows, x)))


@dataclass(frozen=True)
class Scaled:
    """A block whose result is multiplied."""

    block: BlockSpec
    factor: float

    def build(self, parts: Parts, hidden: int) -> Block:
        mix, finish = self.block.build(parts, hidden)
        return Block(mix, lambda rows, x: rows.ops.binary("mul", finish(rows, x), self.factor))


@dataclass(frozen=True)
class Gated:
    """A block that works row by row, times the sigmoid of one number that its input gives."""

    block: BlockSpec
    gate: str
    """The matrix that gives the number."""

    def build(self, parts: Parts, hidden: int) -> Block:
        finish = self.block.build(parts, hidden).finish
        gate = parts.linear("gates", projection(self.gate, 1, hidden))
        gate.matrix.quantize = False

        def gated(rows: Rows, x: Tensor) -> Tensor:
            return rows.ops.binary("mul", finish(rows, x), rows.ops.unary("sigmoid", gate(rows, x)))

        return Block(None, gated)
