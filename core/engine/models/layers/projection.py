"""Naming the pieces of stored matrices, and cutting their results apart again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from engine.models.checkpoint.stored import Stored, flatten_transposed
from engine.models.formats.block_formats import GROUP

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops


def projection(
    name: str,
    outputs: int,
    inputs: int,
    rows: Iterable[int] | None = None,
    columns: range | None = None,
    transposed: bool = False,
) -> Stored:
    """The weight of a linear layer. With `transposed`, it is stored as [inputs, outputs]."""
    name, shape = f"{name}.weight", (outputs, inputs)
    rows = None if rows is None else as_range(rows)
    if transposed:
        return Stored(name, (inputs, outputs), rows, columns, flatten_transposed, shape)
    return Stored(name, shape, rows, columns)


def as_range(rows: Iterable[int]) -> Sequence[int]:
    """A range if they are consecutive, since a range is read without a copy."""
    if isinstance(rows, range):
        return rows
    listed = list(rows)
    span = range(listed[0], listed[0] + len(listed))
    return span if listed == list(span) else listed


def elements(heads: range, size: int, start: int = 0) -> range:
    """Where these heads lie among others of their size, which begin at `start`."""
    return range(start + heads.start * size, start + heads.stop * size)


def padded(size: int) -> int:
    return -(-size // GROUP) * GROUP


def padding(size: int) -> list[int]:
    """The rows of zeros that follow a matrix of this size in a stack."""
    return [-1] * (padded(size) - size)


def split(ops: Ops, x: Tensor, *widths: int) -> list[Tensor]:
    """Views of consecutive parts of the last axis."""
    return [ops.narrow(x, *ends) for ends in pairwise(accumulate(widths, initial=0))]


def trim(ops: Ops, x: Tensor, width: int) -> Tensor:
    """Without the padding of a stack."""
    return x if x.shape[-1] == width else ops.narrow(x, 0, width)
