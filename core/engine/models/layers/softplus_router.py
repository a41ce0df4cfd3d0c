"""A router whose scores are the root of a softplus, and whose choice may be a table's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored, read_indices
from engine.models.layers.projection import projection
from engine.models.layers.router import ExpertRouter

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SoftplusRouter(ExpertRouter):
    """Its weights are normalised, and it works in float32."""

    hashed_tokens: int | None = None
    """The size of the vocabulary, if a table names each token's experts. Else the best are chosen,
    after a learned correction."""

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows, Tensor], tuple[Tensor, Tensor]]:
        import torch

        gate = parts.linear("router", projection(self.name, self.experts, hidden))
        gate.matrix.quantize, gate.matrix.wide = False, True
        if self.hashed_tokens:
            table = Stored(f"{self.name}.tid2eid", (self.hashed_tokens, self.top_k))
            parts.names.add(table.name)
            learned = parts.constant("router", partial(read_indices, table, self.experts), True)
        else:
            learned = parts.vector(
                "router", Stored(f"{self.name}.bias", (self.experts,)), wide=True
            )

        def route(rows: Rows, x: Tensor) -> tuple[Tensor, Tensor]:
            ops = rows.ops
            logits = gate(rows, ops.cast(x, torch.float32) if gate.matrix.wide else x)
            scores = ops.unary("sqrt", ops.unary("softplus", ops.cast(logits, torch.float32)))
            if self.hashed_tokens:
                experts = ops.take_rows(learned.value, rows["token_ids"])
            else:
                _, experts = ops.top_k(ops.binary("add", scores, learned.value), self.top_k)
            weights = ops.gather(scores, experts)
            total = ops.binary("add", ops.reduce("sum", weights), 1e-20)
            weights = ops.binary("mul", ops.binary("div", weights, total), self.scale)
            return experts, ops.cast(weights, x.dtype)

        return route
