"""What a weight format is, and those that safetensors checkpoints have. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.plugin import Quantization

if TYPE_CHECKING:
    from torch import Tensor

GROUP = 32
"""Inputs that share a scale in a `Quantized`. Workers' shares are whole groups, and so is each
matrix of a stack."""


@dataclass(frozen=True)
class BlockFormat:
    """How a file lays out a matrix's rows."""

    name: str
    """As `Ops.stored_kinds` lists it."""
    block: int
    """The inputs that cannot be cut apart."""
    block_bytes: int
    unpack: Callable[[Tensor], Tensor] | None = None
    """For `Blocks`: from uint8 [blocks, block_bytes] to float32 [blocks, block]."""
    row_bytes: int = 0
    """What a row takes besides its blocks."""
    integers: Quantization | None = None
    """The format of `Ops.pack_quantized` that is expected to hold it exactly."""

    @property
    def bits(self) -> float:
        """For each weight of a long row."""
        return 8 * self.block_bytes / self.block

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (-(-inputs * self.block_bytes // self.block) + self.row_bytes)


FP8_ROWS = BlockFormat("FP8", 1, 1, row_bytes=4)
FP8_BLOCKS = BlockFormat("FP8", 128, 132)
MXFP4 = BlockFormat("MXFP4", 32, 17)
NVFP4 = BlockFormat("NVFP4", 16, 9, row_bytes=4)
INT4 = BlockFormat("INT4", GROUP, 19, integers="int4")
INT8 = BlockFormat("INT8", GROUP, 34, integers="int8")


def fp8_format(width: int | None) -> BlockFormat | None:
    """For scales that are each shared by so many inputs, or by whole rows."""
    if width is None:
        return FP8_ROWS
    return None if width % FP8_BLOCKS.block else FP8_BLOCKS
