"""A decoder whose blocks read a gated mean of several residual streams, and add to each a multiple
of their result. The gates and the multiples are computed from the streams, token by token."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.decoder.streams import StreamsSpec, Sublayer
from engine.models.layers.block import BlockSpec, Function
from engine.models.layers.ngrams import NgramMemory
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection, split

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class GatedStreamsSpec(StreamsSpec):
    """A block's norm is of each stream, and the connection's matrices are stored beside it."""

    rank: int
    """Of the gates."""
    memories: Mapping[int, NgramMemory] = field(default_factory=dict)
    """What is added to the streams before some of the layers."""

    def build_layer(self, parts: Parts, index: int, narrows: bool) -> list[Sublayer]:
        sublayers = []
        if index in self.memories:
            sublayers.append(self._recalling(parts, self.memories[index]))
        for norm, block in self.layers[index]:
            assert norm is not None
            sublayers.append(self._sublayer(parts, norm, block, narrows))
        return sublayers

    def build_ending(self, parts: Parts) -> Function:
        read = self._reader(parts, self.final_norm)
        return lambda rows, streams: read(rows, streams)[0]

    def _recalling(self, parts: Parts, memory: NgramMemory) -> Sublayer:
        recall = memory.build(parts, self.streams, self.hidden_size)
        return lambda rows, x: (rows, rows.ops.binary("add", x, recall(rows, x)))

    def _sublayer(self, parts: Parts, norm: Norm, spec: BlockSpec, narrows: bool) -> Sublayer:
        count, hidden = self.streams, self.hidden_size
        read, block = self._reader(parts, norm), spec.build(parts, hidden)
        stored = projection(_beside(norm, "block_inject_weight"), count, count * hidden)
        weigh = parts.linear("connection", stored)
        weigh.matrix.quantize = False

        def sublayer(rows: Rows, streams: Tensor) -> tuple[Rows, Tensor]:
            ops, (x, normed) = rows.ops, read(rows, streams)
            shares = ops.binary("mul", ops.unary("sigmoid", weigh(rows, normed)), 2)
            if block.mix:
                x = block.mix(rows, x)
                if narrows:
                    rows, (x, streams, shares) = rows.for_logits(x, streams, shares)
            copies = ops.reshape(ops.concat([block.finish(rows, x)] * count), (count, hidden))
            added = ops.binary("mul", copies, ops.reshape(shares, (count, 1)))
            return rows, ops.binary("add", streams, ops.reshape(added, (count * hidden,)))

        return sublayer

    def _reader(self, parts: Parts, norm: Norm) -> Callable[[Rows, Tensor], tuple[Tensor, Tensor]]:
        """Gives the gated mean, and the norms of the streams over their number, which is how all
        three of their uses want them."""
        count, hidden = self.streams, self.hidden_size
        normalize = norm.build_for_each(parts, count, hidden, gain=1 / count)
        down, up = (
            parts.linear("connection", projection(_beside(norm, f"input_mix_weight_{end}"), *shape))
            for end, shape in (
                ("down", (self.rank, count * hidden)),
                ("up", (count * hidden, self.rank)),
            )
        )

        def read(rows: Rows, streams: Tensor) -> tuple[Tensor, Tensor]:
            ops, normed = rows.ops, normalize(rows, streams)
            gates = ops.unary("sigmoid", up(rows, ops.unary("silu", down(rows, normed))))
            each = split(ops, ops.binary("mul", normed, gates), *[hidden] * count)
            return reduce(partial(ops.binary, "add"), each), normed

        return read


def _beside(norm: Norm, name: str) -> str:
    return f"{str(norm.name).rpartition('.')[0]}.{name}"
