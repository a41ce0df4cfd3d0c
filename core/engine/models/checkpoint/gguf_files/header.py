"""A GGUF file's metadata, and where its tensors are.

gguf's own reader makes several arrays for each token, which takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from engine.models.formats.source import NVFP4, Coding, damaged
from engine.plugin import EngineError

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    """A tensor."""

    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """Slowest axis first, as in torch."""

    @property
    def nbytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // values * size

    @property
    def coding(self) -> Coding | None:
        """If it is a quantised matrix."""
        block, size = GGML_QUANT_SIZES[self.type]
        if block == 1 or len(self.shape) != 2:
            return None
        row_bytes = NVFP4.row_bytes if self.type.name == "NVFP4" else 0
        return Coding(self.type.name, block, size, row_bytes, transposed=False)

    def read(self) -> np.ndarray:
        """Its bytes, [..., the bytes of a row]."""
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return data.reshape(*self.shape[:-1], -1)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse_header(path, data)
    except OSError as error:
        raise EngineError(
            f"{path} cannot be read ({error.strerror}). Check the path, or download it again."
        ) from error
    except (ValueError, struct.error, OverflowError, RecursionError) as error:
        raise damaged(path, error) from error


class Bytes(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


class _Cursor:
    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.at = 0

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise ValueError("it ends in its header")
        return self.data[start : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def values(self, kind: int, count: int) -> list[Any]:
        if count > len(self.data) - self.at:
            raise ValueError("it ends in its header")
        match GGUFValueType(kind):
            case GGUFValueType.STRING:
                take, length = self.take, _LENGTH.unpack
                return [take(*length(take(8))).decode(errors="replace") for _ in range(count)]
            case GGUFValueType.ARRAY:
                return [self.values(self.number(4), self.number(8)) for _ in range(count)]
            case scalar:
                dtype = np.dtype(GGUFReader.gguf_scalar_to_np[scalar])
                return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def text(self) -> str:
        return str(self.values(GGUFValueType.STRING, 1)[0])


def parse_header(path: Path, data: Bytes) -> tuple[dict[str, Any], dict[str, Entry]]:
    cursor = _Cursor(data)
    if cursor.take(4) != b"GGUF":
        raise ValueError("it does not begin as a GGUF file does")
    if (version := cursor.number(4)) not in (2, 3):
        raise EngineError(
            f"{path} is {'big-endian' if version % 2**16 == 0 else f'of GGUF version {version}'}, "
            "but engine reads little-endian files of versions 2 and 3. Convert the model again."
        )
    tensors, keys = cursor.number(8), cursor.number(8)
    metadata = {cursor.text(): cursor.values(cursor.number(4), 1)[0] for _ in range(keys)}
    listed = {}
    for _ in range(tensors):
        name, sizes = cursor.text(), cursor.values(GGUFValueType.UINT64, cursor.number(4))
        listed[name] = tuple(reversed(sizes)), cursor.number(4), cursor.number(8)
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.20}")
    start, entries = -(-cursor.at // alignment) * alignment, {}
    for name, (shape, kind, offset) in listed.items():
        if kind not in GGML_QUANT_SIZES:
            raise EngineError(
                f"{path} stores {name} as type {kind}, which the gguf package does not know. Use a "
                "Q8_0 or Q4_0 file, or run `pip install -U gguf`."
            )
        entry = entries[name] = Entry(path, start + offset, GGMLQuantizationType(kind), shape)
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[entry.type][0]:
            raise ValueError(f"{name} has the shape {list(shape)}")
        if entry.offset + entry.nbytes > len(cursor.data):
            raise ValueError(f"it ends before {name} does")
    return metadata, entries
