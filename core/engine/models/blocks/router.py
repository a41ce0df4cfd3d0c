"""Choosing each token's experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from engine.models.blocks.projection import projection
from engine.models.parts import Parts
from engine.models.step.rows import Rows
from engine.models.weights.stored import Stored

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops

_HUGE = 1e30  # Stands in for infinity, which times 0 is not 0.


@dataclass(frozen=True)
class Router:
    name: str
    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True
    """The weights of those chosen add up to `scale`."""
    scale: float = 1.0
    bias: bool = False
    groups: tuple[int, int] | None = None
    """(n, k): only the best k of n groups may be chosen from, and a learned correction is added
    to the scores for the choice alone."""
    wide: bool = False
    """Its matrix and its logits are float32, whatever the model's dtype. It has no bias then."""

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows, Tensor], tuple[Tensor, Tensor]]:
        """Gives int32 experts and their weights, both [rows, chosen]."""
        import torch

        gate = parts.linear("router", projection(self.name, self.experts, hidden), bias=self.bias)
        gate.matrix.quantize, gate.matrix.wide = False, self.wide
        stored = Stored(f"{self.name}.e_score_correction_bias", (self.experts,))
        correction = parts.vector("router", stored, wide=True) if self.groups else None

        def route(rows: Rows, x: Tensor) -> tuple[Tensor, Tensor]:
            ops = rows.ops
            logits = gate(rows, ops.cast(x, torch.float32) if gate.matrix.wide else x)
            logits = ops.cast(logits, torch.float32)
            if correction:
                scores = ops.unary("sigmoid", logits)
                allowed = self._best_groups(ops, ops.binary("add", scores, correction.value))
                _, experts = ops.top_k(allowed, self.chosen)
                weights = ops.gather(scores, experts)
            elif self.scoring == "sigmoid":
                best, experts = ops.top_k(logits, self.chosen)
                weights = ops.unary("sigmoid", best)
            else:
                scores = ops.unary("exp", ops.binary("sub", logits, ops.reduce("max", logits)))
                if not self.normalized:
                    scores = ops.binary("div", scores, ops.reduce("sum", scores))
                weights, experts = ops.top_k(scores, self.chosen)
            if self.normalized:
                total = ops.binary("add", ops.reduce("sum", weights), 1e-20)
                weights = ops.binary("div", weights, total)
            if self.scale != 1:
                weights = ops.binary("mul", weights, self.scale)
            return experts, ops.cast(weights, x.dtype)

        return route

    def _best_groups(self, ops: Ops, scores: Tensor) -> Tensor:
        """Sink the scores of the other groups. A group is worth the sum of its best two."""
        assert self.groups is not None
        count, kept = self.groups
        if kept == count:
            return scores
        grouped = ops.reshape(scores, (count, self.experts // count))
        worth = ops.reshape(ops.reduce("sum", ops.top_k(grouped, 2)[0]), (count,))
        least = ops.narrow(ops.top_k(worth, kept)[0], kept - 1, kept)
        penalty = ops.binary(
            "mul", ops.binary("sub", ops.binary("at_least", worth, least), 1), _HUGE
        )
        sunk = ops.binary("add", grouped, ops.reshape(penalty, (count, 1)))
        return ops.reshape(sunk, (self.experts,))
