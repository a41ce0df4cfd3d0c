"""The part of a checkpoint's tensor that a model wants, and reading it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from engine.models.formats.block_formats import GROUP
from engine.models.formats.pieces import (
    PACKED,
    Piece,
    Reordered,
    join_floats,
    take_columns,
    take_rows,
)
from engine.models.formats.source import Storage
from engine.plugin import Quantized

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.checkpoint.reader import ReadTensor


@dataclass(frozen=True)
class Stored:
    """The stored tensor `name`, changed by `view`, and cut to `rows` and `columns`."""

    name: str
    shape: tuple[int, ...]
    """As it is stored."""
    rows: Sequence[int] | None = None
    """In the order wanted. -1 gives zeros."""
    columns: range | None = None
    view: Callable[[Tensor], Tensor] | None = None
    viewed_shape: tuple[int, ...] | None = None
    """What `view` makes of `shape`, if it changes it."""

    @property
    def result_shape(self) -> tuple[int, ...]:
        rows, *rest = self.viewed_shape or self.shape
        rows = rows if self.rows is None else len(self.rows)
        return (rows, *rest) if self.columns is None else (rows, len(self.columns))

    def bias(self) -> Stored:
        """The bias that goes with a matrix named `.weight`, cut alike."""
        outputs = (self.viewed_shape or self.shape)[0]
        name = self.name.removesuffix("weight") + "bias"
        return replace(
            self, name=name, shape=(outputs,), columns=None, view=None, viewed_shape=None
        )

    def why_unpacked(self, storage: Storage) -> str | None:
        """Why it cannot be cut from the bits of a tensor that is stored so."""
        turned = self.view is flatten_transposed
        if not (turned or self.view in (None, flatten)) or storage.transposed not in (None, turned):
            return "the model rearranges it"
        if any(self._splits(format.block) for format in storage.formats):
            return "workers' shares split its blocks"
        return None

    def read(self, read: ReadTensor) -> Tensor:
        return join_floats(self.read_pieces(read))

    def read_pieces(self, read: ReadTensor) -> list[Piece]:
        """Its rows, as views of the file and with the file's own bits, as far as they can be."""
        return self._cut(self._whole(read))

    def _cut(self, whole: Piece | Reordered) -> list[Piece]:
        return [take_columns(each, self.columns) for each in take_rows(whole, self.rows)]

    def _whole(self, read: ReadTensor) -> Piece | Reordered:
        from engine.models.checkpoint.reader import Reader

        if not isinstance(read, Reader):
            return self._viewed(read(self.name, self.shape))
        source, stored = read.source(self.name), read.as_stored(self.name, self.shape)
        splits_a_group = isinstance(stored, Quantized) and self._splits(GROUP)
        as_rows = isinstance(stored, (*PACKED, Reordered))
        if as_rows and not (splits_a_group or self.why_unpacked(source.storage)):
            return stored
        return self._viewed(source.unpack(stored))

    def _viewed(self, tensor: Tensor) -> Piece | Reordered:
        if self.view is flatten_transposed and tensor.dim() == 3:  # Other workers' stay unread.
            return Reordered(tensor.mT.unbind(), np.arange(len(tensor) * tensor.shape[2]))
        return self.view(tensor) if self.view else tensor

    def _splits(self, block: int) -> bool:
        edges = (self.columns.start, self.columns.stop) if self.columns else ()
        return any(edge % block for edge in edges if edge != (self.viewed_shape or self.shape)[-1])


def flatten(stack: Tensor) -> Tensor:
    return stack.flatten(0, -2)


def flatten_transposed(stack: Tensor) -> Tensor:
    return stack.transpose(-1, -2).contiguous().flatten(0, -2)


def read_pieces(pieces: Sequence[Stored], read: ReadTensor) -> list[Piece]:
    """`Stored.read_pieces` of each. Two tensors whose rows take turns are decoded only once."""
    whole = lru_cache(2)(lambda uncut: uncut._whole(read))
    return [each for piece in pieces for each in piece._cut(whole(replace(piece, rows=None)))]


def read_indices(table: Stored, bound: int, read: ReadTensor) -> Tensor:
    """A whole table of numbers below `bound`. With random weights, they take turns."""
    import torch

    from engine.models.checkpoint.reader import Reader, index_dtype

    if isinstance(read, Reader):
        return read.indices(table.name, table.shape, bound)
    count = math.prod(table.shape)
    return torch.arange(count, dtype=index_dtype(bound)).view(table.shape) % min(bound, count)


def read_floats(pieces: Sequence[Stored], read: ReadTensor) -> Tensor:
    """The pieces, one below the other, in float32."""
    return join_floats(read_pieces(pieces, read)).float()
