"""How quantised weights lie in a GPU's memory.

A weight is level * scale + offset. Its code gives the level, and a span of inputs shares the scale
and the offset. Each kind of field has a plane of its own: int32 [panels, blocks, 16, words], where
a panel is 16 outputs and a block 128 inputs, both padded with zeros. So a tile is read in long
runs, however narrow its fields are.

A block's codes are dealt out to four lanes, two or four at a time, as a tensor core's left operand
is to four threads. A lane's words lie together, and hold its even inputs in their low halves and
its odd ones in their high halves. So one shift and one mask give a pair: a register of the
operand. Codes of 3, 5 or 6 bits have their top bits in a second plane.

8-bit floats lie row by row instead, which is how tensor cores read them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Weight
from engine_attention import hardware

PANEL = 16
BLOCK = 128
SLAB = 1 << 24  # Weights packed at a time, which bounds the working memory.
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

Field = Literal["", "float16", "e8m0", "e4m3", "byte", "nibble", "sixteenths", "float32"]
_WIDTHS = {"float16": 16, "nibble": 4, "float32": 32}


@dataclass(frozen=True)
class Layout:
    """What a kernel must know to read a weight."""

    bits: int
    levels: Literal["integer", "e2m1", "iq4", "e4m3"] = "integer"
    zero: int = 0
    """An integer's level is its code minus this."""
    span: int = 32
    """0: a whole row."""
    scale: Field = "float16"
    """A byte or a nibble is a multiple of a float16 factor that 256 inputs share; a byte is
    signed. An e4m3 is a multiple of its row's float32 factor."""
    offset: Field = ""
    """A byte or a nibble is a multiple of a second factor. Sixteenths are those of a zero point."""
    scale_rows: int = 1
    """How many outputs share the scales of 8-bit floats."""
    run: int = 2
    """How many codes a lane is dealt at a time."""

    @property
    def low_bits(self) -> int:
        """The bits of a code that the first plane holds."""
        return 1 << self.bits.bit_length() - 1

    @property
    def scale_bits(self) -> int:
        return _WIDTHS.get(self.scale, 8)

    @property
    def offset_bits(self) -> int:
        return _WIDTHS.get(self.offset, 8)

    @property
    def planes(self) -> tuple[str, ...]:
        """The names of a weight's tensors."""
        present = {
            "codes": True,
            "high": self.bits > self.low_bits,
            "scales": True,
            "offsets": self.offset != "",
            "factors": self.scale in ("byte", "nibble", "e4m3"),
        }
        return tuple(name for name in present if present[name])


@dataclass(frozen=True)
class Fields:
    """Some rows of a matrix, one number to an element. Floats are there as their bits."""

    codes: Tensor  # [rows, inputs]
    scales: Tensor  # [rows, spans]
    offsets: Tensor | None = None  # [rows, spans]
    factors: Tensor | None = None  # int32 [rows, inputs / 256 or 1]


@dataclass(frozen=True, eq=False)
class QuantizedWeight(Weight):
    """`tensors` are the layout's planes."""

    layout: Layout

    @property
    def planes(self) -> dict[str, Tensor]:
        return dict(zip(self.layout.planes, self.tensors, strict=True))

    def unpack(self) -> Tensor:
        layout, planes, (outputs, inputs) = self.layout, self.planes, self.shape
        if layout.levels == "e4m3":
            values = planes["codes"]
            values = values.view(torch.float8_e4m3fn) if values.dtype == torch.uint8 else values
            scales = planes["scales"].repeat_interleave(layout.scale_rows, dim=1).T[:outputs]
            spans = values.float().view(*scales.shape, -1) * scales[..., None]
            return spans.flatten(1)[:, :inputs]
        codes = _gather_codes(planes["codes"], layout.low_bits)
        if "high" in planes:
            codes |= _gather_codes(planes["high"], layout.bits - layout.low_bits) << layout.low_bits
        if layout.run == 4:
            codes = codes.unflatten(1, (-1, 2, 4, 2)).transpose(2, 3).flatten(1)
        if layout.levels == "integer":
            levels = codes.float() - layout.zero
        else:
            levels = codes.new_tensor(E2M1 if layout.levels == "e2m1" else IQ4, dtype=torch.float32)
            levels = levels[codes]
        scales = _numbers(planes, "scales", layout.scale, layout.scale_bits)
        values = levels.view(*scales.shape, -1) * scales[..., None]
        if layout.offset:
            offsets = _numbers(planes, "offsets", layout.offset, layout.offset_bits)
            values += (offsets * scales if layout.offset == "sixteenths" else offsets)[..., None]
        return values.flatten(1)[:outputs, :inputs]


@dataclass(frozen=True, eq=False)
class MixedWeight(Weight):
    """Matrices of several layouts, one below the other. `tensors` are all of theirs, in order."""

    layouts: tuple[tuple[int, Layout], ...]
    """Each one's outputs, and its layout."""

    @property
    def parts(self) -> list[QuantizedWeight]:
        parts, tensors = [], iter(self.tensors)
        for outputs, layout in self.layouts:
            planes = tuple(next(tensors) for _ in layout.planes)
            parts.append(QuantizedWeight((outputs, self.shape[1]), self.format, planes, layout))
        return parts

    def unpack(self) -> Tensor:
        return torch.cat([part.unpack() for part in self.parts])


def is_float(weight: Weight) -> bool:
    return not isinstance(weight, QuantizedWeight | MixedWeight)


def pack_fields(
    shape: tuple[int, int], layout: Layout, read: Callable[[slice], Fields], device: torch.device
) -> QuantizedWeight:
    """Lay out the fields that `read` gives on `device`, for slab after slab of rows."""
    # Triton hands a thread two neighbouring inputs on Hopper's tensor cores, and elsewhere four.
    layout = replace(layout, run=2 if hardware.identify(device).capability[0] == 9 else 4)
    outputs, inputs = shape
    step, tensors = max(1, SLAB // inputs // PANEL) * PANEL, list[Tensor]()
    for start in range(0, outputs, step):
        planes = _planes(read(slice(start, start + step)), layout)
        if not tensors:
            tensors = [each.new_empty(-(-outputs // PANEL), *each.shape[1:]) for each in planes]
        for tensor, plane in zip(tensors, planes, strict=True):
            tensor[start // PANEL :][: len(plane)] = plane
    return QuantizedWeight(shape, "int8" if layout.bits > 5 else "int4", tuple(tensors), layout)


def _planes(fields: Fields, layout: Layout) -> list[Tensor]:
    spans, low = BLOCK // layout.span, layout.low_bits
    codes = _tiled(fields.codes, BLOCK)
    if layout.run == 4:
        codes = codes.unflatten(3, (-1, 4, 2, 2)).transpose(4, 5).flatten(3)
    planes = [_deal_codes(codes, low)]
    if layout.bits > low:
        planes.append(_deal_codes(codes >> low, layout.bits - low))
    planes.append(_join(_tiled(fields.scales, spans), layout.scale_bits))
    if fields.offsets is not None:
        planes.append(_join(_tiled(fields.offsets, spans), layout.offset_bits))
    if fields.factors is not None:
        planes.append(_tiled(fields.factors, 1))
    return planes


def _tiled(fields: Tensor, count: int) -> Tensor:
    """[rows, fields] as [panels, blocks, 16, count]."""
    padded = functional.pad(fields, (0, -fields.shape[1] % count, 0, -len(fields) % PANEL))
    return padded.reshape(len(padded) // PANEL, PANEL, -1, count).transpose(1, 2)


def _join(fields: Tensor, bits: int) -> Tensor:
    """The last axis as words, lowest bits first."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=fields.device)
    each: Tensor = (fields.int() & (1 << bits) - 1).unflatten(-1, (-1, len(shifts)))
    return each.bitwise_left_shift(shifts).sum(dim=-1, dtype=torch.int32)


def _split(words: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[..., None].bitwise_right_shift(shifts) & (1 << bits) - 1).flatten(-2)


def _deal_codes(codes: Tensor, bits: int) -> Tensor:
    by_input = codes.unflatten(3, (bits, -1, 4, 2))  # word, pair, lane, half
    return _join(by_input.permute(0, 1, 2, 5, 3, 6, 4).flatten(3), bits)


def _gather_codes(plane: Tensor, bits: int) -> Tensor:
    by_bit = _split(plane, bits).unflatten(3, (4, bits, 2, -1))  # lane, word, half, pair
    return _by_row(by_bit.permute(0, 1, 2, 4, 6, 3, 5).flatten(3))


def _by_row(tiled: Tensor) -> Tensor:
    return tiled.transpose(1, 2).flatten(2).flatten(0, 1).contiguous()


def _numbers(planes: dict[str, Tensor], name: str, kind: Field, bits: int) -> Tensor:
    """Scales or offsets, float32 [outputs, spans]."""
    fields = _by_row(_split(planes[name], bits))
    if kind == "float16":
        return fields.short().view(torch.float16).float()
    if kind == "e8m0":
        return fields.byte().view(torch.float8_e8m0fnu).float()
    if kind == "sixteenths":
        return fields / -16
    factors = _by_row(planes["factors"])
    if kind == "e4m3":
        return fields.byte().view(torch.float8_e4m3fn).float() * factors.view(torch.float32)
    factors = factors.view(torch.float16)[:, int(name == "offsets") :: 2].float()
    multiples = fields.char()
    return (multiples.view(*factors.shape, -1) * factors[..., None]).flatten(1)
