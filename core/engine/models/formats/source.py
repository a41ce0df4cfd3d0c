"""What every file format gives: tensors by name, as floats or as a checkpoint's integers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from engine.plugin import Blocks, EngineError, Minifloats, Quantized

if TYPE_CHECKING:
    from torch import Tensor

GROUP = 32
"""Inputs that share a scale in a `Quantized`. Workers' shares are whole groups, and so is each
matrix of a stack."""


Coded = Blocks | Minifloats
"""A matrix with the bits that its file has."""


@dataclass(frozen=True)
class Coding:
    """How a `Coded` matrix is laid out, which is known before it is read."""

    kind: str
    block: int
    """The inputs that cannot be cut apart."""
    block_bytes: int
    row_bytes: int = 0
    """What a row takes besides its blocks."""
    transposed: bool | None = None
    """Whether it is the matrices of a stack of [experts, inputs, outputs]. None: not known yet."""

    @property
    def bits(self) -> float:
        """For each weight of a long row."""
        return 8 * self.block_bytes / self.block

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (-(-inputs * self.block_bytes // self.block) + self.row_bytes)


FP8_ROWS = Coding("FP8", 1, 1, row_bytes=4)
FP8_BLOCKS = Coding("FP8", 128, 132)
MXFP4 = Coding("MXFP4", 32, 17)
NVFP4 = Coding("NVFP4", 16, 9, row_bytes=4)


def fp8_coding(width: int | None) -> Coding | None:
    """For scales that are each shared by so many inputs, or by whole rows."""
    if width is None:
        return FP8_ROWS
    return None if width % FP8_BLOCKS.block else FP8_BLOCKS


@dataclass(frozen=True)
class Source:
    """A tensor in a file that is open."""

    read: Callable[[], Tensor | Quantized]
    format: str | None = None
    """What people call its quantisation, if it has one."""
    shape: tuple[int, ...] | None = None
    read_part: Callable[[tuple[slice, ...]], Tensor] | None = None
    """With `shape`, if a part can be read without the rest."""
    dtype: str | None = None
    """safetensors' name for the type of a tensor that is read as it is."""
    coding: Coding | None = None
    read_coded: Callable[[], Coded] | None = None
    """With `coding`. A stack's matrices come one below the other."""


def floats(values: Tensor | Quantized) -> Tensor:
    return values.unpack() if isinstance(values, Quantized) else values


def damaged(path: Path, why: object) -> EngineError:
    return EngineError(
        f"{path} is truncated or damaged ({why}). Copy or download it again; if it came from the "
        "hub, delete it first."
    )
