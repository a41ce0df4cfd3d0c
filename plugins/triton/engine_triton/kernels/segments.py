"""The matmul in which each row chooses its matrices, for experts and adapters.

Each choice is a (row, k) pair. One kernel orders the pairs by matrix, and a second takes tiles of
pairs that share one, so a matrix is read once a tile. The grids depend on shapes alone.
"""

from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.plugin import Weight
from engine_attention.hardware import Gpu
from engine_attention.overlap import let_next_start, wait_for_inputs
from engine_attention.tuning import Tuner
from engine_triton.kernels.choices import Choices, sort_choices, tile_of_pairs
from engine_triton.kernels.dequantize import Packed, load_tile
from engine_triton.kernels.norm import mix
from engine_triton.kernels.tiles import (
    PLAIN,
    Gate,
    Tile,
    accumulate,
    all_registers,
    describe_weight,
    finish,
    has_bulk_loads,
    only_tile,
    weight_rows,
)
from engine_triton.layouts import QuantizedWeight


def segment_linear(
    x: Tensor,
    weight: Weight,
    choices: Choices,
    bias: Tensor | None,
    gpu: Gpu,
    tuner: Tuner,
    gate: Gate = PLAIN,
) -> Tensor:
    """x, [rows, k or 1, inputs], times the transposes of the chosen matrices, plus their biases,
    through the gate."""
    rows, k, matrices = len(x), choices.segments.shape[1], choices.matrices
    layout = weight.layout if isinstance(weight, QuantizedWeight) else None
    bulk = layout is None and has_bulk_loads(gpu, weight.tensors[0])
    only = only_tile(gpu, x.dtype, tuner.invariant)
    tiles = [only] if only else candidates(rows * k / matrices, weight.shape[1], gpu, bulk)

    @cache
    def spread() -> Choices:
        """Tiles are timed in a step of padding, whose rows all choose alike."""
        draws = torch.rand(rows, max(matrices, k), generator=torch.Generator().manual_seed(0))
        return sort_choices(draws.topk(k).indices.int().to(x.device), rows, matrices, gpu)

    run = partial(multiply, x, weight, bias, gpu, gate)
    key = "experts", triton.next_power_of_2(rows), k, matrices, *weight.shape, layout, gate.kind
    return run(choices, tuner.choose((*key, x.dtype), tiles, lambda tile: run(spread(), tile)))


def candidates(share: float, inputs: int, gpu: Gpu, bulk: bool) -> list[Tile]:
    """`share` is the mean number of pairs that choose a matrix."""
    rows = 16 if share <= 8 else 32 if share <= 16 else 64
    stages = 3 if gpu.vendor == "nvidia" else 1
    if inputs <= 64:
        return [Tile(rows, 64, 64, 4, stages)]
    if not bulk:  # Quantised weights stay in registers only if a step takes 128 inputs or more.
        return [
            Tile(rows, 64, depth, 4, stages, swap=True) for depth in (128, 256)[: 1 + (rows < 64)]
        ]
    if share <= 32:
        return [
            Tile(rows, 64, 128, 4, 4, True),
            Tile(rows, 32, 256, 4, 4, True),
            Tile(rows, 128, 128, 4, 3, True),
        ]
    return [
        Tile(128, 128, 64, 4, 3, True),
        Tile(128, 256, 64, 8, 4, True),
        Tile(64, 128, 64, 4, 4, True),
    ]


def multiply(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    gpu: Gpu,
    gate: Gate,
    choices: Choices,
    tile: Tile,
) -> Tensor:
    rows, k, groups = len(x), choices.segments.shape[1], choices.matrices + 1
    outputs, pairs, halves = weight.shape[0] // choices.matrices, rows * k, 2 if gate.kind else 1
    matrix = matrix_bulk = packed = layout = None
    if isinstance(weight, QuantizedWeight):
        packed, layout = Packed.of(weight), weight.layout
    elif tile.bulk:
        matrix_bulk = describe_weight(weight.tensors[0], outputs // halves, halves, tile)
    else:
        matrix = weight.tensors[0]
    out = x.new_empty(rows, k, outputs // halves)
    tiles = min(pairs, pairs // tile.rows + groups) if choices.order is not None else pairs
    _multiply[(tiles * triton.cdiv(outputs, tile.outputs),)](
        x, matrix, matrix_bulk, packed, bias, out, choices.segments, choices.order, choices.counts,
        x.stride(0), x.stride(1) if x.shape[1] > 1 else 0,
        K=k, GROUPS=groups, GROUPS_WIDTH=triton.next_power_of_2(groups),
        OUTPUTS=outputs, INPUTS=weight.shape[1], LAYOUT=layout,
        KIND=gate.kind, SLOPE=gate.slope, LIMIT=gate.limit, **tile.options(gpu),
    )  # fmt: skip
    return out


def weighted_sum(x: Tensor, weights: Tensor, gpu: Gpu) -> Tensor:
    """The sum over k of x, [rows, k, width], times weights, [rows, k], in float32."""
    rows, k, width = x.shape
    out = x.new_empty(rows, width)
    _weighted_sum[rows, triton.cdiv(width, 1024)](
        x, weights, out, *x.stride()[:2], weights.expand(rows, k).stride(0),
        K=k, WIDTH=width, BLOCK=1024, **all_registers(gpu),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["segments"])
def _multiply(
    x: tl.tensor, matrix: tl.tensor, matrix_bulk: tl.tensor, packed: Packed,
    bias: tl.tensor, out: tl.tensor, segments: tl.tensor, order: tl.tensor, counts: tl.tensor,
    stride: tl.tensor, k_stride: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, GROUPS_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LAYOUT: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, SWAPPED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs take the same pairs, and the next tile of outputs."""
    halves: tl.constexpr = 1 if KIND == "" else 2
    width: tl.constexpr = OUTPUTS // halves
    across: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    dtype: tl.constexpr = out.dtype.element_ty
    wait_for_inputs(OVERLAP, False)
    group, pair, live = tile_of_pairs(
        tl.program_id(0) // across, segments, order, counts, GROUPS, GROUPS_WIDTH, ROWS
    )
    if group >= GROUPS:
        return
    inputs = x + (pair // K * stride + pair % K * k_stride)[:, None]
    first = tl.program_id(0) % across * (TILE // halves)
    stacked = (group - 1).to(tl.int64) * OUTPUTS + weight_rows(first, width, TILE, halves)

    result = tl.zeros([TILE, ROWS] if SWAPPED else [ROWS, TILE], tl.float32)
    for step in range(tl.where(group > 0, (INPUTS + DEPTH - 1) // DEPTH, 0)):
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        inside = (column < INPUTS) | (INPUTS % DEPTH == 0)
        values = tl.load(inputs + column, live[:, None] & inside, other=0.0)
        if matrix_bulk is not None:
            weights = matrix_bulk.load([(group - 1) * halves, first, step * DEPTH])
            weights = tl.reshape(weights, [TILE, DEPTH])
        elif matrix is not None:
            weights = tl.load(matrix + stacked[:, None] * INPUTS + column, inside, other=0.0)
        else:
            groups: tl.constexpr = DEPTH // 32
            weights = load_tile(packed, stacked, step * groups, INPUTS, LAYOUT, groups, dtype)
        result = accumulate(values, weights.to(dtype), result, SWAPPED)
    let_next_start(OVERLAP)
    added = None if bias is None else tl.load(bias + stacked, stacked >= 0, other=0.0)
    result = finish(result, added, dtype, SWAPPED, KIND, SLOPE, LIMIT)
    place = first + tl.arange(0, TILE // halves)[None, :]
    tl.store(out + pair[:, None] * width + place, result, live[:, None] & (place < width))


@triton.jit
def _weighted_sum(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor,
    stride: tl.tensor, k_stride: tl.tensor, weight_stride: tl.tensor,
    K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = mix(x + row * stride + column, k_stride, weights + row * weight_stride, inside, K)
    tl.store(out + row * WIDTH + column, total, inside)
