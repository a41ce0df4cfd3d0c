"""RMS norm, alone or fused with the residual's addition, and layer norm."""

import triton
import triton.language as tl
from torch import Tensor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import wait_for_inputs


def normalize(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    centre: bool = False,
    shares: Tensor | None = None,
    extra: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual over the last axis, and that sum. `centre` removes the mean.

    With `shares`, [rows, k], x is [rows, k, width] and stands for its weighted sum, plus `extra`.
    A float32 `weight` is applied before the result is rounded.
    """
    width, k = x.shape[-1], 0 if shares is None else x.shape[1]
    out = x.new_empty((len(x), width) if k else x.shape)
    total = x if residual is None else x.new_empty(out.shape)
    vectors = _as_vectors(x)
    others = vectors if residual is None else _as_vectors(residual)
    block = triton.next_power_of_2(width)
    _normalize[len(x), 1 if k else vectors.shape[1]](
        vectors, others, weight, bias, shares, extra, out, total,
        *vectors.stride()[:2], *others.stride()[:2],
        _vector_stride(weight, width), 0 if bias is None else _vector_stride(bias, width),
        0 if shares is None else shares.stride(0), 0 if extra is None else extra.stride(0), eps,
        WIDTH=width, BLOCK=block, K=k, ADD=residual is not None, CENTRE=centre,
        num_warps=min(max(block // (256 if k else 512), 1), 16), **overlap.options(gpu),
    )  # fmt: skip
    return out, total


def _as_vectors(x: Tensor) -> Tensor:
    """[rows, vectors in a row, width]: a norm for each head reads a strided slice in place."""
    return x.unsqueeze(1) if x.dim() == 2 else x.flatten(1, -2)


def _vector_stride(parameter: Tensor, width: int) -> int:
    """A row's vectors may have parameters of their own."""
    return parameter.stride(-2) if parameter.numel() > width else 0


@triton.jit
def mix(
    parts: tl.tensor, stride: tl.tensor, shares: tl.tensor, inside: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """The weighted sum of K vectors that lie `stride` apart, in their own type."""
    total = tl.zeros(parts.shape, tl.float32)
    for k in tl.static_range(K):
        value = tl.load(parts + k * stride, inside, other=0.0).to(tl.float32)
        total += value * tl.load(shares + k).to(tl.float32)
    return total.to(parts.dtype.element_ty)


@triton.jit
def _normalize(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    shares: tl.tensor, extra: tl.tensor,
    out: tl.tensor, total: tl.tensor, x_stride: tl.tensor, x_vector_stride: tl.tensor,
    residual_stride: tl.tensor, residual_vector_stride: tl.tensor,
    weight_stride: tl.tensor, bias_stride: tl.tensor,
    shares_stride: tl.tensor, extra_stride: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, K: tl.constexpr,
    ADD: tl.constexpr, CENTRE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    dtype: tl.constexpr = out.dtype.element_ty
    row, vector = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    target = (row * tl.num_programs(1) + vector) * WIDTH + column
    gain = tl.load(weight + vector * weight_stride + column, inside).to(tl.float32)
    source = x + row * x_stride + vector * x_vector_stride + column
    if K:
        value = mix(source, x_vector_stride, shares + row * shares_stride, inside, K)
    else:
        value = tl.load(source, inside, other=0.0)
    if extra is not None:
        other = tl.load(extra + row * extra_stride + column, inside, other=0.0)
        value = (value.to(tl.float32) + other.to(tl.float32)).to(dtype)
    if ADD:
        at = row * residual_stride + vector * residual_vector_stride + column
        other = tl.load(residual + at, inside, other=0.0)
        value = (value.to(tl.float32) + other.to(tl.float32)).to(dtype)
        tl.store(total + target, value, inside)
    wide = value.to(tl.float32)
    if CENTRE:
        wide = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    # Rounded before the gain, as the models were in training.
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)).to(weight.dtype.element_ty)
    result = (normed.to(tl.float32) * gain).to(dtype)
    if bias is not None:
        shift = tl.load(bias + vector * bias_stride + column, inside).to(tl.float32)
        result = (result.to(tl.float32) + shift).to(dtype)
    tl.store(out + target, result, inside)
