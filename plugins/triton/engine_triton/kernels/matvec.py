"""Products of a few rows with quantised weights, where only the memory's speed should count.

The tensor cores get the levels as they are, a span at a time, and the scales are applied to their
sums. That takes half the instructions of making each weight, and rounds none. Each warp has a
block of inputs of its own, so a program needs few outputs, and no other program's sums.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import let_next_start, wait_for_inputs
from engine_triton.kernels import pairs
from engine_triton.kernels.dequantize import (
    Packed,
    e4m3_over_256,
    float_levels,
    in_fours,
    load_codes,
    load_scales,
    prefetch_codes,
)
from engine_triton.layouts import QuantizedWeight


@dataclass(frozen=True)
class Strip:
    rows: int
    outputs: int
    warps: int
    stages: int
    ahead: int = 0


def multiply(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, gpu: Gpu, strip: Strip
) -> None:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    _matvec[(triton.cdiv(outputs, strip.outputs),)](
        x, Packed.of(weight), bias, out, rows, outputs, x.stride(0), out.stride(0),
        INPUTS=inputs, LAYOUT=weight.layout, ROWS=strip.rows, TILE=strip.outputs,
        BLOCKS=strip.warps, STAGES=strip.stages, AHEAD=strip.ahead,
        num_warps=strip.warps, **overlap.options(gpu),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _matvec(
    x: tl.tensor, weight: Packed, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, stride: tl.tensor, out_stride: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    BLOCKS: tl.constexpr, STAGES: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, output = tl.arange(0, ROWS), tl.program_id(0) * TILE + tl.arange(0, TILE)
    readable = tl.minimum(output, outputs - 1)
    if AHEAD:
        prefetch_codes(weight, readable, 0, INPUTS, LAYOUT, AHEAD, OVERLAP)
    wait_for_inputs(OVERLAP, False)
    inputs, live = x + row[None, :, None] * stride, (row < rows)[None, :, None]
    spans: tl.constexpr = 1 if LAYOUT.levels == "e4m3" else 128 // LAYOUT.span
    sums = tl.zeros([spans * BLOCKS, TILE, ROWS], tl.float32)
    for first in tl.range(0, (INPUTS + 127) // 128, BLOCKS, num_stages=STAGES):
        if LAYOUT.levels == "e4m3":
            sums += _fp8_sums(inputs, live, weight, readable, first, INPUTS, LAYOUT, BLOCKS)
        else:
            sums = _add_sums(sums, inputs, live, weight, readable, first, INPUTS, LAYOUT, BLOCKS)
    let_next_start(OVERLAP)
    result = tl.sum(sums, axis=0)
    if bias is not None:
        result += tl.load(bias + readable).to(tl.float32)[:, None]
    target = out + row[None, :] * out_stride + output[:, None]
    tl.store(
        target, result.to(out.dtype.element_ty), (row < rows)[None, :] & (output < outputs)[:, None]
    )


@triton.jit
def _load_rows(
    inputs: tl.tensor, live: tl.tensor, first: tl.tensor,
    INPUTS: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCKS * 128 / WIDTH, rows, WIDTH]"""
    starts = first * 128 + tl.arange(0, BLOCKS * 128 // WIDTH) * WIDTH
    column = starts[:, None, None] + tl.arange(0, WIDTH)[None, None, :]
    if INPUTS % (BLOCKS * 128):
        live &= column < INPUTS
    return tl.load(inputs + column, live, other=0.0)


@triton.jit
def _add_sums(
    sums: tl.tensor, inputs: tl.tensor, live: tl.tensor,
    weight: Packed, output: tl.tensor, first: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first axis counts spans, then blocks: so a warp keeps its block."""
    dtype: tl.constexpr = inputs.dtype.element_ty
    span: tl.constexpr = LAYOUT.span
    spans: tl.constexpr = 128 // span
    rows: tl.constexpr = inputs.shape[1]
    outputs: tl.constexpr = output.shape[0]
    # Read 16 inputs at a time, the rows lie in different banks of shared memory.
    values = _load_rows(inputs, live, first, INPUTS, BLOCKS, 16)
    values = tl.permute(tl.reshape(values, [BLOCKS, spans, span // 16, rows, 16]), (1, 0, 2, 4, 3))
    values = tl.reshape(values, [spans * BLOCKS, span, rows])

    codes = load_codes(weight, output, first * 4, INPUTS, LAYOUT, BLOCKS * 4, dtype)
    raised: tl.constexpr = pairs.serve(LAYOUT, dtype) and LAYOUT.levels == "integer"
    if raised:
        levels = pairs.halves(codes, dtype)
    elif pairs.serve(LAYOUT, dtype):
        levels = pairs.halves(pairs.e2m1(codes, dtype), dtype)
    else:
        levels = float_levels(codes, LAYOUT).to(dtype)
    levels = tl.reshape(tl.permute(levels, (2, 0, 1, 3, 4, 5)), [spans * BLOCKS, outputs, span])
    # What the levels are too high by is taken off with the sum of the inputs.
    excess: tl.constexpr = (1 << dtype.fp_mantissa_width) + LAYOUT.zero if raised else 1
    if raised or LAYOUT.offset != "":
        lowered = tl.dot(tl.full(levels.shape, -excess, tl.float32).to(dtype), values)
    if LAYOUT.run == 2:
        values = tl.permute(in_fours(tl.permute(values, (0, 2, 1))), (0, 2, 1))
    levels = in_fours(levels)
    products = tl.dot(levels, values, lowered) if raised else tl.dot(levels, values)

    scale, offset = load_scales(weight, output, first * 4, INPUTS, LAYOUT, BLOCKS * 4, -1 / excess)
    sums += products * tl.reshape(tl.permute(scale, (2, 0, 1)), [spans * BLOCKS, outputs, 1])
    if LAYOUT.offset != "":
        sums += lowered * tl.reshape(tl.permute(offset, (2, 0, 1)), [spans * BLOCKS, outputs, 1])
    return sums


@triton.jit
def _fp8_sums(
    inputs: tl.tensor, live: tl.tensor, weight: Packed, output: tl.tensor, first: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    blocks: tl.constexpr = (INPUTS + 127) // 128
    values = _load_rows(inputs, live, first, INPUTS, BLOCKS, 128)
    block, output = first + tl.arange(0, BLOCKS)[:, None, None], output[None, :, None]
    if blocks % BLOCKS:
        block = tl.minimum(block, blocks - 1)
    cells = weight.codes + output.to(tl.int64) * (blocks * 128) + tl.arange(0, 128)[None, None, :]
    levels = tl.load(cells + block * 128)
    scales = weight.scales + output // LAYOUT.scale_rows
    scale = tl.load(scales + block * weight.scale_stride if LAYOUT.span else scales)
    if levels.dtype == tl.uint8:
        levels, scale = e4m3_over_256(levels.to(tl.int32)), scale * 256
    return tl.dot(levels.to(tl.float32).to(values.dtype), tl.permute(values, (0, 2, 1))) * scale
