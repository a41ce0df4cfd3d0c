"""Weights in column panels. `native/layout.h` gives the formats."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.plugin import Blocks, Quantized, Weight, WeightFormat
from engine_cpu._native import PANEL, Encoding, Format, Matrix, group_bytes
from engine_cpu.kernels import Kernels, groups_in, regular, rows_of
from engine_cpu.pages import Slabs

BLOCK_LAYOUTS = {"Q4_K": Format.q5_k, "Q5_K": Format.q5_k, "Q6_K": Format.q6_k}


@dataclass(frozen=True, eq=False)
class PanelWeight(Weight):
    kernels: Kernels
    layout: Format

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.tensors[0].data_ptr(), self.layout, *self.shape)

    @property
    def operand(self) -> Encoding:
        """How a matmul with it wants its activations."""
        return self.kernels.set.operand(self.layout)

    def unpack(self) -> Tensor:
        ids = torch.arange(self.shape[0], dtype=torch.int32)
        values = torch.empty(self.shape, dtype=torch.float32)
        program = self.kernels.program()
        program.embed(rows_of(ids), self.matrix, rows_of(values))
        program.run()
        return values


def pack(kernels: Kernels, slabs: Slabs, matrix: Tensor, format: WeightFormat) -> PanelWeight:
    weight = _empty(kernels, slabs, matrix.shape, format)
    narrow = matrix.dtype == torch.bfloat16
    source = regular(matrix if narrow else matrix.float())
    program = kernels.program()
    encoding = Encoding.bfloat16 if narrow else Encoding.float32
    program.pack(rows_of(source, encoding=encoding), weight.matrix)
    program.run()
    return weight


def pack_quantized(kernels: Kernels, slabs: Slabs, matrix: Quantized) -> PanelWeight | None:
    """None unless our formats hold every weight exactly."""
    values, scales, zeros = matrix.values, matrix.scales.half(), matrix.zeros
    if not torch.equal(scales.float(), matrix.scales):
        return None
    eighths = zeros * 8
    nibbles = matrix.bits == 4 and _whole_within(eighths, 0, 128)
    if not nibbles and not bool((zeros == 128).all()):
        # int8 has no zero point, so it is taken off the values.
        if not _whole_within(zeros, -1024, 1024):
            return None
        moved = values.unflatten(1, (-1, PANEL)).short() + (128 - zeros).short()[..., None]
        if moved.min() < 0 or moved.max() > 255:
            return None
        values = moved.flatten(1).byte()
    weight = _empty(kernels, slabs, values.shape, "int4" if nibbles else "int8")
    sources = [regular(each) for each in (values, scales, eighths.clamp(0, 128).byte())]
    program = kernels.program()
    program.pack_integers(
        rows_of(sources[0]), rows_of(sources[1]), rows_of(sources[2]), weight.matrix
    )
    program.run()
    return weight


def pack_blocks(kernels: Kernels, slabs: Slabs, matrix: Blocks) -> PanelWeight:
    """Each weight takes a byte, with its share of the scales."""
    weight = _empty(kernels, slabs, matrix.shape, "int8", BLOCK_LAYOUTS[matrix.kind])
    source, program = regular(matrix.data), kernels.program()
    program.pack_blocks(rows_of(source), int(matrix.kind[1]), weight.matrix)
    program.run()
    return weight


def _whole_within(x: Tensor, lowest: int, highest: int) -> bool:
    return torch.equal(x, x.round().clamp(lowest, highest))


def _empty(
    kernels: Kernels,
    slabs: Slabs,
    shape: Sequence[int],
    format: WeightFormat,
    layout: Format | None = None,
) -> PanelWeight:
    (outputs, inputs), layout = shape, Format[format] if layout is None else layout
    size = groups_in(outputs) * groups_in(inputs) * group_bytes(layout)
    return PanelWeight((outputs, inputs), format, (slabs.take(size),), kernels, layout)
