"""The two ends of a model: from token ids, and to logits. Workers share the vocabulary out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from engine.models.builder.parts import Matrix, Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored
from engine.models.layers.block import Function

if TYPE_CHECKING:
    from torch import Tensor


class EmbeddingSpec(Protocol):
    def build(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]: ...


@dataclass(frozen=True)
class Embedding:
    name: str
    vocab_size: int
    scale: float = 1.0
    positions: tuple[str, int] | None = None
    """The name and the length of a table of learned positions, to be added."""

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]:
        import torch

        look_up, table = self._look_up(parts, hidden), None
        if self.positions:
            name, length = self.positions
            table = parts.vector("positions", Stored(f"{name}.weight", (length, hidden)))
        # Rounded to the model's dtype, as it was in training.
        scale = torch.tensor(self.scale, dtype=getattr(torch, parts.dtype)).item()

        def embed(rows: Rows) -> Tensor:
            ops, x = rows.ops, look_up(rows)
            if scale != 1:
                x = ops.binary("mul", x, scale)
            if table:
                x = ops.binary("add", x, ops.take_rows(table.value, rows["positions"]))
            return x

        return embed

    def _look_up(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]:
        matrix = _table(parts, "embedding", self.name, self.vocab_size, hidden)
        if parts.shard.tensor.size == 1:
            return lambda rows: rows.ops.embed(rows["token_ids"], matrix.value)
        import torch

        count, peers = matrix.shape[0], parts.tensor_peers
        places = torch.arange(self.vocab_size, dtype=torch.int32) - parts.shard.tensor.rank * count
        own = parts.constant("embedding", lambda _: places.clamp(0, count - 1), wide=True)
        held = parts.constant("embedding", lambda _: ((places >= 0) & (places < count))[:, None])

        def embed(rows: Rows) -> Tensor:
            ops, ids = rows.ops, rows["token_ids"]
            found = ops.embed(ops.take_rows(own.value, ids), matrix.value)
            mine = ops.binary("mul", found, ops.take_rows(held.value, ids))
            return ops.all_reduce(mine, peers.value)

        return embed


@dataclass(frozen=True)
class Head:
    """It is tied to the embedding that has the same name."""

    name: str
    vocab_size: int
    scale: float = 1.0
    soft_cap: float | None = None

    def build(self, parts: Parts, hidden: int) -> Function:
        import torch

        matrix = _table(parts, "head", self.name, self.vocab_size, hidden)
        matrix.role, matrix.used = "head", 1
        divided, peers, size = parts.shard.tensor.size > 1, parts.tensor_peers, self.vocab_size

        def head(rows: Rows, x: Tensor) -> Tensor:
            ops, logits = rows.ops, rows.ops.linear(x, matrix.value)
            if divided:
                logits = ops.narrow(ops.all_gather(logits, peers.value), 0, size)
            logits = ops.cast(logits, torch.float32)
            if (scale := self.scale / (self.soft_cap or 1)) != 1:
                logits = ops.binary("mul", logits, scale)
            if self.soft_cap:
                logits = ops.binary("mul", ops.unary("tanh", logits), self.soft_cap)
            return logits

        return head


def _table(parts: Parts, role: str, name: str, vocab_size: int, hidden: int) -> Matrix:
    share, rows = parts.shard.tensor, None
    if share.size > 1:
        count = -(-vocab_size // share.size)  # Equal shares, so the last is padded.
        own = range(share.rank * count, (share.rank + 1) * count)
        rows = own if own.stop <= vocab_size else [i if i < vocab_size else -1 for i in own]
    stored = Stored(f"{name}.weight", (vocab_size, hidden), rows)
    owner = parts.lender or parts
    return owner.shared(name, lambda: owner.matrix(role, stored, used=0))
