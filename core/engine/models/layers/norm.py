"""Normalisation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RmsNorm:
    weight: Constant
    eps: float

    def __call__(self, rows: Rows, x: Tensor) -> Tensor:
        return rows.ops.rms_norm(x, self.weight.value, self.eps)

    def add(self, rows: Rows, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum."""
        return rows.ops.add_rms_norm(x, residual, self.weight.value, self.eps)


@dataclass(frozen=True)
class LayerNorm:
    weight: Constant
    bias: Constant
    eps: float

    def __call__(self, rows: Rows, x: Tensor) -> Tensor:
        return rows.ops.layer_norm(x, self.weight.value, self.bias.value, self.eps)

    def add(self, rows: Rows, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = rows.ops.binary("add", x, residual)
        return self(rows, total), total


@dataclass(frozen=True)
class WideRmsNorm(RmsNorm):
    """Its weight is float32, whatever the activations are."""

    def __call__(self, rows: Rows, x: Tensor) -> Tensor:
        ops, weight = rows.ops, self.weight.value
        if x.dtype == weight.dtype:
            return ops.rms_norm(x, weight, self.eps)
        return ops.cast(ops.rms_norm(ops.cast(x, weight.dtype), weight, self.eps), x.dtype)

    def add(self, rows: Rows, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if x.dtype == self.weight.value.dtype:
            return super().add(rows, x, residual)
        total = rows.ops.binary("add", x, residual)
        return self(rows, total), total


@dataclass(frozen=True)
class WideStreamNorm(RmsNorm):
    """It keeps the residual stream in float32, whatever the activations are."""

    def add(self, rows: Rows, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        import torch

        if x.dtype == torch.float32:
            return super().add(rows, x, residual)
        ops = rows.ops
        total = ops.binary("add", ops.cast(x, torch.float32), ops.cast(residual, torch.float32))
        return self(rows, ops.cast(total, x.dtype)), total


@dataclass(frozen=True)
class Norm:
    name: str | None
    """None: it has no weight."""
    eps: float
    centred: bool = False
    """LayerNorm, with a bias."""
    from_one: bool = False
    """It multiplies by 1 + weight, a sum that 16 bits would round."""
    wide_stream: bool = False
    """The residual stream that it adds to is float32."""

    def build(self, parts: Parts, size: int) -> RmsNorm | LayerNorm:
        import torch

        if self.name is None:
            return RmsNorm(parts.constant("norm", lambda _: torch.ones(size)), self.eps)
        stored = Stored(f"{self.name}.weight", (size,))
        if self.from_one:
            shifted = replace(stored, view=lambda weight: weight.float() + 1)
            return WideRmsNorm(parts.vector("norm", shifted, wide=True), self.eps)
        weight = parts.vector("norm", stored)
        if self.centred:
            return LayerNorm(weight, parts.vector("norm", stored.bias()), self.eps)
        return (WideStreamNorm if self.wide_stream else RmsNorm)(weight, self.eps)
