"""Products of many rows with 8-bit float weights, on the 8-bit tensor cores.

The rows are rounded to 8 bits too, with a scale for each span of inputs that the weight has.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import let_next_start, wait_for_inputs
from engine_attention.tuning import Tuner
from engine_triton.kernels.tiles import Tile, has_bulk_loads
from engine_triton.layouts import BLOCK, QuantizedWeight


def linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, gpu: Gpu, tuner: Tuner
) -> None:
    """Write x, [rows, inputs], times the weight's transpose, plus the bias."""
    size = min(triton.next_power_of_2(x.shape[0]), 2048)
    run = partial(multiply, *round_rows(x, weight, gpu), weight, bias, out, gpu)
    key = "fp8", size, *weight.shape, weight.layout, x.dtype
    run(tuner.choose(key, candidates(size, weight, gpu), run))


def candidates(rows: int, weight: QuantizedWeight, gpu: Gpu) -> list[Tile]:
    bulk = has_bulk_loads(gpu, weight.tensors[0])
    stages = 4 if bulk else 3 if gpu.vendor == "nvidia" else 2
    if weight.layout.span and weight.layout.scale_rows == 1:  # Its scales fill the registers.
        return [Tile(128, 64, BLOCK, 8, stages, bulk), Tile(64, 64, BLOCK, 4, stages, bulk)]
    if not bulk:
        return [Tile(64, 128, BLOCK, 4, stages), Tile(128, 128, BLOCK, 8, stages)]
    small, square = Tile(64, 128, BLOCK, 4, 4, True), Tile(128, 128, BLOCK, 8, 4, True)
    if rows * weight.shape[0] < 128 * 128 * gpu.processors:
        return [small, square, Tile(64, 64, BLOCK, 4, 4, True)]
    if weight.layout.span and gpu.capability >= (10, 0):  # A wider tile would spill.
        return [square, small]
    wide = Tile(128, 256, BLOCK, 8, 4, True)
    if rows * weight.shape[0] < 128 * 512 * gpu.processors:
        return [square, wide, small]
    return [wide, square, small]


def round_rows(x: Tensor, weight: QuantizedWeight, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """x as the weight's values are, [rows, padded inputs], and its scales, [spans, padded rows]."""
    (rows, inputs), (matrix, weight_scales) = x.shape, weight.tensors
    width, spans = matrix.shape[1], weight_scales.shape[0]
    values = matrix.new_empty(rows, width)
    scales = weight_scales.new_empty(spans, rows + -rows % 16)
    span = weight.layout.span or triton.next_power_of_2(width)
    together = max(1, 2048 // span)
    _round[triton.cdiv(rows, together), spans](
        x, values, scales, rows, x.stride(0), scales.stride(0),
        INPUTS=inputs, WIDTH=width, ROWS=together, SPAN=span, LARGEST=torch.finfo(matrix.dtype).max,
        num_warps=4 if span <= 4096 else 16, **overlap.options(gpu),
    )  # fmt: skip
    return values, scales


def multiply(
    values: Tensor, scales: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor,
    gpu: Gpu, tile: Tile,
) -> None:  # fmt: skip
    (rows, outputs), (matrix, weight_scales) = out.shape, weight.tensors
    left: Tensor | TensorDescriptor = values
    right: Tensor | TensorDescriptor = matrix
    if tile.bulk:
        left = TensorDescriptor.from_tensor(values, [tile.rows, BLOCK])
        right = TensorDescriptor.from_tensor(
            matrix, [min(tile.outputs, BLOCK) if weight.layout.span else tile.outputs, BLOCK]
        )
    _fp8_matmul[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs),)](
        left, scales, right, weight_scales, bias, out,
        rows, outputs, scales.stride(0), weight_scales.stride(0), out.stride(0),
        WIDTH=matrix.shape[1], LAYOUT=weight.layout, ROWS=tile.rows, TILE=tile.outputs,
        BULK=tile.bulk, num_warps=tile.warps, num_stages=tile.stages, **overlap.options(gpu),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _round(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, stride: tl.tensor, scale_stride: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
    LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tiles of rows, spans)."""
    wait_for_inputs(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    wide = tl.load(x + row * stride + column, (row < rows) & (column < INPUTS), 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), axis=1, keep_dims=True), 1e-30) / LARGEST
    narrow = (wide * (1 / scale)).to(values.dtype.element_ty)
    tl.store(values + row * WIDTH + column, narrow, (row < rows) & (column < WIDTH))
    tl.store(scales + tl.program_id(1) * scale_stride + row, scale, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _fp8_matmul(
    x: tl.tensor, x_scales: tl.tensor, matrix: tl.tensor, scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    x_scale_stride: tl.tensor, scale_stride: tl.tensor, out_stride: tl.tensor,
    WIDTH: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    BULK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    # Bands of 16 tiles of rows stay in the L2 cache while the weight passes.
    in_band = 16 * tl.cdiv(outputs, TILE)
    band, place = tl.program_id(0) // in_band * 16, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band, 16)
    first_row, first = (band + place % height) * ROWS, place // height * TILE
    row = first_row + tl.arange(0, ROWS)
    x_scales += tl.minimum(row, rows - 1)
    # Two tiles side by side share the rows, and take turns with the registers for a span's sums.
    twin: tl.constexpr = LAYOUT.span > 0 and TILE > 128
    EACH: tl.constexpr = TILE // 2 if twin else TILE
    wait_for_inputs(OVERLAP, False)
    result, second = tl.zeros([ROWS, EACH], tl.float32), tl.zeros([ROWS, EACH], tl.float32)
    shared: tl.constexpr = LAYOUT.scale_rows
    x_scale = tl.load(x_scales)[:, None]
    scale = _scale(scales, first, outputs, shared, EACH)
    second_scale = _scale(scales, first + EACH, outputs, shared, EACH)
    for step in range(WIDTH // 128):
        values = _load(x, first_row, rows, step, WIDTH, ROWS, BULK)
        weights = _load(matrix, first, outputs, step, WIDTH, EACH, BULK)
        if LAYOUT.span:  # Scales are loaded a step ahead, so nothing waits for them.
            after = tl.minimum(step + 1, WIDTH // 128 - 1)
            x_now, x_scale = x_scale, tl.load(x_scales + after * x_scale_stride)[:, None]
            next_scales = scales + after * scale_stride
            now, scale = scale, _scale(next_scales, first, outputs, shared, EACH)
            result += tl.dot(values, tl.trans(weights)) * (x_now * now)
            if twin:
                weights = _load(matrix, first + EACH, outputs, step, WIDTH, EACH, BULK)
                now = second_scale
                second_scale = _scale(next_scales, first + EACH, outputs, shared, EACH)
                second += tl.dot(values, tl.trans(weights)) * (x_now * now)
        else:
            result = tl.dot(values, tl.trans(weights), result)
    let_next_start(OVERLAP)
    if LAYOUT.span == 0:
        result *= x_scale * scale
    targets = out + row.to(tl.int64)[:, None] * out_stride
    _store(targets, result, bias, row < rows, first, outputs)
    if twin:
        _store(targets, second, bias, row < rows, first + EACH, outputs)


@triton.jit
def _load(
    source: tl.tensor, first: tl.tensor, count: tl.tensor, step: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BULK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if BULK:
        tile = source.load([first, step * 128])
    else:
        row = tl.minimum(first + tl.arange(0, ROWS), count - 1).to(tl.int64)
        tile = tl.load(source + row[:, None] * WIDTH + (step * 128 + tl.arange(0, 128))[None, :])
    return tile


@triton.jit
def _scale(
    scales: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    SHARED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """One number if the tile's outputs share it, and else [1, TILE]."""
    output = first if SHARED >= TILE else first + tl.arange(0, TILE)[None, :]
    return tl.load(scales + tl.minimum(output, outputs - 1) // SHARED)


@triton.jit
def _store(
    targets: tl.tensor, result: tl.tensor, bias: tl.tensor,
    live: tl.tensor, first: tl.tensor, outputs: tl.tensor,
) -> None:  # fmt: skip
    output = first + tl.arange(0, result.shape[1])[None, :]
    if bias is not None:
        result += tl.load(bias + output, output < outputs).to(tl.float32)
    tl.store(
        targets + output, result.to(targets.dtype.element_ty), live[:, None] & (output < outputs)
    )
