"""Weight matrices, in whatever form a device's kernels want them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin.config import WeightFormat


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix made by `Ops.pack`, opaque to core. This default holds it as it is."""

    shape: tuple[int, int]
    """[outputs, inputs]"""
    format: WeightFormat | str
    """What `pack` was asked for. A weight made otherwise may have any name: a kind of `Blocks`, or
    a format of the vendor's own."""
    tensors: tuple[Tensor, ...]

    @property
    def nbytes(self) -> int:
        """The memory that it takes on the device."""
        return sum(tensor.nbytes for tensor in self.tensors)

    def unpack(self) -> Tensor:
        """The values that it stands for, as a floating-point tensor of `shape`."""
        return self.tensors[0]


@dataclass(frozen=True, eq=False)
class Quantized:
    """A host matrix as a checkpoint stores it: weight = scale * (value - zero)."""

    bits: int
    """4 or 8."""
    values: Tensor
    """uint8 [outputs, inputs], each below 2 ** bits."""
    scales: Tensor
    """float32 [outputs, inputs / 32]: one for each group of 32 inputs."""
    zeros: Tensor
    """float32, like `scales`."""

    @property
    def shape(self) -> tuple[int, int]:
        """[outputs, inputs]"""
        outputs, inputs = self.values.shape
        return outputs, inputs

    def unpack(self) -> Tensor:
        """The values that it stands for, in float32."""
        groups = self.values.reshape(*self.scales.shape, 32)
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)


@dataclass(frozen=True, eq=False)
class Blocks:
    """A host matrix as the bytes of a GGUF file."""

    kind: str
    """GGUF's name for its type, such as "Q6_K"."""
    shape: tuple[int, int]
    """[outputs, inputs]"""
    data: Tensor
    """uint8 [outputs, the bytes of a row]"""
    decode: Callable[[Tensor], Tensor] | None = None
    """From `data` to the values. None: as the gguf package reads the kind."""

    def unpack(self) -> Tensor:
        """The values that it stands for, in float32."""
        if self.decode:
            return self.decode(self.data)
        import torch
        from gguf import GGMLQuantizationType, dequantize

        return torch.from_numpy(dequantize(self.data.numpy(), GGMLQuantizationType[self.kind]))


@dataclass(frozen=True, eq=False)
class Minifloats:
    """A host matrix of 8-bit or 4-bit floats: weight = value * scale * row scale.

    Rows are independent, so they can be cut, permuted and joined.
    """

    kind: Literal["FP8", "MXFP4", "NVFP4"]
    shape: tuple[int, int]
    """[outputs, inputs]"""
    values: Tensor
    """uint8. FP8: [outputs, inputs], e4m3fn bits. The others: [outputs, inputs / 2], E2M1, with
    the even input in the low four bits."""
    scales: Tensor
    """FP8: float32 [outputs, inputs / 128, rounded up] or [outputs, 1]. MXFP4: uint8 [outputs,
    inputs / 32], E8M0. NVFP4: uint8 [outputs, inputs / 16], e4m3fn bits."""
    row_scales: Tensor | None = None
    """NVFP4 only: float32 [outputs]."""

    def unpack(self) -> Tensor:
        """The values that it stands for, in float32."""
        import torch

        if self.kind == "FP8":
            values, scales = self.values.view(torch.float8_e4m3fn).float(), self.scales
            if scales.shape[1] > 1:
                scales = scales.repeat_interleave(128, dim=1)[:, : self.shape[1]]
            return values.mul_(scales)
        magnitudes = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
        codes = torch.stack([self.values & 15, self.values >> 4], dim=-1)
        values = torch.cat([magnitudes, -magnitudes])[codes.int()]
        scale_type = torch.float8_e8m0fnu if self.kind == "MXFP4" else torch.float8_e4m3fn
        scales = self.scales.view(scale_type).float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        return values.reshape(*scales.shape, -1).mul_(scales[..., None]).flatten(1)


def join_pieces(pieces: Sequence[Blocks | Minifloats]) -> list[Blocks | Minifloats]:
    """The same rows, with each run of pieces of one kind copied into one contiguous piece."""
    return [_join(list(run)) for _, run in groupby(pieces, lambda each: (type(each), each.kind))]


def _join(run: list[Blocks | Minifloats]) -> Blocks | Minifloats:
    import torch

    def cat(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0].contiguous()

    first = run[0]
    shape = sum(each.shape[0] for each in run), first.shape[1]
    if isinstance(first, Blocks):
        data = cat([each.data for each in run if isinstance(each, Blocks)])
        return replace(first, shape=shape, data=data)
    pieces = [each for each in run if isinstance(each, Minifloats)]
    width = max(each.scales.shape[1] for each in pieces)  # FP8 may mix rows' and blocks' scales.
    values = cat([each.values for each in pieces])
    scales = cat([each.scales.expand(-1, width) for each in pieces])
    factors = [each.row_scales for each in pieces if each.row_scales is not None]
    return Minifloats(first.kind, shape, values, scales, cat(factors) if factors else None)
