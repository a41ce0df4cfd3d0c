"""Products with quantised weights.

Few rows are bound by memory: tiles of the weight are expanded in registers, on their way into the
tensor cores. `matvec` has a cheaper way for very few. Many rows are bound by arithmetic, so the
weight is expanded once for the vendor's matmul.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import let_next_start, wait_for_inputs
from engine_attention.tuning import Tuner
from engine_triton.kernels import matvec
from engine_triton.kernels.dequantize import Packed, expand, load_tile, prefetch_codes
from engine_triton.kernels.matvec import Strip
from engine_triton.kernels.tiles import has_tensor_cores
from engine_triton.layouts import QuantizedWeight

_MOST_FUSED_ROWS = 512
_SLAB = 1 << 27  # Weights expanded at a time for the vendor's matmul.
_MAX_SPLITS = 8
_COUNTERS = 4096


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    groups: int
    """Of 32 inputs, in a step."""
    warps: int
    stages: int
    splits: int = 1
    """How many programs share the inputs."""


def new_counters(device: torch.device) -> Tensor:
    """Where the programs that share a tile count their arrivals. Each launch leaves zeros."""
    return torch.zeros(_COUNTERS, dtype=torch.int32, device=device)


def linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor,
    counters: Tensor, gpu: Gpu, tuner: Tuner,
) -> None:  # fmt: skip
    """Write x, [rows, inputs], times the weight's transpose, plus the bias."""
    rows = x.shape[0]
    if rows > _MOST_FUSED_ROWS and not tuner.invariant:
        _expand_and_multiply(x, weight, bias, out)
        return
    size = 1 if rows == 1 else min(max(triton.next_power_of_2(rows), 8), _MOST_FUSED_ROWS)
    tiles = candidates(size, weight, x.dtype, gpu, tuner.invariant)
    run = partial(multiply, x, weight, bias, out, counters, gpu)
    run(tuner.choose(("quantized", size, *weight.shape, weight.layout, x.dtype), tiles, run))


def candidates(
    rows: int, weight: QuantizedWeight, dtype: torch.dtype, gpu: Gpu, invariant: bool
) -> list[Tile | Strip | None]:
    """None stands for the vendor's matmul. Unsplit tiles all add up in the same order."""
    outputs, inputs = weight.shape

    def split(tile: Tile, each: int) -> Tile:
        """Into `each` programs for a processor, if their sums stay small beside their weights."""
        programs = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
        most = min(_MAX_SPLITS, inputs // max(512, 16 * tile.rows))
        splits = min(min(each * gpu.processors, _COUNTERS) // programs, most)
        return tile if invariant else replace(tile, splits=max(1, splits))

    cores, nvidia = has_tensor_cores(gpu, dtype), gpu.vendor == "nvidia"
    stages = 3 if nvidia else 1
    if rows == 1 and not invariant and not (cores and nvidia):
        return [split(Tile(1, 16, 8, 4, 1), 4)]
    if not cores:
        tiles = [split(Tile(16, 64, 1, 4, 1), 4)]
    elif rows <= 16:
        deep = Tile(16, 64, 8 if nvidia else 4, 4, stages)
        tiles = [split(deep, 4), split(deep, 2)]
    elif rows <= 64 or not nvidia:
        narrow, wide = Tile(min(rows, 64), 64, 4, 4, stages), Tile(min(rows, 64), 128, 4, 8, stages)
        tiles = [split(narrow, 4), split(narrow, 2), split(wide, 2)]
    else:
        # Before sm_90 the rows pass through registers too, and leave no room for 8-bit codes.
        tall = 128 if gpu.capability >= (9, 0) or weight.layout.bits < 8 else 64
        tiles = [split(Tile(tall, 128, 4, 8, 3), 1), split(Tile(64, 64, 4, 4, 3), 2)]
    tiles = list(dict.fromkeys(tiles))
    if invariant:
        return [*tiles]
    if rows > 128:
        return [None, *tiles] if rows > 256 else [*tiles, None]
    if cores and nvidia and rows <= 8:
        return [*matvec.candidates(rows, weight, gpu), tiles[0]]
    return [*tiles, Strip(16, 16, 4, 3)] if cores and nvidia and rows == 16 else [*tiles]


def multiply(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor,
    counters: Tensor, gpu: Gpu, tile: Tile | Strip | None,
) -> None:  # fmt: skip
    if tile is None:
        _expand_and_multiply(x, weight, bias, out)
        return
    if isinstance(tile, Strip):
        matvec.multiply(x, weight, bias, out, gpu, tile)
        return
    rows, (outputs, inputs) = x.shape[0], weight.shape
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), tile.splits
    sums = x.new_empty((tile.splits, rows, outputs) if tile.splits > 1 else 1, dtype=torch.float32)
    _matmul[grid](
        x, Packed.of(weight), bias, out, sums, counters, rows, outputs, x.stride(0), out.stride(0),
        INPUTS=inputs, LAYOUT=weight.layout, ROWS=tile.rows, TILE=tile.outputs, GROUPS=tile.groups,
        num_warps=tile.warps, num_stages=tile.stages, **overlap.options(gpu),
    )  # fmt: skip


def _expand_and_multiply(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor
) -> None:
    outputs, inputs = weight.shape
    step = triton.cdiv(_SLAB // inputs, 128) * 128  # Keeps each slab of `out` aligned.
    for start in range(0, outputs, step):
        stop = min(start + step, outputs)
        ids = torch.arange(start, stop, dtype=torch.int32, device=x.device)
        slab = expand(ids, weight, x.dtype).T
        if bias is None:
            torch.mm(x, slab, out=out[:, start:stop])
        else:
            torch.addmm(bias[start:stop], x, slab, out=out[:, start:stop])


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor, weight: Packed, bias: tl.tensor, out: tl.tensor,
    sums: tl.tensor, counters: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, stride: tl.tensor, out_stride: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tiles of rows, tiles of outputs, splits of the inputs).

    Computes the transpose: only the left operand of a tensor core may be in registers.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)
    readable = tl.minimum(output, outputs - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps: tl.constexpr = (INPUTS + GROUPS * 32 - 1) // (GROUPS * 32)
    first, last = split * steps // splits, (split + 1) * steps // splits
    prefetch_codes(weight, readable, first * GROUPS // 4, INPUTS, LAYOUT, 4, OVERLAP)
    wait_for_inputs(OVERLAP, False)
    result = tl.zeros([TILE, ROWS], tl.float32)
    for step in range(first, last):
        column = step * GROUPS * 32 + tl.arange(0, GROUPS * 32)[None, :]
        inside = (row < rows)[:, None]
        if INPUTS % (GROUPS * 32):
            inside &= column < INPUTS
        values = tl.load(x + row[:, None] * stride + column, inside, other=0.0)
        if ROWS == 1:
            weights = load_tile(weight, readable, step * GROUPS, INPUTS, LAYOUT, GROUPS)
            result += tl.sum(weights * values.to(tl.float32), axis=1, keep_dims=True)
        else:
            weights = load_tile(
                weight, readable, step * GROUPS, INPUTS, LAYOUT, GROUPS, values.dtype
            )
            result = tl.dot(weights, tl.trans(values), result, input_precision="ieee")
    let_next_start(OVERLAP)
    live = (row < rows)[None, :] & (output < outputs)[:, None]
    target = out + row[None, :] * out_stride + output[:, None]
    if splits == 1:
        _store(target, result, bias, readable, live)
    else:
        own = sums + (row.to(tl.int32)[None, :] * outputs + output[:, None])
        tl.store(own + split * rows * outputs, result, live)
        tl.debug_barrier()  # Every thread's sums are written before one of them says so.
        counter = counters + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
            tl.store(counter, 0)
            total = _add_splits(own, rows * outputs, splits, live, 8 if ROWS <= 16 else 2)
            _store(target, total, bias, readable, live)


@triton.jit
def _add_splits(
    sums: tl.tensor, stride: tl.tensor, splits: tl.tensor, live: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """In a fixed order, where atomic additions would make results differ from run to run."""
    total = tl.zeros(live.shape, tl.float32)
    for first in range(0, splits, AT_ONCE):
        for next in tl.static_range(AT_ONCE):
            cells = sums + (first + next) * stride
            total += tl.load(cells, live & (first + next < splits), 0.0, cache_modifier=".cg")
    return total


@triton.jit
def _store(
    target: tl.tensor, result: tl.tensor, bias: tl.tensor, output: tl.tensor, live: tl.tensor
) -> None:
    if bias is not None:
        result += tl.load(bias + output).to(tl.float32)[:, None]
    tl.store(target, result.to(target.dtype.element_ty), live)
