"""Weights in column panels. `native/layout.h` gives the formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import Quantized, Weight, WeightFormat
from engine_cpu._native import PANEL, Band, Encoding, Format, Matrix, panel_bytes
from engine_cpu.codebooks import codebook_of
from engine_cpu.kernels import Kernels, groups_in, regular, rows_of
from engine_cpu.pages import Slabs

LARGE_BLOCK = 256
_ROUNDED = {"int4": "Q4_K", "int5": "Q5_K", "int8": "Q8_0"}


class Placed(NamedTuple):
    """Neighbouring outputs of one format, and where they lie in a weight's bytes."""

    format: Format
    first: int
    outputs: int
    offset: int
    factors: int | None = None
    """The offset of its columns' factors, if it has any."""


@dataclass(frozen=True, eq=False)
class PanelWeight(Weight):
    kernels: Kernels
    placed: tuple[Placed, ...]

    @property
    def bands(self) -> list[Band]:
        start, inputs = self.tensors[0].data_ptr(), self.shape[1]
        return [
            Band(
                start + offset,
                format,
                first,
                outputs,
                inputs,
                0 if factors is None else start + factors,
                0 if (book := codebook_of(format.name)) is None else book.ctypes.data,
            )
            for format, first, outputs, offset, factors in self.placed
        ]

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.bands)

    @property
    def operand(self) -> Encoding:
        """How a matmul with it wants its activations."""
        return self.kernels.set.operand(self.placed[0].format)

    def unpack(self) -> Tensor:
        ids = torch.arange(self.shape[0], dtype=torch.int32)
        values = torch.empty(self.shape, dtype=torch.float32)
        program = self.kernels.program()
        program.embed(rows_of(ids), self.matrix, rows_of(values))
        program.run()
        return values


def layout_for(format: WeightFormat, inputs: int) -> Format:
    """What weights are rounded to. Large blocks spend fewer bits on their scales."""
    if format == "int4" and inputs % LARGE_BLOCK:
        return Format.int4
    if format == "int5" and inputs % LARGE_BLOCK:  # A matmul would read past its activations.
        raise ValueError(f"int5 needs a multiple of {LARGE_BLOCK} inputs, not {inputs}.")
    return Format[_ROUNDED.get(format, format)]


def pack(kernels: Kernels, slabs: Slabs, matrix: Tensor, format: WeightFormat) -> PanelWeight:
    weight = _empty(kernels, slabs, matrix.shape, format, layout_for(format, matrix.shape[1]))
    narrow = matrix.dtype == torch.bfloat16
    source = regular(matrix if narrow else matrix.float())
    program = kernels.program()
    encoding = Encoding.bfloat16 if narrow else Encoding.float32
    program.pack(rows_of(source, encoding=encoding), *weight.bands)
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
    layout = Format.int4 if nibbles else Format.Q8_0
    weight = _empty(kernels, slabs, values.shape, "int4" if nibbles else "int8", layout)
    sources = [regular(each) for each in (values, scales, eighths.clamp(0, 128).byte())]
    program = kernels.program()
    program.pack_integers(
        rows_of(sources[0]), rows_of(sources[1]), rows_of(sources[2]), *weight.bands
    )
    program.run()
    return weight


def _whole_within(x: Tensor, lowest: int, highest: int) -> bool:
    return torch.equal(x, x.round().clamp(lowest, highest))


def _empty(
    kernels: Kernels, slabs: Slabs, shape: Sequence[int], format: WeightFormat, layout: Format
) -> PanelWeight:
    outputs, inputs = shape
    memory = slabs.take(groups_in(outputs) * panel_bytes(layout, inputs))
    placed = Placed(layout, first=0, outputs=outputs, offset=0)
    return PanelWeight((outputs, inputs), format, (memory,), kernels, (placed,))
