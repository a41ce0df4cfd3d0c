"""Choosing each token's experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored
from engine.models.layers.projection import projection

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ExpertRouter:
    name: str
    experts: int
    top_k: int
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
        """Gives int32 experts and their weights, both [rows, top_k]."""
        import torch

        gate = parts.linear("router", projection(self.name, self.experts, hidden), bias=self.bias)
        gate.matrix.quantize, gate.matrix.wide = False, self.wide
        stored = Stored(f"{self.name}.e_score_correction_bias", (self.experts,))
        correction = parts.vector("router", stored, wide=True) if self.groups else None

        def route(rows: Rows, x: Tensor) -> tuple[Tensor, Tensor]:
            ops = rows.ops
            logits = gate(rows, ops.cast(x, torch.float32) if gate.matrix.wide else x)
            added = correction.value if correction else None
            scoring = "sigmoid" if correction else self.scoring
            experts, weights = ops.route(
                logits, self.top_k, scoring, self.normalized, self.scale, added, self.groups
            )
            return experts, ops.cast(weights, x.dtype) if gate.matrix.wide else weights

        return route
