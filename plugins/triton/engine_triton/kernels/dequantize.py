"""Reading quantised weights, laid out as `engine_triton.layouts` describes.

A tile is worked on as [blocks, outputs, spans, pairs, lanes], where a lane's pairs are a thread's.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_attention.overlap import prefetch
from engine_triton.kernels import pairs
from engine_triton.kernels.planes import load_code_pairs, load_fields, load_words
from engine_triton.layouts import IQ4, QuantizedWeight

_IQ4_BYTES = bytes(level + 128 for level in IQ4)
_IQ4_WORDS = tl.constexpr(
    tuple(int.from_bytes(_IQ4_BYTES[i : i + 4], "little", signed=True) for i in range(0, 16, 4))
)


class Packed(NamedTuple):
    """A quantised weight as one kernel argument: tensors outside a kernel, pointers inside."""

    codes: Any
    high: Any
    scales: Any
    offsets: Any
    factors: Any
    scale_stride: Any
    """Between the spans of 8-bit floats."""

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Packed":
        # Kernels never read what stands in for a plane that the layout lacks.
        planes = weight.planes
        tensors = [planes.get(name, planes["scales"]) for name in cls._fields[:5]]
        stride = planes["scales"].stride(0) if weight.layout.levels == "e4m3" else 0
        return cls._make([*tensors, stride])


def expand(ids: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The weight's rows at int32 `ids`, as floats."""
    rows, inputs = ids.shape[0], weight.shape[1]
    out = ids.new_empty(rows, inputs, dtype=dtype)
    _expand[triton.cdiv(rows, 32), triton.cdiv(inputs, 256)](
        ids, Packed.of(weight), out, rows, INPUTS=inputs, LAYOUT=weight.layout, ROWS=32, GROUPS=8
    )
    return out


@triton.jit
def load_tile(
    weight: Packed, output: tl.tensor, first_group: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, GROUPS: tl.constexpr,
    DTYPE: tl.constexpr = tl.float32,
) -> tl.tensor:  # fmt: skip
    """A tile of the weight in DTYPE: [outputs, GROUPS * 32]. GROUPS is 1, 2, 4 or 8, and
    `first_group` a multiple of it.

    Ask for the type that `tl.dot` will get: 16-bit tiles take fewer instructions. Past the last
    input the tile is finite.
    """
    if LAYOUT.levels == "e4m3":
        tile = _fp8_tile(weight, output, first_group, INPUTS, LAYOUT, GROUPS).to(DTYPE)
    else:
        scale, offset = load_scales(weight, output, first_group, INPUTS, LAYOUT, GROUPS)
        scale, offset = scale[:, :, :, None, None], offset[:, :, :, None, None]
        codes = load_codes(weight, output, first_group, INPUTS, LAYOUT, GROUPS, DTYPE)
        if pairs.serve(LAYOUT, DTYPE):
            tile = pairs.dequantize(codes, scale, offset, LAYOUT, DTYPE)
        else:
            tile = float_levels(codes, LAYOUT) * tl.expand_dims(scale, 5)
            if LAYOUT.offset != "":
                tile += tl.expand_dims(offset, 5)
            tile = tile.to(DTYPE)
        tile = tl.reshape(tl.permute(tile, (1, 0, 2, 3, 4, 5)), [output.shape[0], GROUPS * 32])
        if LAYOUT.run == 4:
            tile = in_fours(tile)
    return tile


@triton.jit
def load_codes(
    weight: Packed, output: tl.tensor, first_group: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, GROUPS: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[blocks, outputs, spans, pairs, lanes]: a code in each half, ready for `pairs`."""
    low: tl.constexpr = LAYOUT.low_bits
    codes = load_code_pairs(weight.codes, output, first_group, low, 0, INPUTS, GROUPS)
    if pairs.serve(LAYOUT, DTYPE) and LAYOUT.levels == "integer":
        codes = pairs.with_exponent(codes, (1 << low) - 1, DTYPE)
    else:
        codes &= ((1 << low) - 1) * 0x10001
    if LAYOUT.bits > low:
        high = load_code_pairs(
            weight.high, output, first_group, LAYOUT.bits - low, low, INPUTS, GROUPS
        )
        codes |= high & ((1 << LAYOUT.bits) - (1 << low)) * 0x10001
    each: tl.constexpr = LAYOUT.span // 8
    return tl.reshape(codes, [codes.shape[0], codes.shape[1], codes.shape[2] // each, each, 4])


@triton.jit
def in_fours(tile: tl.tensor) -> tl.tensor:
    """Reorder every 16 elements so that each lane's two pairs are neighbours."""
    sixteens = tl.reshape(tile, [tile.numel // 16, 2, 4, 2])
    return tl.reshape(tl.permute(sixteens, (0, 2, 1, 3)), tile.shape)


@triton.jit
def prefetch_codes(
    weight: Packed, output: tl.tensor, first_block: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, LINES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Ask for LINES of 128 bytes for each output, from the first plane."""
    blocks: tl.constexpr = (INPUTS + 127) // 128
    output, line = output.to(tl.int64)[:, None], tl.arange(0, LINES)[None, :]
    if LAYOUT.levels == "e4m3":
        cell = (output * blocks + tl.minimum(first_block + line, blocks - 1)) * 128
    else:
        words: tl.constexpr = 64 * LAYOUT.low_bits  # In a block of a panel.
        within = first_block * words + (line * 16 + output % 16) * 32
        cell = output // 16 * (blocks * words) + tl.minimum(within, blocks * words - 1)
    prefetch(weight.codes + cell, OVERLAP)


@triton.jit
def load_scales(
    weight: Packed, output: tl.tensor, first_group: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, GROUPS: tl.constexpr,
    TIMES: tl.constexpr = 1.0, SHARED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The scales, and the offsets times TIMES: float32 [blocks, outputs, spans]."""
    field = load_fields(
        weight.scales, output, first_group, LAYOUT.scale_bits, INPUTS, LAYOUT.span, GROUPS, SHARED
    )
    if LAYOUT.scale == "float16":
        scale = _float16(field)
    elif LAYOUT.scale == "e8m0":
        scale = tl.maximum(field << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif LAYOUT.scale == "e4m3":
        row_factor = tl.load(weight.factors + output[None, :, None]).to(tl.float32, bitcast=True)
        scale = _e4m3_over_256(field) * (row_factor * 256)
    else:
        wide: tl.constexpr = (GROUPS + 7) // 8
        word = tl.arange(0, 1)
        factors = load_words(weight.factors, output, first_group // 8, word, 1, wide, INPUTS // 256)
        if wide > 1:
            factors = tl.broadcast_to(factors[:, None, :, :], [wide, 2, output.shape[0], 1])
            factors = tl.reshape(factors, [2 * wide, output.shape[0], 1])
        scale = _multiple(field, _float16(factors))
    if LAYOUT.offset == "":
        offset = tl.zeros_like(scale)
    else:
        bits: tl.constexpr = LAYOUT.offset_bits
        field = load_fields(
            weight.offsets, output, first_group, bits, INPUTS, LAYOUT.span, GROUPS, SHARED
        )
        if LAYOUT.offset == "float16":
            offset = _float16(field) * TIMES
        elif LAYOUT.offset == "sixteenths":
            offset = field.to(tl.uint8).to(tl.float32) * (TIMES / -16) * scale
        else:
            offset = _multiple(field, _float16(factors >> 16) * TIMES)
    return scale, offset


@triton.jit
def float_levels(words: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Pairs of codes as float32, along a new last axis."""
    codes = tl.join(words & 0xFF, words >> 16)
    if LAYOUT.levels == "e2m1":
        levels = _float16((codes & 7) << 9 | (codes & 8) << 12) * 2.0**14
    elif LAYOUT.levels == "iq4":
        odd = codes & 4 != 0
        first = tl.where(odd, _IQ4_WORDS[1], _IQ4_WORDS[0])
        word = tl.where(codes & 8 != 0, tl.where(odd, _IQ4_WORDS[3], _IQ4_WORDS[2]), first)
        levels = _biased(word >> (codes & 3) * 8 & 0xFF) - (2.0**23 + 128)
    else:
        levels = _biased(codes) - (2.0**23 + LAYOUT.zero)
    return levels


@triton.jit
def _biased(field: tl.tensor) -> tl.tensor:
    """2**23 plus the field, as a float. Converting every weight would be slower than memory."""
    return (field | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _multiple(field: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return field.to(tl.int8).to(tl.float32) * factor


@triton.jit
def _float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e4m3_over_256(bits: tl.tensor) -> tl.tensor:
    """Without the device's help. The sum carries the sign one bit further."""
    return _float16((bits + (bits & 0x80)) << 7)


@triton.jit
def fp8_levels(codes: tl.tensor) -> tl.tensor:
    """In some wider float. They come as bytes where the device has no such type."""
    if codes.dtype != tl.uint8:
        levels = codes.to(tl.float32)
    elif pairs.available():
        levels = pairs.e4m3(codes)
    else:
        levels = _e4m3_over_256(codes.to(tl.int32)) * 256
    return levels


@triton.jit
def _fp8_tile(
    weight: Packed, output: tl.tensor, first_group: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    width: tl.constexpr = (INPUTS + 127) // 128 * 128
    column = first_group * 32 + tl.arange(0, GROUPS * 32)[None, :]
    cells = weight.codes + output.to(tl.int64)[:, None] * width
    # Past the end it reads the first inputs again.
    values = tl.load(cells + (column if width % (GROUPS * 32) == 0 else column % width))
    scales = weight.scales + output[:, None] // LAYOUT.scale_rows
    spans: tl.constexpr = (GROUPS + 3) // 4 if LAYOUT.span else 1
    if LAYOUT.span:
        span = tl.minimum(first_group // 4 + tl.arange(0, spans), width // 128 - 1)
        scales += span[None, :] * weight.scale_stride
    scale = tl.load(scales)
    scale = tl.broadcast_to(scale[:, :, None], [output.shape[0], spans, GROUPS * 32 // spans])
    return fp8_levels(values).to(tl.float32) * tl.reshape(scale, values.shape)


@triton.jit(do_not_specialize=["rows"])
def _expand(
    ids: tl.tensor, weight: Packed, out: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    row, first_group = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * GROUPS
    output = tl.load(ids + row, row < rows, other=0)
    values = load_tile(weight, output, first_group, INPUTS, LAYOUT, GROUPS)
    column = first_group * 32 + tl.arange(0, GROUPS * 32)[None, :]
    cells = out + row.to(tl.int64)[:, None] * INPUTS + column
    tl.store(cells, values.to(out.dtype.element_ty), (row < rows)[:, None] & (column < INPUTS))
