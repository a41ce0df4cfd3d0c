"""Ordering (row, k) pairs by the matrix that they chose. A pair is numbered row * k + column.

Group 0 chose no matrix, and group m + 1 chose matrix m.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import wait_for_inputs


class Choices(NamedTuple):
    """One row's pairs share no matrix, so they need no order."""

    segments: Tensor
    matrices: int
    order: Tensor | None = None  # [rows * k]: pairs, in order of group
    counts: Tensor | None = None  # [groups]


def sort_choices(segments: Tensor, rows: int, matrices: int, gpu: Gpu) -> Choices:
    """`segments` is int32 [rows, k], or [1, k] for every row."""
    if rows == 1:
        return Choices(segments, matrices)
    k, stride = segments.shape[1], segments.stride(0) if len(segments) > 1 else 0
    order, counts = segments.new_empty(rows * k), segments.new_empty(matrices + 1)
    block = 512 if rows * k <= 2048 else 8192
    _sort[(matrices + 1,)](
        segments, order, counts, rows * k, stride,
        K=k, BLOCK=block, num_warps=4 if block == 512 else 16, **overlap.options(gpu),
    )  # fmt: skip
    return Choices(segments, matrices, order, counts)


@triton.jit
def tile_of_pairs(
    tile: tl.tensor, segments: tl.tensor, order: tl.tensor, counts: tl.tensor,
    GROUPS: tl.constexpr, GROUPS_WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's group, its int64 pairs, and which of those are real. Past the last tile, the group
    is past the last."""
    if order is None:
        group = _group(tl.load(segments + tile), GROUPS)
        pair, live = tl.full([ROWS], tile, tl.int32), tl.arange(0, ROWS) == 0
    else:
        every = tl.arange(0, GROUPS_WIDTH)
        sizes = tl.load(counts + every, every < GROUPS, other=0)
        tiles = (sizes + ROWS - 1) // ROWS
        before = tl.cumsum(tiles, 0) <= tile
        group = tl.sum(before.to(tl.int32))
        place = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        live = place < tl.sum(tl.where(every == group, sizes, 0))
        pair = tl.load(order + tl.sum(tl.where(before, sizes, 0)) + place, live, other=0)
    return group, pair.to(tl.int64), live


@triton.jit
def _group(matrix: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """A padding row may name any matrix, or none."""
    return tl.where((matrix >= 0) & (matrix < groups - 1), matrix + 1, 0)


@triton.jit
def _groups(
    segments: tl.tensor, pair: tl.tensor, pairs: tl.tensor, stride: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Past the last pair, a group past the last."""
    matrix = tl.load(segments + pair // K * stride + pair % K, pair < pairs, other=-1)
    return tl.where(pair < pairs, _group(matrix, tl.num_programs(0)), tl.num_programs(0))


@triton.jit(do_not_specialize=["pairs", "stride"], do_not_specialize_on_alignment=["segments"])
def _sort(
    segments: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.tensor, stride: tl.tensor,
    K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (groups). Each counts the pairs of earlier groups, and puts its own behind those."""
    wait_for_inputs(OVERLAP)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        group = _groups(segments, first + tl.arange(0, BLOCK), pairs, stride, K)
        earlier += (group < tl.program_id(0)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = _groups(segments, pair, pairs, stride, K) == tl.program_id(0)
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + tl.program_id(0), end - start)
