"""The piece of a checkpoint's tensor that a model wants, and reading it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.formats.source import GROUP, floats
from engine.plugin import Quantized

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.checkpoint.reader import ReadTensor


@dataclass(frozen=True)
class Stored:
    """The stored tensor `name`, changed by `view`, cut to `rows` and `columns`, times `scale`."""

    name: str
    shape: tuple[int, ...]
    """As it is stored."""
    rows: Sequence[int] | None = None
    """In the order wanted. -1 gives zeros."""
    columns: range | None = None
    scale: float = 1.0
    view: Callable[[Tensor], Tensor] | None = None
    viewed_shape: tuple[int, ...] | None = None
    """What `view` makes of `shape`, if it changes it."""

    @property
    def result_shape(self) -> tuple[int, ...]:
        rows, *rest = self.viewed_shape or self.shape
        rows = rows if self.rows is None else len(self.rows)
        return (rows, *rest) if self.columns is None else (rows, len(self.columns))

    @property
    def is_stack(self) -> bool:
        """Whether it is made of the matrices of one stored tensor, with their values unchanged."""
        return len(self.shape) == 3 and self.view in (flatten, flatten_transposed)

    def bias(self) -> Stored:
        """The bias that goes with a matrix named `.weight`, cut and scaled alike."""
        outputs = (self.viewed_shape or self.shape)[0]
        name = self.name.removesuffix("weight") + "bias"
        return replace(
            self, name=name, shape=(outputs,), columns=None, view=None, viewed_shape=None
        )

    def read(self, read: ReadTensor) -> Tensor:
        return floats(self.read_exact(read))

    def read_exact(self, read: ReadTensor) -> Tensor | Quantized:
        """As the checkpoint's own integers, if it has such and the piece can be cut from them."""
        from engine.models.checkpoint.reader import Reader

        rows, columns = self.rows, self.columns
        values: Tensor | Quantized
        if isinstance(read, Reader) and read.source(self.name).read_part and (own := self._run()):
            assert self.view is not None
            values, rows = self.view(floats(read.as_stored(self.name, self.shape, (own,)))), None
        elif self.view or not isinstance(read, Reader):
            values = read(self.name, self.shape)
            values = self.view(values) if self.view else values
        elif read.source(self.name).read_part and _is_part(rows, self.shape):
            values, rows = read.as_stored(self.name, self.shape, (_slice(rows),)), None
        else:
            values = read.as_stored(self.name, self.shape)

        splits_a_group = columns and (columns.start | columns.stop) % GROUP
        if isinstance(values, Quantized) and not splits_a_group:
            return self._cut_integers(values, rows)
        tensor = floats(values)
        tensor = _take(tensor if columns is None else tensor[:, _slice(columns)], rows)
        return tensor if self.scale == 1 else tensor.float() * self.scale

    def _run(self) -> slice | None:
        """Which of a stack's matrices it is, if it is some of them whole, and not all."""
        rows, shape = self.rows, self.viewed_shape
        if not (self.is_stack and shape and isinstance(rows, range) and _is_part(rows, shape)):
            return None
        each = shape[0] // self.shape[0]
        whole = rows.start % each == rows.stop % each == 0
        return slice(rows.start // each, rows.stop // each) if whole else None

    def _cut_integers(self, matrix: Quantized, rows: Sequence[int] | None) -> Quantized:
        columns = self.columns or range(matrix.values.shape[1])
        groups = slice(columns.start // GROUP, columns.stop // GROUP)
        cut = matrix.values[:, _slice(columns)], matrix.scales[:, groups], matrix.zeros[:, groups]
        values, scales, zeros = (_take(tensor, rows).contiguous() for tensor in cut)
        return Quantized(matrix.bits, values, scales * self.scale, zeros)


def flatten(stack: Tensor) -> Tensor:
    return stack.flatten(0, -2)


def flatten_transposed(stack: Tensor) -> Tensor:
    return stack.transpose(-1, -2).contiguous().flatten(0, -2)


def read_floats(pieces: Sequence[Stored], read: ReadTensor) -> Tensor:
    """The pieces, one below the other, in float32."""
    return floats(read_exact(pieces, read)).float()


def read_exact(pieces: Sequence[Stored], read: ReadTensor) -> Tensor | Quantized:
    """The pieces, one below the other: as integers if all of them are."""
    import torch

    found = [piece.read_exact(read) for piece in pieces]
    if len(found) == 1:
        return found[0]
    if len(matrices := [each for each in found if isinstance(each, Quantized)]) < len(found):
        return torch.cat([floats(each) for each in found])
    bits = max(matrix.bits for matrix in matrices)
    shifts = (2 ** (bits - 1) - 2 ** (matrix.bits - 1) for matrix in matrices)  # Middle to middle.
    fields = [(m.values + s, m.scales, m.zeros + s) for m, s in zip(matrices, shifts, strict=True)]
    return Quantized(bits, *map(torch.cat, zip(*fields, strict=True)))


def _is_part(rows: Sequence[int] | None, shape: tuple[int, ...]) -> bool:
    return isinstance(rows, range) and rows.step == 1 and 0 < len(rows) < shape[0]


def _slice(of: Sequence[int] | None) -> slice:
    assert isinstance(of, range)
    return slice(of.start, of.stop, of.step)


def _take(tensor: Tensor, rows: Sequence[int] | None) -> Tensor:
    if rows is None:
        return tensor
    if isinstance(rows, range):
        return tensor[_slice(rows)]
    tensor = tensor[list(rows)]
    tensor[[place for place, row in enumerate(rows) if row < 0]] = 0
    return tensor
