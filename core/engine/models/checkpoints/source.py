"""What every file format gives: tensors by name, as floats or as a checkpoint's integers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from engine.plugin import Blocks, EngineError, Quantized

if TYPE_CHECKING:
    from torch import Tensor

GROUP = 32
"""Inputs that share a scale in a `Quantized`. Workers' shares are whole groups, and so is each
matrix of a stack."""


@dataclass(frozen=True)
class Source:
    """A tensor in a file that is open."""

    read: Callable[[], Tensor | Quantized]
    format: str | None = None
    """What people call its quantisation, if it has one."""
    shape: tuple[int, ...] | None = None
    read_part: Callable[[tuple[slice, ...]], Tensor] | None = None
    """With `shape`, if a part can be read without the rest."""
    read_blocks: Callable[[], Blocks] | None = None
    """If it is a matrix of GGUF's blocks."""


def floats(values: Tensor | Quantized) -> Tensor:
    return values.unpack() if isinstance(values, Quantized) else values


def damaged(path: Path, why: object) -> EngineError:
    return EngineError(
        f"{path} is truncated or damaged ({why}). Copy or download it again; if it came from the "
        "hub, delete it first."
    )
