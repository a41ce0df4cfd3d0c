"""A safetensors checkpoint's FP8 and FP4 matrices, with the bits that it stores."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import torch

from engine.models.formats.block_formats import FP8_BLOCKS, MXFP4, NVFP4, fp8_format
from engine.models.formats.mapped_file import Extent
from engine.models.formats.quantization_config import Scheme
from engine.models.formats.source import Source, Storage
from engine.plugin import Minifloats

Fp4Layout = Literal["plain", "transposed", "blocks"]
"""Of the bytes: [..., outputs, inputs / 2]; ModelOpt's [experts, inputs / 2, outputs]; or gpt-oss's
[experts, outputs, inputs / 32, 16]. The last two stand for [experts, inputs, outputs]."""


def with_fp8(
    source: Source, scheme: Scheme, pieces: Mapping[str, Source], transposed: bool = False
) -> Source:
    """`source`, as `Minifloats` if that can hold the pieces that it is decoded from."""
    values, scales = pieces["values"], pieces["scales"]
    shape, grid = values.shape or (), scales.shape or ()
    ranks = (3,) if transposed else (2, 3)
    if values.dtype != "F8_E4M3" or len(pieces) > 2 or len(shape) not in ranks:
        return source
    outputs, inputs = shape[:0:-1] if transposed else shape[-2:]
    grid = grid[len(shape) - 2 :]  # Of one expert.
    grid = grid[::2] if len(grid) == 4 else (*grid, 1, 1)[:2]  # ModelOpt's: [down, 1, across, 1].
    if not (block := scheme.block_of((outputs, inputs), grid)):
        return source
    if not (format := fp8_format(block[1] if grid[1] > 1 else None)):
        return source

    def read() -> Minifloats:
        bits, factors = values.tensor().view(torch.uint8), scales.tensor()
        bits = (bits.mT if transposed else bits).reshape(-1, outputs, inputs)
        factors = factors.view(torch.float8_e8m0fnu) if factors.dtype == torch.uint8 else factors
        factors = factors.float().reshape(-1, *grid)
        if grid[1] > 1:
            factors = factors[..., torch.arange(0, inputs, FP8_BLOCKS.block) // block[1]]
        factors = factors[:, torch.arange(outputs) // block[0]].expand(len(bits), -1, -1)
        size = len(bits) * outputs, inputs
        return Minifloats("FP8", size, bits.flatten(0, 1).contiguous(), factors.flatten(0, 1))

    return replace(source, read=read, shape=shape, storage=Storage((format,), transposed))


def fp4_source(scheme: Scheme, pieces: Mapping[str, Source], layout: Fp4Layout) -> Source:
    """From "values", "scales" and, for NVFP4, the tensor's own "multiplier" or "divisor"."""
    match layout, pieces["values"].shape or ():
        case "blocks", (experts, outputs, blocks, _):
            shape: tuple[int, ...] = experts, 32 * blocks, outputs
        case "transposed", (experts, pairs, outputs):
            shape = experts, 2 * pairs, outputs
        case _, stored:
            shape = *stored[:-1], 2 * sum(stored[-1:])
    microscaled = layout == "blocks" or pieces["scales"].dtype in ("U8", "F8_E8M0")
    storage = Storage((MXFP4 if microscaled else NVFP4,), layout != "plain")
    read = partial(_fp4, pieces, layout, microscaled)
    return Source(read, shape, storage, (scheme.name,), extents=extents_of(pieces))


def extents_of(pieces: Mapping[str, Source]) -> tuple[Extent, ...]:
    return tuple(extent for piece in pieces.values() for extent in piece.extents)


def _fp4(pieces: Mapping[str, Source], layout: Fp4Layout, microscaled: bool) -> Minifloats:
    if "scales" not in pieces:
        raise ValueError("it has no scales")
    values, scales = pieces["values"].tensor(), pieces["scales"].tensor()
    values = values.view(torch.uint8) if values.dtype == torch.int8 else values
    if layout == "blocks":
        values = values.flatten(2)
    elif layout == "transposed":
        values, scales = values.mT, scales.mT
    format = MXFP4 if microscaled else NVFP4
    if values.shape != (*scales.shape[:-1], scales.shape[-1] * format.block // 2):
        raise ValueError("its blocks and its scales differ in shape")
    types = (torch.uint8, torch.float8_e8m0fnu) if microscaled else (torch.float8_e4m3fn,)
    if values.dtype != torch.uint8 or scales.dtype not in types:
        raise ValueError(f"it has blocks of {values.dtype} and scales of {scales.dtype}")
    bits = values.flatten(0, -2).contiguous(), scales.view(torch.uint8).flatten(0, -2).contiguous()
    shape = len(bits[0]), 2 * values.shape[-1]
    if microscaled:
        return Minifloats("MXFP4", shape, *bits)
    if "multiplier" in pieces:
        factors = pieces["multiplier"].tensor().float()
    elif "divisor" in pieces:
        factors = pieces["divisor"].tensor().float().reciprocal()
    else:
        raise ValueError("it has no global scale")
    each = factors.reshape(-1, 1).expand(values.shape[:-2].numel(), values.shape[-2])
    return Minifloats("NVFP4", shape, *bits, each.flatten().contiguous())
