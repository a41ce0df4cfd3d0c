"""A safetensors checkpoint's FP8 and FP4 matrices, with the bits that it stores."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from engine.models.formats.quantization_config import Scheme
from engine.models.formats.source import FP8_BLOCKS, MXFP4, NVFP4, Source, fp8_coding
from engine.plugin import Minifloats

Fp4Layout = Literal["plain", "transposed", "blocks"]
"""Of the bytes: [..., outputs, inputs / 2]; ModelOpt's [experts, inputs / 2, outputs]; or gpt-oss's
[experts, outputs, inputs / 32, 16]. The last two stand for [experts, inputs, outputs]."""


def with_fp8(
    source: Source, scheme: Scheme, pieces: Mapping[str, Source], transposed: bool = False
) -> Source:
    """`source`, with a coding if `Minifloats` can hold the pieces that it is decoded from."""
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
    if not (coding := fp8_coding(block[1] if grid[1] > 1 else None)):
        return source

    def read() -> Minifloats:
        bits, factors = _tensor(values).view(torch.uint8), _tensor(scales)
        bits = (bits.mT if transposed else bits).reshape(-1, outputs, inputs)
        factors = factors.view(torch.float8_e8m0fnu) if factors.dtype == torch.uint8 else factors
        factors = factors.float().reshape(-1, *grid)
        if grid[1] > 1:
            factors = factors[..., torch.arange(0, inputs, FP8_BLOCKS.block) // block[1]]
        factors = factors[:, torch.arange(outputs) // block[0]].expand(len(bits), -1, -1)
        size = len(bits) * outputs, inputs
        return Minifloats("FP8", size, bits.flatten(0, 1), factors.flatten(0, 1))

    return replace(
        source, shape=shape, coding=replace(coding, transposed=transposed), read_coded=read
    )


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
    coding = replace(MXFP4 if microscaled else NVFP4, transposed=layout != "plain")
    read = partial(_fp4, pieces, layout, microscaled)
    expand = partial(_expanded, pieces, layout, microscaled, shape)
    return Source(expand, scheme.name, shape, coding=coding, read_coded=read)


def _fp4(pieces: Mapping[str, Source], layout: Fp4Layout, microscaled: bool) -> Minifloats:
    if "scales" not in pieces:
        raise ValueError("it has no scales")
    values, scales = _tensor(pieces["values"]), _tensor(pieces["scales"])
    if layout == "blocks":
        values = values.flatten(2)
    elif layout == "transposed":
        values, scales = values.mT, scales.mT
    coding = MXFP4 if microscaled else NVFP4
    if values.shape != (*scales.shape[:-1], scales.shape[-1] * coding.block // 2):
        raise ValueError("its blocks and its scales differ in shape")
    types = (torch.uint8, torch.float8_e8m0fnu) if microscaled else (torch.float8_e4m3fn,)
    if values.dtype != torch.uint8 or scales.dtype not in types:
        raise ValueError(f"it has blocks of {values.dtype} and scales of {scales.dtype}")
    bits = values.flatten(0, -2).contiguous(), scales.view(torch.uint8).flatten(0, -2).contiguous()
    shape = len(bits[0]), 2 * values.shape[-1]
    if microscaled:
        return Minifloats("MXFP4", shape, *bits)
    if "multiplier" in pieces:
        factors = _tensor(pieces["multiplier"]).float()
    elif "divisor" in pieces:
        factors = _tensor(pieces["divisor"]).float().reciprocal()
    else:
        raise ValueError("it has no global scale")
    each = factors.reshape(-1, 1).expand(values.shape[:-2].numel(), values.shape[-2])
    return Minifloats("NVFP4", shape, *bits, each.flatten().contiguous())


def _expanded(
    pieces: Mapping[str, Source], layout: Fp4Layout, microscaled: bool, shape: tuple[int, ...]
) -> Tensor:
    """MXFP4 is exact in bfloat16. A stack is expanded one expert at a time."""
    matrix = _fp4(pieces, layout, microscaled)
    (rows, inputs), outputs = matrix.shape, shape[-2 if layout == "plain" else -1]
    result = torch.empty(matrix.shape, dtype=torch.bfloat16 if microscaled else torch.float32)
    for start in range(0, rows, outputs):
        own = slice(start, start + outputs)
        factors = None if matrix.row_scales is None else matrix.row_scales[own]
        fields = matrix.values[own], matrix.scales[own], factors
        result[own] = Minifloats(matrix.kind, (outputs, inputs), *fields).unpack()
    result = result.view(*shape[:-2], outputs, inputs)
    return result if layout == "plain" else result.mT


def _tensor(piece: Source) -> Tensor:
    return torch.as_tensor(piece.read())
