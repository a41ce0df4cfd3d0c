"""What every file format gives: tensors by name, as floats or with the bits that it stores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine.models.formats.block_formats import BlockFormat
from engine.models.formats.mapped_file import Extent
from engine.models.formats.pieces import Piece, Reordered, floats
from engine.plugin import EngineError

if TYPE_CHECKING:
    from torch import Tensor


class Storage(NamedTuple):
    """How a tensor is stored, which is known before it is read."""

    formats: tuple[BlockFormat, ...] = ()
    """Empty for floats. Several, if it is made of equal parts that differ."""
    transposed: bool | None = False
    """Whether its rows lie along the last axis of its shape. None: not known yet."""


@dataclass(frozen=True)
class Source:
    """A tensor in a file."""

    read: Callable[[], Piece | Reordered]
    """Where it can, this gives views of the file. A stack's packed matrices come one below the
    other."""
    shape: tuple[int, ...] | None = None
    """None: it is known only once it is read."""
    storage: Storage = Storage()
    labels: tuple[str, ...] = ()
    """What people call its quantisation, if it has one."""
    dtype: str | None = None
    """The file's name for the type of a tensor that is read as it is."""
    extents: tuple[Extent, ...] = ()

    def tensor(self) -> Tensor:
        return self.unpack(self.read())

    def unpack(self, stored: Piece | Reordered) -> Tensor:
        """What `read` gave, as a plain tensor of `shape`."""
        values = floats(stored)
        if self.shape and self.storage.transposed:
            return values.reshape(*self.shape[:-2], *self.shape[:-3:-1]).mT
        return values.reshape(self.shape) if self.shape else values


def damaged(path: Path, why: object) -> EngineError:
    return EngineError(
        f"{path} is truncated or damaged ({why}). Copy or download it again; if it came from the "
        "hub, delete it first."
    )
