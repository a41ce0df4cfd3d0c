"""`Ops.sinkhorn`, with one program for each matrix."""

import triton
import triton.language as tl
from torch import Tensor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import wait_for_inputs


def sinkhorn(x: Tensor, iterations: int, eps: float, gpu: Gpu) -> Tensor:
    out, size = x.new_empty(x.shape), x.shape[1]
    _sinkhorn[(len(x),)](
        x, out, *x.stride()[:2], float(eps),
        ITERATIONS=iterations, SIZE=size, WIDTH=triton.next_power_of_2(size),
        num_warps=1, **overlap.options(gpu),
    )  # fmt: skip
    return out


@triton.jit
def _sinkhorn(
    x: tl.tensor, out: tl.tensor, stride: tl.tensor, row_stride: tl.tensor, eps: tl.tensor,
    ITERATIONS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    matrix = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (row < SIZE) & (column < SIZE)
    cells = tl.load(x + matrix * stride + row * row_stride + column, inside, other=-1e30)
    cells = tl.exp(cells - tl.max(cells, axis=0)[None, :])
    cells = tl.where(inside, cells / tl.sum(cells, axis=0)[None, :] + eps, 0.0)
    cells = tl.where(inside, cells / (tl.sum(cells, axis=1)[:, None] + eps), 0.0)
    for _ in range(ITERATIONS - 1):
        cells = tl.where(inside, cells / (tl.sum(cells, axis=0)[None, :] + eps), 0.0)
        cells = tl.where(inside, cells / (tl.sum(cells, axis=1)[:, None] + eps), 0.0)
    tl.store(out + (matrix * SIZE + row) * SIZE + column, cells, inside)
