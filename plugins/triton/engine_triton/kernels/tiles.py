"""What the dense matmul and the experts' share: the shape of a tile, and its first and last steps.

A program sums over all of the inputs, in order, so a row's result does not depend on the other
rows. NVIDIA's tensor cores take 16 inputs at a time whatever the tile, so it should not depend on
the tile either. Other vendors' instructions differ in that by shape.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_triton.kernels.activation import activate


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    bulk: bool = False
    """Load with the tensor memory accelerator, which NVIDIA has from sm_90 on."""
    swap: bool = False
    """Make the weight the left operand even with many rows: that one may stay in registers."""

    def options(self, gpu: Gpu) -> dict[str, Any]:
        """A launch's keyword arguments."""
        # Tensor cores want 64 rows of the left operand.
        shape = {"ROWS": self.rows, "TILE": self.outputs, "DEPTH": self.inputs}
        shape |= {"SWAPPED": self.swap or self.rows < 64}
        threads = {"num_warps": self.warps, "num_stages": self.stages}
        return shape | threads | all_registers(gpu) | overlap.options(gpu)


class Gate(NamedTuple):
    """The gated activation that follows a matmul: see `activate`."""

    kind: str = ""
    slope: float = 0.0
    limit: float = 0.0


PLAIN = Gate()


def all_registers(gpu: Gpu) -> dict[str, int]:
    """Left to itself, NVIDIA's assembler may spill a little in order to fit more programs."""
    return {"maxnreg": 255} if gpu.vendor == "nvidia" else {}


def has_tensor_cores(gpu: Gpu, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and not (gpu.vendor == "nvidia" and gpu.capability < (8, 0))


def only_tile(gpu: Gpu, dtype: torch.dtype, invariant: bool) -> Tile | None:
    """The tile for every shape, where there is no choice."""
    if not has_tensor_cores(gpu, dtype):
        return Tile(16, 64, 32, 4, 1)
    return Tile(32, 64, 64, 4, 2) if invariant and gpu.vendor != "nvidia" else None


def has_bulk_loads(gpu: Gpu, *matrices: Tensor) -> bool:
    aligned = all((each.data_ptr() | each.stride(0) * each.itemsize) % 16 == 0 for each in matrices)
    return gpu.vendor == "nvidia" and gpu.capability[0] in (9, 10) and aligned


def describe_weight(matrix: Tensor, width: int, halves: int, tile: Tile) -> TensorDescriptor:
    """As runs of `width` rows. A tile takes its share of each of `halves` neighbouring runs."""
    runs = matrix.view(-1, width, matrix.shape[1])
    return TensorDescriptor.from_tensor(runs, [halves, tile.outputs // halves, tile.inputs])


@triton.jit
def weight_rows(
    first: tl.tensor, width: tl.tensor, TILE: tl.constexpr, HALVES: tl.constexpr
) -> tl.tensor:
    """The rows of a matrix that make the results from `first` on: gates, then those they gate."""
    lane = tl.arange(0, TILE)
    each: tl.constexpr = TILE // HALVES
    return tl.minimum(first + lane % each, width - 1) + lane // each * width


@triton.jit
def accumulate(
    values: tl.tensor, weights: tl.tensor, result: tl.tensor, SWAPPED: tl.constexpr
) -> tl.tensor:
    """Add [rows, inputs] times the transpose of [outputs, inputs]. SWAPPED transposes `result`."""
    if SWAPPED:
        result = tl.dot(weights, tl.trans(values), result, input_precision="ieee")
    else:
        result = tl.dot(values, tl.trans(weights), result, input_precision="ieee")
    return result


@triton.jit
def finish(
    result: tl.tensor, bias: tl.tensor, DTYPE: tl.constexpr, SWAPPED: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, results] in DTYPE. It rounds where the separate ops would."""
    if SWAPPED:
        result = tl.trans(result)
    if bias is not None:
        result += bias.to(tl.float32)[None, :]
    result = result.to(DTYPE)
    if KIND != "":
        halves = tl.reshape(result, [result.shape[0], 2, result.shape[1] // 2])
        gate, up = tl.split(tl.permute(halves, (0, 2, 1)))
        result = activate(gate.to(tl.float32), up.to(tl.float32), KIND, SLOPE, LIMIT).to(DTYPE)
    return result
