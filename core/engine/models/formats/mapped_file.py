"""Reading tensors where they lie in a file, without a copy."""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from engine.plugin import EngineError

if TYPE_CHECKING:
    from torch import Tensor

# Linux's MAP_NORESERVE. Without it, a writable mapping must fit in memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class MappedFile:
    """Mapped only while a view of it is alive, so a matrix's pages go once it is packed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapping: weakref.ref[mmap.mmap] | None = None

    def mapping(self) -> mmap.mmap:
        """Writing to it never changes the file."""
        mapping = self._mapping() if self._mapping else None
        if mapping is None:
            with self.path.open("rb") as file:
                try:
                    mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
                except OSError as error:
                    raise EngineError(
                        f"The system refused to map {self.path} ({error.strerror}). Raise the "
                        "process's limits (ulimit -v and -d), or copy the model to a local disk."
                    ) from error
            self._mapping = weakref.ref(mapping)
        return mapping


@dataclass(frozen=True)
class Extent:
    """Where a tensor's bytes are."""

    file: MappedFile
    offset: int
    nbytes: int

    def view(self, dtype: str, shape: tuple[int, ...]) -> Tensor:
        """`dtype` is torch's name for it."""
        import torch

        type = getattr(torch, dtype)
        if not self.nbytes:
            return torch.empty(shape, dtype=type)
        mapping = self.file.mapping()
        data = torch.frombuffer(mapping, dtype=torch.uint8, count=self.nbytes, offset=self.offset)
        return (data.clone() if self.offset % type.itemsize else data).view(type).view(shape)


def read_ahead(extents: Iterable[Extent]) -> None:
    """Bring them into the system's file cache. Linux cuts short a hint such as `fadvise`."""
    spans = defaultdict[Path, list[list[int]]](list)
    for extent in sorted(extents, key=lambda each: each.offset):
        own, end = spans[extent.file.path], extent.offset + extent.nbytes
        if own and own[-1][1] >= extent.offset:
            own[-1][1] = max(own[-1][1], end)
        else:
            own.append([extent.offset, end])
    for path, own in spans.items():
        # Loading will say what is wrong with a file, and not every system can send one so.
        with suppress(OSError), path.open("rb") as file, open(os.devnull, "wb") as sink:
            for start, end in own:
                while sent := end > start and os.sendfile(
                    sink.fileno(), file.fileno(), start, end - start
                ):
                    start += sent
