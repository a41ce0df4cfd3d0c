"""Cutting, joining and converting host matrices, whatever their format. A cut is a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from engine.models.formats.block_formats import FP8_BLOCKS, GROUP
from engine.plugin import Blocks, Minifloats, Quantized

if TYPE_CHECKING:
    import torch
    from torch import Tensor

PACKED = (Quantized, Blocks, Minifloats)
Piece: TypeAlias = "Tensor | Quantized | Blocks | Minifloats"

_SHORT_RUN = 16  # rows. Shorter runs are copied, since each view has a cost of its own.
_CHUNK = 1 << 22  # weights that are unpacked at a time


@dataclass(frozen=True, eq=False)
class Reordered:
    """The rows of several pieces, in another order."""

    parts: Sequence[Piece]
    order: np.ndarray
    """Each row's place among those of the parts, which are counted through."""


def floats(matrix: Piece | Reordered) -> Tensor:
    if isinstance(matrix, Reordered):
        return join_floats(take_rows(matrix, None))
    return matrix.unpack() if isinstance(matrix, PACKED) else matrix


def take_rows(matrix: Piece | Reordered, rows: Sequence[int] | None) -> list[Piece]:
    """Pieces that hold these rows, one below the other. Row -1 is zeros."""
    if not isinstance(matrix, Reordered):
        if rows is None or rows == range(matrix.shape[0]):
            return [matrix]
        if isinstance(rows, range):
            return [_rows(matrix, slice(rows.start, rows.stop, rows.step))]
        return _gather([matrix], np.array(rows))
    if rows is None:
        return _gather(matrix.parts, matrix.order)
    index = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
    return _gather(matrix.parts, np.append(matrix.order, -1)[index])


def take_columns(piece: Piece, columns: range | None) -> Piece:
    """A packed piece must be cut between its blocks."""
    if columns is None or len(columns) == piece.shape[1]:
        return piece
    if not isinstance(piece, PACKED):
        return piece[:, columns.start : columns.stop]
    inputs, fp8 = piece.shape[1], isinstance(piece, Minifloats) and piece.kind == "FP8"

    def cut(field: Tensor) -> Tensor:
        if field.dim() == 1 or field.shape[1] == 1:  # One for the whole row.
            return field
        width = field.shape[1]
        covered = width * FP8_BLOCKS.block if fp8 and width < inputs else inputs
        return field[:, columns.start * width // covered : -(-columns.stop * width // covered)]

    return _change(piece, cut, len(columns))


def join_floats(pieces: Sequence[Piece], dtype: torch.dtype | None = None) -> Tensor:
    """The pieces, one below the other. If any is packed, the result is `dtype`, or else float32."""
    import torch

    if not any(isinstance(piece, PACKED) for piece in pieces):
        return torch.cat([floats(each) for each in pieces]) if pieces[1:] else floats(pieces[0])
    inputs, dtype = pieces[0].shape[1], dtype or torch.float32
    result = torch.empty(sum(piece.shape[0] for piece in pieces), inputs, dtype=dtype)
    top, step = 0, max(1, _CHUNK // inputs)
    for piece in pieces:
        for start in range(0, piece.shape[0], step):
            values = floats(_rows(piece, slice(start, start + step)))
            result[top : (top := top + len(values))] = values
    return result


def join_integers(pieces: Sequence[Piece]) -> Quantized | None:
    """The pieces, one below the other, if `Quantized` holds them all exactly."""
    import torch

    found = []
    for piece in pieces:
        if isinstance(piece, Blocks) and piece.kind in ("Q4_0", "Q8_0"):
            piece = _block_integers(piece)
        if not isinstance(piece, Quantized):
            return None
        found.append(piece)
    bits = max(each.bits for each in found)
    shifts = (2 ** (bits - 1) - 2 ** (each.bits - 1) for each in found)  # Middle to middle.
    fields = [
        (each.values + shift if shift else each.values, each.scales, each.zeros + shift)
        for each, shift in zip(found, shifts, strict=True)
    ]
    return Quantized(bits, *map(torch.cat, zip(*fields, strict=True)))


def _block_integers(piece: Blocks) -> Quantized:
    """A block is a float16 scale and 32 numbers. Q4_0 has the first 16 in the low nibbles."""
    import torch

    blocks, bits = piece.data.unflatten(1, (piece.shape[1] // GROUP, -1)), int(piece.kind[1])
    scales, body = blocks[..., :2].contiguous().view(torch.float16)[..., 0].float(), blocks[..., 2:]
    values = body ^ 128 if bits == 8 else torch.cat([body & 15, body >> 4], -1)
    return Quantized(bits, values.flatten(1), scales, torch.full_like(scales, 2 ** (bits - 1)))


def _gather(parts: Sequence[Piece], rows: np.ndarray) -> list[Piece]:
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    owners = np.searchsorted(starts, rows, "right") - 1
    pieces = []
    for first, last in _runs(np.diff(owners) != 0):
        if (owner := owners[first]) < 0:
            pieces.append(_zeros(parts[0], last - first))
        else:
            pieces += _gather_from(parts[owner], rows[first:last] - starts[owner])
    return pieces


def _gather_from(piece: Piece, rows: np.ndarray) -> list[Piece]:
    """Evenly spaced rows are a view."""
    import torch

    steps = np.diff(rows)
    step = max(int(steps[0]), 1) if len(steps) else 1
    if np.count_nonzero(steps != step) * _SHORT_RUN > len(rows):
        return [_rows(piece, torch.from_numpy(rows))]
    runs = _runs(steps != step)
    return [_rows(piece, slice(int(rows[a]), int(rows[b - 1]) + 1, step)) for a, b in runs]


def _runs(breaks: np.ndarray) -> list[tuple[int, int]]:
    """`breaks` says for each item but the last whether a run ends with it."""
    return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1]))


def _rows(piece: Piece, rows: slice | Tensor) -> Piece:
    return _change(piece, lambda field: field[rows])


def _zeros(like: Piece, count: int) -> Piece:
    """Bytes of zero stand for zeros in every format."""
    return _change(like, lambda field: field.new_zeros(count, *field.shape[1:]))


def _change(piece: Piece, change: Callable[[Tensor], Tensor], inputs: int | None = None) -> Piece:
    """Apply a function to each of its tensors, whose first axis is always the rows."""
    if not isinstance(piece, PACKED):
        return change(piece)
    fields: dict[str, Any] = {k: change(v) for k, v in vars(piece).items() if hasattr(v, "dim")}
    if not isinstance(piece, Quantized):
        fields["shape"] = len(next(iter(fields.values()))), inputs or piece.shape[1]
    return replace(piece, **fields)
