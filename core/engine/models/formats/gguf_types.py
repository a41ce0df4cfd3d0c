"""The types of a GGUF file's tensors. Imports no torch."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from engine.models.formats.block_formats import NVFP4, BlockFormat
from engine.plugin import Blocks, Minifloats

if TYPE_CHECKING:
    from torch import Tensor


def _dequantize(type: GGMLQuantizationType, blocks: Tensor) -> Tensor:
    import torch

    return torch.from_numpy(quants.dequantize(blocks.numpy(), type))


def _from_library(type: GGMLQuantizationType) -> BlockFormat:
    """It has no `unpack` if the gguf package knows only its size."""
    unpack = partial(_dequantize, type) if hasattr(quants, type.name) else None
    format = BlockFormat(type.name, *GGML_QUANT_SIZES[type], unpack)
    match type.name:
        case "Q4_0":
            return replace(format, integers="int4")
        case "Q8_0":
            return replace(format, integers="int8")
        case "NVFP4":
            return replace(format, row_bytes=NVFP4.row_bytes)
    return format


GGUF_TYPES = {type.value: _from_library(type) for type in GGML_QUANT_SIZES}
"""By their numbers in a file."""


def as_matrix(format: BlockFormat, data: Tensor, factors: Tensor | None) -> Blocks | Minifloats:
    """`data` is uint8 [outputs, the bytes of a row]. NVFP4 may have `factors`, for equal runs of
    its rows."""
    shape = len(data), data.shape[1] // format.block_bytes * format.block
    if format.name == "NVFP4":
        return _nvfp4(shape, data, factors)
    return Blocks(format.name, shape, data, partial(_unpack_rows, format))


def _unpack_rows(format: BlockFormat, data: Tensor) -> Tensor:
    assert format.unpack is not None
    return format.unpack(data.reshape(-1, format.block_bytes)).reshape(len(data), -1)


def _nvfp4(shape: tuple[int, int], data: Tensor, factors: Tensor | None) -> Minifloats:
    """Devices know it as `Minifloats`. A block is four unsigned scales, of which 127 means zero,
    and then 8 bytes for each, with the first 8 inputs in the low nibbles."""
    import torch

    scales, body = data.view(len(data), -1, 36).split([4, 32], dim=-1)
    runs, scales = body.reshape(len(data), -1, 8), scales.flatten(1)
    codes = torch.cat([runs & 15, runs >> 4], dim=-1).flatten(1)
    values, scales = codes[:, ::2] | codes[:, 1::2] << 4, (scales & 127) * (scales != 127)
    factors = torch.ones(1, dtype=torch.float32) if factors is None else factors
    row_scales = factors.repeat_interleave(len(data) // len(factors))
    return Minifloats("NVFP4", shape, values, scales, row_scales)
