"""What some families do to all of an attention's heads together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.shard import Share
from engine.models.checkpoint.stored import Stored
from engine.models.layers.block import Block, BlockSpec, Function
from engine.models.layers.projection import as_range, projection

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class JointNorm:
    """One RMS norm of all of a token's queries, or of all its keys."""

    name: str
    eps: float
    heads: int
    kv_heads: int
    of_keys: bool

    def build(self, parts: Parts, size: int, order: Sequence[int] | None = None) -> Function:
        """For [rows, this worker's heads, size], with each head's elements in `order`."""
        import torch

        tensor, peers = parts.shard.tensor, parts.tensor_peers
        shares = [
            Share(rank, tensor.size).heads(self.heads, self.kv_heads)[self.of_keys]
            for rank in range(tensor.size)
        ]
        own, whole = shares[tensor.rank], size * (self.kv_heads if self.of_keys else self.heads)
        wanted = as_range(head * size + i for head in own for i in order or range(size))
        weight = parts.vector("norm", Stored(f"{self.name}.weight", (whole,), wanted))
        copies = shares.count(own)  # Workers that hold the same KV head must count it once.

        def pooled(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            wide = ops.cast(x, torch.float32)
            squares = ops.reduce("sum", ops.binary("mul", wide, wide))
            mean = ops.all_reduce(ops.binary("mul", squares, 1 / (whole * copies)), peers.value)
            scale = ops.unary("rsqrt", ops.binary("add", mean, self.eps))
            unit = ops.cast(ops.binary("mul", wide, scale), x.dtype)
            return ops.binary("mul", unit, weight.value)

        def norm(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            x = ops.reshape(x, (len(wanted),))
            x = pooled(rows, x) if tensor.size > 1 else ops.rms_norm(x, weight.value, self.eps)
            return ops.reshape(x, (len(own), size))

        return norm


@dataclass(frozen=True)
class GatedHeads:
    """An attention in which a sigmoid of the input multiplies each head's result."""

    attention: BlockSpec
    name: str
    heads: int
    kv_heads: int

    def build(self, parts: Parts, hidden: int) -> Block:
        attend, finish = self.attention.build(parts, hidden)
        assert attend
        own, _ = parts.shard.tensor.heads(self.heads, self.kv_heads)
        gate = parts.linear("gate", projection(self.name, self.heads, hidden, own))
        gate.matrix.quantize = False

        def mix(rows: Rows, x: Tensor) -> Tensor:
            ops, result = rows.ops, attend(rows, x)
            gates = ops.reshape(ops.unary("sigmoid", gate(rows, x)), (len(own), 1))
            by_head = ops.reshape(result, (len(own), result.shape[1] // len(own)))
            return ops.reshape(ops.binary("mul", by_head, gates), (result.shape[1],))

        return Block(mix, finish)
