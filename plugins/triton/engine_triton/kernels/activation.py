"""The gated activation of a feed-forward layer."""

import triton
import triton.language as tl
from torch import Tensor

from engine.plugin import Activation
from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import wait_for_inputs

_BLOCK = 1024


def gated_act(kind: Activation, x: Tensor, gpu: Gpu) -> Tensor:
    """The activation of the first half of the last axis, times the second half."""
    width = x.shape[-1] // 2
    rows = x.flatten(0, -2)
    out = x.new_empty(*x.shape[:-1], width)
    _gated_act[rows.shape[0], triton.cdiv(width, _BLOCK)](
        rows, out, rows.stride(0), KIND=kind, WIDTH=width, BLOCK=_BLOCK, **overlap.options(gpu)
    )
    return out


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr,
    SLOPE: tl.constexpr = 0.0, LIMIT: tl.constexpr = 0.0,
) -> tl.tensor:  # fmt: skip
    """In float32. A LIMIT caps the gate and bounds `up`. SLOPE is for gpt-oss's kind, "clamped"."""
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if KIND == "silu":
        active = gate * _sigmoid(gate)
    elif KIND == "gelu":
        active = gate * 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 z); the factor is 2 sqrt(2 / pi).
        active = gate * _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif KIND == "clamped":
        active = gate * _sigmoid(gate * SLOPE)
        up += 1
    else:
        tl.static_assert(KIND == "relu")
        active = tl.where(gate < 0, 0.0, gate)
    return active * up


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """With no division, which takes registers that a matmul's largest tiles cannot spare."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _gated_act(
    x: tl.tensor, out: tl.tensor, stride: tl.tensor,
    KIND: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(x + row * stride + column, inside).to(tl.float32)
    up = tl.load(x + row * stride + WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, activate(gate, up, KIND).to(out.dtype.element_ty), inside)
