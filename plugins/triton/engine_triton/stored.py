"""A checkpoint's own bits, rearranged on the device into our layouts. No weight changes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Blocks, Minifloats
from engine_triton.layouts import BLOCK, SLAB, Fields, Layout, QuantizedWeight, pack_fields

_MXFP4 = Layout(4, "e2m1", scale="e8m0")
_NVFP4 = Layout(4, "e2m1", span=16, scale="e4m3")


def pack_stored(
    matrix: Blocks | Minifloats, device: torch.device, fp8: torch.dtype | None
) -> QuantizedWeight:
    """`fp8` is the device's own 8-bit float."""
    if isinstance(matrix, Blocks):
        return _pack_blocks(matrix, device)
    if matrix.kind == "FP8":
        return _pack_fp8(matrix, device, fp8)

    def read(rows: slice) -> Fields:
        codes = _bits(matrix.values[rows].to(device), 4, 1)
        factors = None
        if matrix.kind == "NVFP4":
            given = matrix.row_scales
            factors = torch.ones(len(codes)) if given is None else given[rows]
            factors = factors.to(device).view(torch.int32)[:, None]
        return Fields(codes, matrix.scales[rows].to(device), None, factors)

    return pack_fields(matrix.shape, _MXFP4 if matrix.kind == "MXFP4" else _NVFP4, read, device)


def _pack_fp8(matrix: Minifloats, device: torch.device, fp8: torch.dtype | None) -> QuantizedWeight:
    """The values, [outputs, padded inputs], and the scales, [spans, outputs / scale_rows]."""
    (outputs, inputs), scales = matrix.shape, matrix.scales
    shared = torch.equal(scales[::BLOCK].repeat_interleave(BLOCK, dim=0)[:outputs], scales)
    span, scale_rows = BLOCK if scales.shape[1] > 1 else 0, BLOCK if shared else 1
    scales = scales[::scale_rows].T.to(device, copy=True).contiguous()
    values = torch.empty(outputs, inputs + -inputs % BLOCK, dtype=torch.uint8, device=device)
    step = max(1, SLAB // inputs)
    for source, target in zip(matrix.values.split(step), values.split(step), strict=True):
        bits = functional.pad(source.to(device), (0, -inputs % BLOCK))
        if fp8 == torch.float8_e4m3fnuz:  # Its NaN has the bits of -0.
            bits = bits.masked_fill(bits == 0x80, 0).masked_fill_(bits & 0x7F == 0x7F, 0x80)
        target.copy_(bits)
    if fp8 == torch.float8_e4m3fnuz:  # The same bits are worth half.
        scales *= 2
    layout = Layout(8, "e4m3", span=span, scale="float32", scale_rows=scale_rows)
    return QuantizedWeight(matrix.shape, "int8", (values.view(fp8 or torch.uint8), scales), layout)


def _pack_blocks(matrix: Blocks, device: torch.device) -> QuantizedWeight:
    size, layout, decode = _GGUF[matrix.kind]

    def read(rows: slice) -> Fields:
        data = matrix.data[rows].to(device)
        fields = vars(decode(data.reshape(-1, size))).values()
        return Fields(*(None if f is None else f.reshape(len(data), -1) for f in fields))  # type: ignore[arg-type]

    return pack_fields(matrix.shape, layout, read, device)


def _bits(data: Tensor, width: int, run: int) -> Tensor:
    """The fields of `width` bits in rows of bytes. Each `run` bytes give their lowest fields first,
    then their next ones, and so on."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=data.device)[:, None]
    fields: Tensor = data.unflatten(1, (-1, 1, run)).bitwise_right_shift(shifts)
    return (fields & (1 << width) - 1).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data[:, :1].int() | data[:, 1:2].int() << 8


def _factors(data: Tensor) -> Tensor:
    """Two float16s as a word. GGUF subtracts multiples of the second, and we add them."""
    return _half(data) | (_half(data[:, 2:]) ^ 0x8000) << 16


def _q4_0(block: Tensor) -> Fields:
    return Fields(_bits(block[:, 2:], 4, 16), _half(block))


def _q8_0(block: Tensor) -> Fields:
    return Fields(block[:, 2:] ^ 128, _half(block))


def _q4_1(block: Tensor) -> Fields:
    return Fields(_bits(block[:, 4:], 4, 16), _half(block), _half(block[:, 2:]))


def _five_bits(data: Tensor) -> Tensor:
    return _bits(data[:, 4:], 4, 16) | _bits(data[:, :4], 1, 1) << 4


def _q5_0(block: Tensor) -> Fields:
    return Fields(_five_bits(block[:, 2:]), _half(block))


def _q5_1(block: Tensor) -> Fields:
    return Fields(_five_bits(block[:, 4:]), _half(block), _half(block[:, 2:]))


def _q2_k(block: Tensor) -> Fields:
    both = block[:, :16]
    return Fields(_bits(block[:, 16:80], 2, 32), both & 15, both >> 4, _factors(block[:, 80:]))


def _q3_k(block: Tensor) -> Fields:
    codes = _bits(block[:, 32:96], 2, 32) | _bits(block[:, :32], 1, 32) << 2
    scales = _bits(block[:, 96:104], 4, 8) | _bits(block[:, 104:108], 2, 4) << 4
    return Fields(codes, scales - 32, None, _half(block[:, 108:]))


def _with_minimums(codes: Tensor, block: Tensor) -> Fields:
    """Of eight 6-bit scales and minimums, the last four have their top bits above the first's."""
    first, rest = block[:, 4:12], _bits(block[:, 12:16], 4, 4)
    both = torch.cat([(first & 63).view(-1, 2, 4), (rest | first >> 6 << 4).view(-1, 2, 4)], 2)
    return Fields(codes, both[:, 0], both[:, 1], _factors(block))


def _q4_k(block: Tensor) -> Fields:
    return _with_minimums(_bits(block[:, 16:], 4, 32), block)


def _q5_k(block: Tensor) -> Fields:
    return _with_minimums(_bits(block[:, 48:], 4, 32) | _bits(block[:, 16:48], 1, 32) << 4, block)


def _q6_k(block: Tensor) -> Fields:
    codes = _bits(block[:, :128], 4, 64) | _bits(block[:, 128:192], 2, 32) << 4
    return Fields(codes, block[:, 192:208], None, _half(block[:, 208:]))


def _iq4_nl(block: Tensor) -> Fields:
    return Fields(_bits(block[:, 2:], 4, 16), _half(block))


def _iq4_xs(block: Tensor) -> Fields:
    scales = _bits(block[:, 4:8], 4, 1) | _bits(block[:, 2:4], 2, 1) << 4
    return Fields(_bits(block[:, 8:], 4, 16), scales - 32, None, _half(block))


def _mxfp4(block: Tensor) -> Fields:
    return Fields(_bits(block[:, 1:], 4, 16), block[:, :1])


# The bytes of a block, the layout, and what reads [blocks, bytes].
_GGUF: dict[str, tuple[int, Layout, Callable[[Tensor], Fields]]] = {
    "Q4_0": (18, Layout(4, zero=8), _q4_0),
    "Q8_0": (34, Layout(8, zero=128), _q8_0),
    "Q4_1": (20, Layout(4, offset="float16"), _q4_1),
    "Q5_0": (22, Layout(5, zero=16), _q5_0),
    "Q5_1": (24, Layout(5, offset="float16"), _q5_1),
    "Q2_K": (84, Layout(2, span=16, scale="nibble", offset="nibble"), _q2_k),
    "Q3_K": (110, Layout(3, zero=4, span=16, scale="byte"), _q3_k),
    "Q4_K": (144, Layout(4, scale="byte", offset="byte"), _q4_k),
    "Q5_K": (176, Layout(5, scale="byte", offset="byte"), _q5_k),
    "Q6_K": (210, Layout(6, zero=32, span=16, scale="byte"), _q6_k),
    "IQ4_NL": (18, Layout(4, "iq4"), _iq4_nl),
    "IQ4_XS": (136, Layout(4, "iq4", scale="byte"), _iq4_xs),
    "MXFP4": (17, _MXFP4, _mxfp4),
}
KINDS = ("FP8", "NVFP4", *_GGUF)
