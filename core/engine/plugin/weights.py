"""Weight matrices, in whatever form a device's kernels want them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin.config import WeightFormat


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix made by `Ops.pack`, opaque to core. This default holds it as it is."""

    shape: tuple[int, int]
    """[outputs, inputs]"""
    format: WeightFormat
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

    def unpack(self) -> Tensor:
        """The values that it stands for, in float32."""
        import torch
        from gguf import GGMLQuantizationType, dequantize

        return torch.from_numpy(dequantize(self.data.numpy(), GGMLQuantizationType[self.kind]))
