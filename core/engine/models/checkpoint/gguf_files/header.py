"""A GGUF file's metadata, and where its tensors are.

gguf's own reader makes several arrays for each token, which takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

from engine.models.formats.block_formats import BlockFormat
from engine.models.formats.gguf_types import GGUF_TYPES
from engine.models.formats.source import damaged
from engine.models.hf_config import HfConfig
from engine.plugin import EngineError

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    """A tensor."""

    path: Path
    offset: int
    format: BlockFormat
    shape: tuple[int, ...]
    """Slowest axis first, as in torch."""
    factors: "Entry | None" = None
    """For NVFP4: a float32 that multiplies the matrix, or one for each matrix of a stack."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.format.block * self.format.block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Entry]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @cached_property
    def keys(self) -> HfConfig:
        """The metadata, with the architecture's name taken off the keys that begin with it."""
        prefix = f"{self.architecture}."
        own = {key.removeprefix(prefix): value for key, value in self.metadata.items()}
        return HfConfig(own, "The GGUF file")

    def find(self, name: str) -> Entry | None:
        """The tensor of this name, or else the first that a layer has."""
        in_layers = (entry for own, entry in self.entries.items() if own.endswith(f".{name}"))
        return self.entries.get(name) or next(in_layers, None)

    def outputs(self, name: str) -> int | None:
        """The rows of a matrix that `find` finds."""
        return (1, *entry.shape)[-2] if (entry := self.find(f"{name}.weight")) else None


class IncompleteHeaderError(ValueError):
    """The bytes end before the header does."""


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse_header(path, data, len(data))
    except OSError as error:
        raise EngineError(
            f"{path} cannot be read ({error.strerror}). Check the path, or download it again."
        ) from error
    except (ValueError, OverflowError, RecursionError) as error:
        raise damaged(path, error) from error


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self.at = 0

    def take(self, size: int) -> bytes:
        self._need(size)
        self.at += size
        return self._data[self.at - size : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def values(self, kind: int, count: int) -> list[Any]:
        self._need(count)
        match GGUFValueType(kind):
            case GGUFValueType.STRING:
                return self.texts(count)
            case GGUFValueType.ARRAY:
                return [self.values(self.number(4), self.number(8)) for _ in range(count)]
            case scalar:
                dtype = np.dtype(GGUFReader.gguf_scalar_to_np[scalar])
                return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def texts(self, count: int) -> list[str]:
        """A vocabulary has half a million, so this loop calls nothing of ours."""
        data, at, length, last = self._data, self.at, _LENGTH.unpack_from, len(self._data) - 8
        texts = []
        for _ in range(count):
            if at > last:
                raise IncompleteHeaderError("it ends in its header")
            start = at + 8
            at = start + length(data, at)[0]
            if at <= last + 8:
                texts.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        self._need(0)
        return texts

    def _need(self, size: int) -> None:
        if self.at + size > len(self._data):
            raise IncompleteHeaderError("it ends in its header")


def parse_header(path: Path, data: bytes | mmap.mmap, size: int) -> Header:
    """`data` is the start of a file of `size` bytes."""
    cursor = _Cursor(data)
    if cursor.take(4) != b"GGUF":
        raise ValueError("it does not begin as a GGUF file does")
    if (version := cursor.number(4)) not in (2, 3):
        raise EngineError(
            f"{path} is {'big-endian' if version % 2**16 == 0 else f'of GGUF version {version}'}, "
            "but engine reads little-endian files of versions 2 and 3. Convert the model again."
        )
    tensors, keys = cursor.number(8), cursor.number(8)
    metadata = {cursor.texts(1)[0]: cursor.values(cursor.number(4), 1)[0] for _ in range(keys)}
    listed = {}
    for _ in range(tensors):
        [name], sizes = cursor.texts(1), cursor.values(GGUFValueType.UINT64, cursor.number(4))
        listed[name] = tuple(reversed(sizes)), cursor.number(4), cursor.number(8)
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.20}")
    start, entries = -(-cursor.at // alignment) * alignment, {}
    for name, (shape, type, offset) in listed.items():
        if type not in GGUF_TYPES:
            raise EngineError(
                f"{path} stores {name} as type {type}, which the gguf package does not know. Use a "
                "Q4_K_M or Q8_0 file, or run `pip install -U gguf`."
            )
        entry = entries[name] = Entry(path, start + offset, GGUF_TYPES[type], shape)
        if not shape or 0 in shape or shape[-1] % entry.format.block:
            raise ValueError(f"{name} has the shape {list(shape)}")
        if entry.offset + entry.nbytes > size:
            raise ValueError(f"it ends before {name} does")
    return Header(metadata, entries)
