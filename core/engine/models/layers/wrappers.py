"""Blocks that change another block's result before it joins the residual stream."""

from dataclasses import dataclass

from engine.models.builder.parts import Parts
from engine.models.layers.block import Block, BlockSpec
from engine.models.layers.norm import Norm


@dataclass(frozen=True)
class Normed:
    block: BlockSpec
    norm: Norm

    def build(self, parts: Parts, hidden: int) -> Block:
        (mix, finish), norm = self.block.build(parts, hidden), self.norm.build(parts, hidden)
        return Block(mix, lambda rows, x: norm(rows, finish(rows, x)))


@dataclass(frozen=True)
class Scaled:
    block: BlockSpec
    factor: float

    def build(self, parts: Parts, hidden: int) -> Block:
        mix, finish = self.block.build(parts, hidden)
        return Block(mix, lambda rows, x: rows.ops.binary("mul", finish(rows, x), self.factor))
