"""A decoder with hyper-connections: several residual streams in place of one.

Each block reads a blend of the streams. Each stream then becomes a blend of them all and of the
block's result. The weights of both blends are computed from the streams, token by token.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored
from engine.models.decoder.streams import StreamsSpec, Sublayer
from engine.models.layers.block import BlockSpec, Function
from engine.models.layers.norm import Norm, build_norm
from engine.models.layers.projection import split

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops


@dataclass(frozen=True, kw_only=True)
class HyperConnectedSpec(StreamsSpec):
    connections: tuple[str, ...]
    """For each block of a layer, what its tensors' names start with, with {} for the layer."""
    final_connection: str
    sinkhorn_iterations: int
    floor: float
    """Keeps the weights of a blend above 0."""
    eps: float

    def build_layer(self, parts: Parts, index: int, narrows: bool) -> list[Sublayer]:
        return [
            self._sublayer(parts, name.format(index), norm, block, narrows)
            for name, (norm, block) in zip(self.connections, self.layers[index], strict=True)
        ]

    def build_ending(self, parts: Parts) -> Function:
        weigh = self._logits(parts, self.final_connection, [self.streams])
        norm = self.final_norm.build(parts, self.hidden_size)

        def ending(rows: Rows, streams: Tensor) -> Tensor:
            gates = rows.ops.unary("sigmoid", weigh(rows, streams))
            return norm(rows, self._collapse(rows.ops, streams, gates))

        return ending

    def _sublayer(
        self, parts: Parts, name: str, norm: Norm | None, spec: BlockSpec, narrows: bool
    ) -> Sublayer:
        count, hidden = self.streams, self.hidden_size
        weigh = self._logits(parts, name, [count, count, count * count])
        before, block = build_norm(norm, parts, hidden), spec.build(parts, hidden)

        def sublayer(rows: Rows, streams: Tensor) -> tuple[Rows, Tensor]:
            ops = rows.ops
            gates, mixing = split(ops, weigh(rows, streams), 2 * count, count * count)
            reads, writes = split(ops, ops.unary("sigmoid", gates), count, count)
            mixing = ops.reshape(mixing, (count, count))
            mixing = ops.sinkhorn(mixing, self.sinkhorn_iterations, self.floor)
            writes = ops.reshape(ops.binary("mul", writes, 2), (count, 1))
            # For each new stream: the weights of the old ones, and then that of the block's result.
            blends = ops.reshape(ops.concat([mixing, writes]), (count * (count + 1),))
            blends = ops.cast(blends, streams.dtype)
            x = before(rows, self._collapse(ops, streams, reads))
            if block.mix:
                x = block.mix(rows, x)
                if narrows:
                    rows, (x, streams, blends) = rows.for_logits(x, streams, blends)
            stack = ops.reshape(ops.concat([streams, block.finish(rows, x)]), (count + 1, hidden))
            each = split(ops, blends, *[count + 1] * count)
            return rows, ops.concat([ops.weighted_sum(stack, blend) for blend in each])

        return sublayer

    def _collapse(self, ops: Ops, streams: Tensor, gates: Tensor) -> Tensor:
        weights = ops.cast(ops.binary("add", gates, self.floor), streams.dtype)
        return ops.weighted_sum(ops.reshape(streams, (self.streams, self.hidden_size)), weights)

    def _logits(self, parts: Parts, name: str, widths: list[int]) -> Function:
        """Float32 runs of these widths, each with a learned scale. A third is the logits of
        [new stream, old stream], which the checkpoint has the other way round."""
        import torch

        count, total, inputs = self.streams, sum(widths), self.streams * self.hidden_size
        square = [2 * count + old * count + new for new in range(count) for old in range(count)]
        order = [*range(2 * count), *square][:total]
        project = parts.linear("connection", Stored(f"{name}_fn", (total, inputs), order))
        project.matrix.quantize, project.matrix.wide = False, True
        bias = parts.vector("connection", Stored(f"{name}_base", (total,), order), wide=True)
        runs = [run for run, width in enumerate(widths) for _ in range(width)]
        scale = parts.vector("connection", Stored(f"{name}_scale", (len(widths),), runs), wide=True)
        ones = parts.shared(
            ("ones", inputs), lambda: parts.constant("norm", lambda _: torch.ones(inputs), True)
        )

        def logits(rows: Rows, streams: Tensor) -> Tensor:
            ops = rows.ops
            x = ops.rms_norm(ops.cast(streams, torch.float32), ones.value, self.eps)
            x = project(rows, x if project.matrix.wide else ops.cast(x, streams.dtype))
            x = ops.binary("mul", ops.cast(x, torch.float32), scale.value)
            return ops.binary("add", x, bias.value)

        return logits
