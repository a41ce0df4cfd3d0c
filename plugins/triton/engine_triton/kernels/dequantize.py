"""Reading int8 and int4 weights, laid out as `engine_triton.quantize` describes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_triton.quantize import QuantizedWeight


class Packed(NamedTuple):
    """A quantised weight as one kernel argument: tensors outside a kernel, pointers inside."""

    words: Any
    scales: Any
    zeros: Any
    exponent: Any
    """The bits of the float 2**BITS. As a constant it would cost an instruction for each weight:
    the one that masks a code and sets its exponent takes only one immediate."""

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Packed":
        # int8 has no zeros; its kernels never read what stands in for them.
        parts = weight.tensors
        return cls(parts[0], parts[1], parts[-1], (127 + weight.bits) << 23)


def expand(ids: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The weight's rows at int32 `ids`, as floats."""
    inputs = weight.shape[1]
    out = ids.new_empty(ids.shape[0], inputs, dtype=dtype)
    groups = min(triton.next_power_of_2(triton.cdiv(inputs, 32)), 128)
    _expand[ids.shape[0], triton.cdiv(inputs, groups * 32)](
        ids, Packed.of(weight), out, INPUTS=inputs, BITS=weight.bits, GROUPS=groups
    )
    return out


@triton.jit
def load_groups(
    weight: Packed, output: tl.tensor, first_group: tl.tensor,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Words, [outputs, GROUPS * BITS], and their scales and zeros, [outputs, GROUPS].

    The zeros are 2**BITS too large, as `code`'s results are. Groups past the end have scale 0.
    """
    all_groups: tl.constexpr = (INPUTS + 31) // 32
    row = output.to(tl.int64)[:, None] * all_groups
    group = first_group + tl.arange(0, GROUPS)[None, :]
    word = first_group * BITS + tl.arange(0, GROUPS * BITS)[None, :]
    packed = tl.load(weight.words + row * BITS + word, word < all_groups * BITS, other=0)
    scale = tl.load(weight.scales + row + group, group < all_groups, other=0.0).to(tl.float32)
    if BITS == 8:
        zero = tl.full(scale.shape, 256 + 128, tl.float32)
    else:
        sixteenths = tl.load(weight.zeros + row + group, group < all_groups, other=0)
        zero = 16 + sixteenths.to(tl.float32) * 0.0625
    return packed, scale, zero


@triton.jit
def code(weight: Packed, words: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """2**BITS plus one code of each word, as a float.

    The code becomes the top of a mantissa: converting integers is too slow to keep up with memory.
    """
    shift: tl.constexpr = 23 - BITS - INDEX * BITS
    moved = words << shift if shift >= 0 else words >> -shift
    mantissa: tl.constexpr = ((1 << BITS) - 1) << (23 - BITS)
    return (moved & mantissa | weight.exponent).to(tl.float32, bitcast=True)


@triton.jit
def _four_codes(
    weight: Packed, words: tl.tensor, FIRST: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Every STEP-th code from FIRST on, along two new axes. A join stays within a thread."""
    a = code(weight, words, FIRST, BITS)
    b = code(weight, words, FIRST + STEP, BITS)
    c = code(weight, words, FIRST + 2 * STEP, BITS)
    d = code(weight, words, FIRST + 3 * STEP, BITS)
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def load_tile(
    weight: Packed, output: tl.tensor, first_group: tl.tensor,
    INPUTS: tl.constexpr, LAYOUT: tl.constexpr, GROUPS: tl.constexpr,
    DTYPE: tl.constexpr = tl.float32,
) -> tl.tensor:  # fmt: skip
    """A tile of the weight in DTYPE: [outputs, GROUPS * 32]. `first_group` is a multiple of GROUPS.

    Ask for the type that `tl.dot` will get: 16-bit tiles take half the instructions.
    """
    BITS: tl.constexpr = LAYOUT
    words, scale, zero = load_groups(weight, output, first_group, INPUTS, BITS, GROUPS)
    if BITS == 8:
        codes = _four_codes(weight, words, 0, 1, BITS)
    else:
        even, odd = _four_codes(weight, words, 0, 2, BITS), _four_codes(weight, words, 1, 2, BITS)
        codes = tl.join(even, odd)
    outputs: tl.constexpr = output.shape[0]
    codes = tl.permute(tl.reshape(codes, [outputs, GROUPS, BITS, 32 // BITS]), (0, 1, 3, 2))
    codes = tl.reshape(codes, [outputs, GROUPS, 32])
    values = codes * scale[:, :, None] - (zero * scale)[:, :, None]
    return tl.reshape(values, [outputs, GROUPS * 32]).to(DTYPE)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _expand(
    ids: tl.tensor, weight: Packed, out: tl.tensor,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    row, first_group = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS
    output = tl.load(ids + row + tl.arange(0, 1))
    values = load_tile(weight, output, first_group, INPUTS, BITS, GROUPS)
    column = first_group * 32 + tl.arange(0, GROUPS * 32)[None, :]
    tl.store(out + row * INPUTS + column, values.to(out.dtype.element_ty), column < INPUTS)
