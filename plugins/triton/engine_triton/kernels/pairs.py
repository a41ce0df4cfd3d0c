"""Dequantising two weights an instruction, as the 16-bit floats in the halves of a word.

At four bits a weight, memory is faster than float32 arithmetic on each of them.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq
from triton.runtime.jit import constexpr_function

from engine_triton.layouts import Layout

_MINUS_ZERO = tl.constexpr(-0x7FFF8000)  # In both halves.


@constexpr_function
def available() -> bool:
    """Whether the target has arithmetic on pairs."""
    return not triton.knobs.runtime.interpret and cuda_capability_geq(8)


@constexpr_function
def serve(layout: Layout, dtype: tl.dtype) -> bool:
    """Whether the target multiplies pairs of this type, and these codes become them cheaply."""
    cheap = layout.levels == "e2m1" or (layout.levels == "integer" and layout.bits < 8)
    return cheap and dtype.primitive_bitwidth == 16 and available()


@triton.jit
def dequantize(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor,
    LAYOUT: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pairs of codes as weights, along a new last axis. The scale and the offset are float32."""
    mantissa: tl.constexpr = DTYPE.fp_mantissa_width
    bias: tl.constexpr = DTYPE.exponent_bias
    one: tl.constexpr = (bias << mantissa) * 0x10001
    # Integers count from the middle of their range, where the offset is too small to round badly.
    middle: tl.constexpr = 1 << LAYOUT.bits - 1
    if LAYOUT.levels == "e2m1":
        levels = e2m1(codes, DTYPE)
    else:  # The code, as the last bits of 2**mantissa.
        power: tl.constexpr = (bias + mantissa << mantissa) * 0x10001
        start: tl.constexpr = power + middle * 0x10001 + _MINUS_ZERO
        levels = _fma(codes, one, start, DTYPE)
    if LAYOUT.offset == "":
        rest = tl.full(scale.shape, _MINUS_ZERO, tl.int32)
    else:
        rest = _twice(offset + middle * scale, DTYPE)
    if LAYOUT.scale != "e8m0":
        # DTYPE has too few bits for the scale, so a second product adds what it leaves out.
        leading = (scale.to(tl.int32, bitcast=True) & -(1 << 23 - mantissa)).to(
            tl.float32, bitcast=True
        )
        rest = _fma(levels, _twice(scale - leading, DTYPE), rest, DTYPE)
        scale = leading
    weights = _fma(levels, _twice(scale, DTYPE), rest, DTYPE)
    return halves(weights, DTYPE)


@triton.jit
def halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def e2m1(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The codes' bits are moved to DTYPE's sign and least exponents, and multiplied from there."""
    mantissa: tl.constexpr = DTYPE.fp_mantissa_width
    if tl.bfloat16 == DTYPE:
        tiny = codes * (1 << 12 | 1 << 6) & (7 << 6) * 0x10001 + _MINUS_ZERO
    else:
        tiny = (codes & 0x70007) << 9 | (codes & 0x80008) << 12
    return _fma(tiny, (2 * DTYPE.exponent_bias - 1 << mantissa) * 0x10001, _MINUS_ZERO, DTYPE)


@triton.jit
def e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes as bfloat16, four at a time, in the same way. 0x7B80 is 2**120."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 a, b, factor, nought;
        mov.b32 factor, 0x7B807B80;
        mov.b32 nought, 0x80008000;
        prmt.b32 a, $2, 0, 0x9180;
        prmt.b32 b, $2, 0, 0xB3A2;
        shl.b32 a, a, 4;
        shl.b32 b, b, 4;
        and.b32 a, a, 0x87F087F0;
        and.b32 b, b, 0x87F087F0;
        fma.rn.bf16x2 $0, a, factor, nought;
        fma.rn.bf16x2 $1, b, factor, nought;
        }""",
        "=r,=r,r", [codes], tl.bfloat16, True, 4,
    )  # fmt: skip


@triton.jit
def with_exponent(words: tl.tensor, MASK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The masked bits of each half, as the last bits of a power of two."""
    mantissa: tl.constexpr = DTYPE.fp_mantissa_width
    return _mask_or(words, MASK * 0x10001, (DTYPE.exponent_bias + mantissa << mantissa) * 0x10001)


@triton.jit
def _mask_or(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a & b | c. With two constants, the compiler would make two instructions of it."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
    )


@triton.jit
def _twice(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    name: tl.constexpr = "bf16x2" if tl.bfloat16 == DTYPE else "f16x2"
    return tl.inline_asm_elementwise(
        "cvt.rn." + name + ".f32 $0, $1, $1;", "=r,f", [value], tl.int32, True, 1
    )


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    name: tl.constexpr = "bf16x2" if tl.bfloat16 == DTYPE else "f16x2"
    return tl.inline_asm_elementwise(
        "fma.rn." + name + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
    )
