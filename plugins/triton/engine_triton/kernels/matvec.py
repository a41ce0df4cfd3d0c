"""Products of a few rows with quantised weights, where only the memory's speed should count.

The tensor cores get the levels as they are, a span at a time, and the scales are applied to their
sums. That takes half the instructions of making each weight, and rounds none. Each warp has a
block of inputs of its own, so a program needs few outputs, and no other program's sums.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import constexpr_function

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import let_next_start, wait_for_inputs
from engine_triton.kernels import pairs
from engine_triton.kernels.dequantize import (
    Packed,
    float_levels,
    fp8_levels,
    in_fours,
    load_codes,
    load_scales,
    prefetch_codes,
)
from engine_triton.layouts import Layout, QuantizedWeight


@dataclass(frozen=True)
class Strip:
    rows: int
    outputs: int
    warps: int
    stages: int


def candidates(rows: int, weight: QuantizedWeight, gpu: Gpu) -> list[Strip]:
    """For 1 row or up to 8. The first gives each processor about 16 warps."""
    outputs, inputs = weight.shape
    rows = 8 if weight.layout.levels == "e4m3" else rows
    long, plain, wide = Strip(rows, 16, 8, 3), Strip(rows, 16, 4, 4), Strip(rows, 32, 4, 3)
    if outputs > 64 * gpu.processors:
        return [wide, plain]
    return [long, plain] if outputs <= 32 * gpu.processors and inputs >= 2048 else [plain, wide]


def multiply(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, gpu: Gpu, strip: Strip
) -> None:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    # Without a limit, Blackwell's assembler spills a few registers to reach a rounder number.
    limit = 255 if gpu.capability >= (10, 0) else None
    _matvec[(triton.cdiv(outputs, strip.outputs),)](
        x, Packed.of(weight), bias, out, rows, outputs, x.stride(0), out.stride(0),
        INPUTS=inputs, LAYOUT=weight.layout, ROWS=strip.rows, TILE=strip.outputs,
        BLOCKS=strip.warps, STAGES=strip.stages,
        num_warps=strip.warps, maxnreg=limit, **overlap.options(gpu),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _matvec(
    x: tl.tensor, weight: Packed, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, stride: tl.tensor, out_stride: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    BLOCKS: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, output = tl.arange(0, ROWS), tl.program_id(0) * TILE + tl.arange(0, TILE)
    readable = tl.minimum(output, outputs - 1)
    prefetch_codes(weight, readable, 0, INPUTS, LAYOUT, 8, OVERLAP)
    wait_for_inputs(OVERLAP, False)
    inputs, live = x + row[None, :, None] * stride, (row < rows)[None, :, None]
    spans: tl.constexpr = 1 if LAYOUT.levels == "e4m3" or ROWS == 1 else 128 // LAYOUT.span
    sums = tl.zeros([spans * BLOCKS, TILE, 8 if ROWS == 1 else ROWS], tl.float32)
    for first in tl.range(0, (INPUTS + 127) // 128, BLOCKS, num_stages=STAGES):
        if LAYOUT.levels == "e4m3":
            sums += _fp8_sums(inputs, live, weight, readable, first, INPUTS, LAYOUT, BLOCKS)
        elif ROWS == 1:
            sums = _add_one_row(sums, x, weight, readable, first, INPUTS, LAYOUT, BLOCKS)
        else:
            sums = _add_rows(sums, inputs, live, weight, readable, first, INPUTS, LAYOUT, BLOCKS)
    let_next_start(OVERLAP)
    result = tl.sum(tl.sum(sums, axis=2, keep_dims=True) if ROWS == 1 else sums, axis=0)
    if bias is not None:
        result += tl.load(bias + readable).to(tl.float32)[:, None]
    target, inside = out + row[None, :] * out_stride + output[:, None], (output < outputs)[:, None]
    tl.store(target, result.to(out.dtype.element_ty), inside & (row < rows)[None, :])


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
def _add_rows(
    sums: tl.tensor, inputs: tl.tensor, live: tl.tensor,
    weight: Packed, output: tl.tensor, first: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A product for each span. The first axis counts spans, then blocks: a warp keeps its block."""
    span: tl.constexpr = LAYOUT.span
    products: tl.constexpr = sums.shape[0]
    outputs: tl.constexpr = sums.shape[1]
    rows: tl.constexpr = sums.shape[2]
    # Read 16 inputs at a time, the rows lie in different banks of shared memory.
    values = _load_rows(inputs, live, first, INPUTS, BLOCKS, 16)
    values = tl.reshape(values, [BLOCKS, 128 // span, span // 16, rows, 16])
    values = tl.reshape(tl.permute(values, (1, 0, 3, 2, 4)), [products, rows, span])
    levels, scale, offset = _load_weights(
        weight, output, first, INPUTS, LAYOUT, BLOCKS, values.dtype
    )
    levels = tl.reshape(tl.permute(levels, (2, 0, 1, 3, 4, 5)), [products, outputs, span])
    scale = tl.reshape(tl.permute(scale, (2, 0, 1)), [products, outputs, 1])
    offset = tl.reshape(tl.permute(offset, (2, 0, 1)), [products, outputs, 1])
    return _add(sums, levels, values, scale, offset, LAYOUT)


@triton.jit
def _add_one_row(
    sums: tl.tensor, x: tl.tensor, weight: Packed, output: tl.tensor, first: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A product for each block. A tensor core takes eight rows: each gets 16 of the inputs, and
    zeros for the rest. So every sum that it makes is used, and each thread has few to scale."""
    row = tl.arange(0, 8)[None, :, None]
    own = tl.arange(0, BLOCKS * 8)[:, None, None] % 8 == row
    values = tl.reshape(_load_rows(x + row * 0, own, first, INPUTS, BLOCKS, 16), [BLOCKS, 8, 8, 16])
    values = tl.reshape(tl.permute(values, (0, 2, 1, 3)), [BLOCKS, 8, 128])
    levels, scale, offset = _load_weights(
        weight, output, first, INPUTS, LAYOUT, BLOCKS, values.dtype, True
    )
    levels = tl.reshape(levels, [BLOCKS, sums.shape[1], 128])
    if LAYOUT.span == 32:
        scale, offset = tl.interleave(scale, scale), tl.interleave(offset, offset)
    return _add(sums, levels, values, scale, offset, LAYOUT)


@constexpr_function
def _excess(layout: Layout, dtype: tl.dtype) -> int:
    """What `_load_weights` makes every level too high by."""
    raised = pairs.serve(layout, dtype) and layout.levels == "integer"
    return (1 << dtype.fp_mantissa_width) + layout.zero if raised else 0


@triton.jit
def _load_weights(
    weight: Packed, output: tl.tensor, first: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, BLOCKS: tl.constexpr, DTYPE: tl.constexpr,
    SHARED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Levels, scales and offsets, as `_add` wants them, but with axes [blocks, outputs, spans]."""
    codes = load_codes(weight, output, first * 4, INPUTS, LAYOUT, BLOCKS * 4, DTYPE)
    excess: tl.constexpr = _excess(LAYOUT, DTYPE)
    if excess:
        levels = pairs.halves(codes, DTYPE)
    elif pairs.serve(LAYOUT, DTYPE):
        levels = pairs.halves(pairs.e2m1(codes, DTYPE), DTYPE)
    else:
        levels = float_levels(codes, LAYOUT).to(DTYPE)
    times: tl.constexpr = -1 / excess if excess else 1.0
    scale, offset = load_scales(
        weight, output, first * 4, INPUTS, LAYOUT, BLOCKS * 4, times, SHARED
    )
    return levels, scale, offset


@triton.jit
def _add(
    sums: tl.tensor, levels: tl.tensor, values: tl.tensor, scale: tl.tensor, offset: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the products of [n, outputs, inputs] and [n, rows, inputs]."""
    natural, reordered = tl.permute(values, (0, 2, 1)), tl.permute(in_fours(values), (0, 2, 1))
    excess: tl.constexpr = _excess(LAYOUT, values.dtype)
    # The sums of the values serve both the excess and the offsets. They take the order that the
    # levels do not: an operand of two products would not be loaded ahead.
    totals = tl.zeros_like(sums)
    if excess or LAYOUT.offset != "":
        constant = tl.full(levels.shape, -excess if excess else 1, tl.float32).to(values.dtype)
        totals = tl.dot(constant, natural if LAYOUT.run == 2 else reordered)
    start = totals if excess else tl.zeros_like(sums)
    sums += scale * tl.dot(in_fours(levels), reordered if LAYOUT.run == 2 else natural, start)
    if LAYOUT.offset != "":
        sums += offset * totals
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
    return tl.dot(fp8_levels(levels).to(values.dtype), tl.permute(values, (0, 2, 1))) * scale
