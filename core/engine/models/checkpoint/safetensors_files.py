"""Weights in safetensors files. Imports no torch."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from engine.models.formats.mapped_file import Extent, MappedFile
from engine.models.formats.source import Source, damaged
from engine.plugin import EngineError

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
"""torch's names for them. GGUF calls them what safetensors does."""
_TYPES = FLOAT_TYPES | {
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_sources(paths: Sequence[Path], rename: Callable[[str], str] = str) -> dict[str, Source]:
    """Only the files' headers are read."""
    sources: dict[str, Source] = {}
    for path in paths:
        file, (start, header) = MappedFile(path), _read_header(path)
        for stored, entry in header.items():
            if (name := rename(stored)) in sources:
                raise EngineError(
                    f"The weights in {path.parent} hold {name} twice. Download the model again."
                )
            first, last = entry["data_offsets"]
            extent = Extent(file, start + first, last - first)
            shape, dtype = tuple(entry["shape"]), entry["dtype"]
            read = partial(extent.view, _TYPES.get(dtype, dtype), shape)
            sources[name] = Source(read, shape, dtype=dtype, extents=(extent,))
    return sources


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry. The library checks a header, but does not
    say where a tensor is."""
    from safetensors import SafetensorError, safe_open

    if not path.exists():
        raise EngineError(
            f"{path} is missing. Download the model again; engine reads only safetensors "
            "weights, which transformers' save_pretrained writes, and GGUF files."
        )
    try:
        with safe_open(path, "numpy", backend="pread"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error
    header.pop("__metadata__", None)
    return 8 + size, header
