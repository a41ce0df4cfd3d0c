"""Normalisation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Norm:
    name: str | None
    """None: it has no weight."""
    eps: float
    layer_norm: bool = False
    """It subtracts the mean and has a bias. Else it is an RMS norm."""
    unit_offset: bool = False
    """It multiplies by 1 + weight, in float32, since 16 bits would round that sum."""
    fp32_residual: bool = False
    """The residual stream that it adds to is float32."""
    bias: bool = True
    """False: a layer norm that has none."""

    def build(self, parts: Parts, size: int, order: Sequence[int] | None = None) -> NormLayer:
        """`order` is that of its input's elements, if they were loaded in another."""
        import torch

        if self.name is None:
            return NormLayer(parts.constant("norm", lambda _: torch.ones(size)), self.eps)
        stored = Stored(f"{self.name}.weight", (size,), order)
        if self.unit_offset:
            stored = replace(stored, view=lambda weight: weight.float() + 1)
        weight = parts.vector("norm", stored, wide=self.unit_offset)
        bias = None
        if self.layer_norm and self.bias:
            bias = parts.vector("norm", stored.bias())
        elif self.layer_norm:
            bias = parts.constant("norm", lambda _: torch.zeros(size))
        return NormLayer(weight, self.eps, bias, self.fp32_residual)

    def build_for_each(
        self, parts: Parts, count: int, size: int, gain: float = 1
    ) -> Callable[[Rows, Tensor], Tensor]:
        """An RMS norm of each of `count` vectors that lie side by side, as their weights do."""

        def view(weight: Tensor) -> Tensor:
            return (weight.float() + self.unit_offset).view(count, size) * gain

        stored = Stored(f"{self.name}.weight", (count * size,), view=view)
        norm = NormLayer(parts.vector("norm", stored, wide=True), self.eps)

        def each(rows: Rows, x: Tensor) -> Tensor:
            return rows.ops.reshape(norm(rows, rows.ops.reshape(x, (count, size))), (count * size,))

        return each


@dataclass(frozen=True)
class NormLayer:
    weight: Constant
    eps: float
    bias: Constant | None = None
    fp32_residual: bool = False

    def __call__(self, rows: Rows, x: Tensor) -> Tensor:
        ops, weight, eps = rows.ops, self.weight.value, self.eps
        if self.bias:
            return ops.layer_norm(x, weight, self.bias.value, eps)
        if x.dtype == weight.dtype:
            return ops.rms_norm(x, weight, eps)
        return ops.cast(ops.rms_norm(ops.cast(x, weight.dtype), weight, eps), x.dtype)

    def add(self, rows: Rows, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum."""
        import torch

        ops = rows.ops
        if self.fp32_residual and x.dtype != torch.float32:
            total = ops.binary("add", ops.cast(x, torch.float32), ops.cast(residual, torch.float32))
            return self(rows, ops.cast(total, x.dtype)), total
        if self.bias or x.dtype != self.weight.value.dtype:
            total = ops.binary("add", x, residual)
            return self(rows, total), total
        return ops.add_rms_norm(x, residual, self.weight.value, self.eps)


class NoNorm:
    """In the place of one, before a block that takes the residual stream as it is."""

    def __call__(self, rows: Rows, x: Tensor) -> Tensor:
        return x

    def add(self, rows: Rows, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = rows.ops.binary("add", x, residual)
        return total, total


def build_norm(norm: Norm | None, parts: Parts, size: int) -> NormLayer | NoNorm:
    return norm.build(parts, size) if norm else NoNorm()
