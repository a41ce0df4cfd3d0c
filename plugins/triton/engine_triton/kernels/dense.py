"""Products with floating-point weights, and the gated activation that may follow one."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine.plugin import Activation
from engine_attention.hardware import Gpu
from engine_attention.overlap import let_next_start, prefetch, wait_for_inputs
from engine_attention.tuning import Tuner
from engine_triton.kernels.activation import gated_act
from engine_triton.kernels.tiles import (
    Tile,
    accumulate,
    describe_weight,
    finish,
    has_bulk_loads,
    only_tile,
    weight_rows,
)

_PREFETCH_BYTES = 2**16  # Of a program's weights, asked for while the kernel before it ends.


def linear(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    gpu: Gpu,
    tuner: Tuner,
    kind: Activation | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x times the matrix's transpose, plus the bias, through the gated activation of that kind.
    `out` may have another dtype: the result is rounded to x's first."""
    rows, bulk = x.shape[0], has_bulk_loads(gpu, x, matrix)
    only = only_tile(gpu, x.dtype, tuner.invariant)
    tiles: list[Tile | None] = [only] if only else [*candidates(rows, gpu, bulk)]
    if not tuner.invariant:
        tiles.insert(0, None)  # The vendor's.
    # How the tiles fall on the processors changes with every 128 rows.
    size = triton.next_power_of_2(max(rows, 16)) if rows < 128 else min(-(-rows // 128), 17) * 128
    written = x.dtype if out is None else out.dtype
    key = "linear", size, *matrix.shape, kind, x.dtype, written, bulk
    run = partial(multiply, x, matrix, bias, gpu, kind, out)
    return run(tuner.choose(key, tiles, run))


def candidates(rows: int, gpu: Gpu, bulk: bool) -> list[Tile]:
    few = min(max(triton.next_power_of_2(rows), 16), 64)
    if not bulk:
        stages = 3 if gpu.vendor == "nvidia" else 2
        if rows <= 64:
            return [Tile(few, 64, 128, 4, stages), Tile(few, 32, 128, 4, stages)]
        return [Tile(128, 128, 64, 8, stages), Tile(64, 64, 64, 4, stages)]
    if rows <= 64:
        return [
            Tile(few, 32, 256, 4, 4, True),
            Tile(few, 64, 128, 4, 5, True),
            Tile(few, 128, 128, 4, 3, True),
            Tile(few, 16, 256, 4, 6 if few < 64 else 4, True),
        ]
    large = [Tile(128, 256, 64, 8, 3, True), Tile(128, 128, 64, 4, 4, True)]
    if rows > 1024:
        return large
    return [Tile(128, 64, 128, 4, 4, True), Tile(64, 64, 128, 4, 5, True), *large]


def multiply(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    gpu: Gpu,
    kind: Activation | None,
    out: Tensor | None,
    tile: Tile | None,
) -> Tensor:
    if tile is None:
        result = torch.nn.functional.linear(x, matrix, bias)
        result = gated_act(kind, result, gpu) if kind else result
        return result if out is None else out.copy_(result)
    (rows, inputs), halves = x.shape, 2 if kind else 1
    width = matrix.shape[0] // halves
    out = x.new_empty(rows, width) if out is None else out
    x_bulk = matrix_bulk = None
    if tile.bulk:
        x_bulk = TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs])
        matrix_bulk = describe_weight(matrix, width, halves, tile)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(width * halves, tile.outputs)
    # One program fills a processor. Going on to another tile, it loads while it stores.
    resident = tile.bulk and tile.rows * tile.outputs >= 2**15
    _dense[(min(tiles, gpu.processors) if resident else tiles,)](
        x, matrix, x_bulk, matrix_bulk, bias, out, rows, width, inputs, x.stride(0),
        KIND=kind or "", EVEN=inputs % tile.inputs == 0, RESIDENT=resident,
        AHEAD=_PREFETCH_BYTES // tile.outputs // 128 if tile.rows <= 64 else 0,
        **tile.options(gpu),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _dense(
    x: tl.tensor, matrix: tl.tensor, x_bulk: tl.tensor, matrix_bulk: tl.tensor,
    bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, width: tl.tensor, inputs: tl.tensor, stride: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    EVEN: tl.constexpr, SWAPPED: tl.constexpr, RESIDENT: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`width` is that of the result. AHEAD counts the lines of each weight row to prefetch."""
    halves: tl.constexpr = 1 if KIND == "" else 2
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(width, TILE // halves)
    if AHEAD:
        _, first = _place(tl.program_id(0), rows, width, ROWS, TILE // halves)
        starts = matrix + weight_rows(first, width, TILE, halves).to(tl.int64) * inputs
        line = tl.minimum(tl.arange(0, AHEAD) * 64, inputs - 1)
        prefetch(starts[:, None] + line[None, :], OVERLAP)
    wait_for_inputs(OVERLAP, False)
    if RESIDENT:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _one_tile(
                tile, x, matrix, x_bulk, matrix_bulk, bias, out, rows, width, inputs, stride,
                KIND, ROWS, TILE, DEPTH, EVEN, SWAPPED, False,
            )  # fmt: skip
    else:
        _one_tile(
            tl.program_id(0), x, matrix, x_bulk, matrix_bulk, bias, out, rows, width, inputs,
            stride, KIND, ROWS, TILE, DEPTH, EVEN, SWAPPED, OVERLAP,
        )  # fmt: skip


@triton.jit
def _place(
    tile: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, RESULTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and first result. Bands of 16 tiles of rows stay in the L2 cache while
    the weight passes."""
    in_band = 16 * tl.cdiv(width, RESULTS)
    band, place = tile // in_band * 16, tile % in_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band, 16)
    return (band + place % height) * ROWS, place // height * RESULTS


@triton.jit
def _one_tile(
    tile: tl.tensor, x: tl.tensor, matrix: tl.tensor, x_bulk: tl.tensor, matrix_bulk: tl.tensor,
    bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, width: tl.tensor, inputs: tl.tensor, stride: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    EVEN: tl.constexpr, SWAPPED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    halves: tl.constexpr = 1 if KIND == "" else 2
    first_row, first = _place(tile, rows, width, ROWS, TILE // halves)
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    output = weight_rows(first, width, TILE, halves)
    result = tl.zeros([TILE, ROWS] if SWAPPED else [ROWS, TILE], tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH)):
        if x_bulk is not None:
            values = x_bulk.load([first_row, step * DEPTH])
            weights = tl.reshape(matrix_bulk.load([0, first, step * DEPTH]), [TILE, DEPTH])
        else:
            column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
            inside = (column < inputs) | EVEN
            values = tl.load(x + row * stride + column, inside & (row < rows), other=0.0)
            cells = matrix + output.to(tl.int64)[:, None] * inputs + column
            weights = tl.load(cells, inside, other=0.0)
        result = accumulate(values, weights, result, SWAPPED)
    let_next_start(OVERLAP)
    added = None if bias is None else tl.load(bias + output)
    result = finish(result, added, x.dtype.element_ty, SWAPPED, KIND, 0.0, 0.0)
    place = first + tl.arange(0, TILE // halves)[None, :]
    tl.store(
        out + row * width + place, result.to(out.dtype.element_ty), (row < rows) & (place < width)
    )
