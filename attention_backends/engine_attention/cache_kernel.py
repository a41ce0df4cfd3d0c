"""The Triton kernel that stores keys and values in a paged cache."""

import triton
import triton.language as tl
from torch import Tensor


def write_pages(
    keys: Tensor,
    values: Tensor | None,
    slots: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    compression: int = 1,
) -> None:
    """Store [tokens, kv_heads, head_size] at `slots`, in `PagedAttention.pages`. -1 is skipped."""
    tokens, heads, head_size = keys.shape
    _write_pages[tokens, heads](
        keys, values, slots, key_pages, value_pages,
        *keys.stride()[:2], *(keys if values is None else values).stride()[:2],
        *key_pages.stride()[:3],
        PAGE=key_pages.shape[1], HEAD=head_size, WIDTH=triton.next_power_of_2(head_size),
        COMPRESSION=compression, num_warps=1,
    )  # fmt: skip


@triton.jit
def slot_offset(
    slot: tl.tensor, head: tl.tensor,
    page_stride: tl.tensor, slot_stride: tl.tensor, head_stride: tl.tensor, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where a head of a slot begins. A cache may hold more than 2**31 elements."""
    slot = slot.to(tl.int64)
    return slot // PAGE * page_stride + slot % PAGE * slot_stride + head.to(tl.int64) * head_stride


@triton.jit
def store_pair(
    key_target: tl.tensor, value_target: tl.tensor, key: tl.tensor, value: tl.tensor,
    mask: tl.tensor,
) -> None:  # fmt: skip
    """Store a value that is not finite as 0, and its key as NaN.

    Its own sequence still ends in NaN. The block's next owner does not: some libraries read stale
    slots, and mask their scores but multiply their values by 0.
    """
    key, value = key.to(tl.float32), value.to(tl.float32)
    finite = tl.abs(value) < float("inf")
    _store(key_target, tl.where(finite, key, float("nan")), mask)
    _store(value_target, tl.where(finite, value, 0.0), mask)


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store in the cache's type. fp8 saturates, where a plain conversion may give NaN."""
    dtype: tl.constexpr = target.dtype.element_ty
    if dtype.is_fp8():
        largest: tl.constexpr = 240.0 if dtype.is_fp8e4b8() else 448.0
        x = tl.where(x > largest, largest, tl.where(x < -largest, -largest, x))
    tl.store(target, x.to(dtype), mask)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write_pages(
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    key_pages: tl.tensor, value_pages: tl.tensor,
    key_stride: tl.tensor, key_head_stride: tl.tensor,
    value_stride: tl.tensor, value_head_stride: tl.tensor,
    page_stride: tl.tensor, slot_stride: tl.tensor, head_stride: tl.tensor,
    PAGE: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, COMPRESSION: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, WIDTH)
    slot = tl.load(slots + token)
    if COMPRESSION > 1:
        slot = tl.where((slot + 1) % COMPRESSION == 0, (slot + 1) // COMPRESSION - 1, -1)
    key = tl.load(keys + token * key_stride + head * key_head_stride + column, column < HEAD)
    at = slot_offset(slot, head, page_stride, slot_stride, head_stride, PAGE) + column
    live = (column < HEAD) & (slot >= 0)
    if values is None:
        _store(key_pages + at, key.to(tl.float32), live)
    else:
        source = values + token * value_stride + head * value_head_stride + column
        store_pair(key_pages + at, value_pages + at, key, tl.load(source, column < HEAD), live)
