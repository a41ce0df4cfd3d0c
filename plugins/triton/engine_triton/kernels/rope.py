"""Rotary position embedding, alone or fused with a norm or with the write to a paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from engine_attention import overlap
from engine_attention.cache_kernel import slot_offset, store_pair
from engine_attention.hardware import Gpu
from engine_attention.overlap import wait_for_inputs

_HEADS = 8  # Heads in a program.


def rope(
    x: Tensor, positions: Tensor, table: Tensor, gain: Tensor | None = None, eps: float = 0.0
) -> Tensor:
    """Rotate x, [tokens, heads, head_size], after each head's RMS norm if there is a `gain`."""
    tokens, heads, head_size = x.shape
    out = x.new_empty(x.shape)
    _rope[tokens, triton.cdiv(heads, _HEADS)](
        x, out, positions, table, *x.stride()[:2], table.stride(0), gain, eps,
        HEADS=heads, HALF=head_size // 2,
        TILE=_HEADS, WIDTH=triton.next_power_of_2(head_size // 2), num_warps=2,
    )  # fmt: skip
    return out


def rope_write_pages(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    table: Tensor,
    slots: Tensor,
    pages: tuple[Tensor, Tensor],
    gpu: Gpu,
    gains: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
) -> Tensor:
    """In one launch: store rotated keys and plain values at `slots`, and rotate the queries.
    `gains` are those of an RMS norm of each query and each key, which comes first."""
    tokens, heads, head_size = queries.shape
    kv_heads = keys.shape[1]
    out = queries.new_empty(queries.shape)
    _rope_write_pages[tokens, triton.cdiv(heads, _HEADS) + triton.cdiv(kv_heads, _HEADS)](
        queries, keys, values, out, positions, table, slots, *pages,
        *queries.stride()[:2], *keys.stride()[:2], *values.stride()[:2], table.stride(0),
        *pages[0].stride()[:3], *(gains or (None, None)), eps,
        HEADS=heads, KV_HEADS=kv_heads, HALF=head_size // 2, PAGE=pages[0].shape[1],
        TILE=_HEADS, WIDTH=triton.next_power_of_2(head_size // 2), num_warps=2,
        **overlap.options(gpu),
    )  # fmt: skip
    return out


@triton.jit
def _rotate(
    source: tl.tensor, angles: tl.tensor, column: tl.tensor, inside: tl.tensor,
    gain: tl.tensor, eps: tl.tensor, HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The two rotated halves of the heads that begin at `source`, [heads, 1], in their own type."""
    cos = tl.load(angles + column, column < HALF)
    sin = tl.load(angles + HALF + column, column < HALF)
    a = tl.load(source + column, inside, other=0.0).to(tl.float32)
    b = tl.load(source + HALF + column, inside, other=0.0).to(tl.float32)
    dtype: tl.constexpr = source.dtype.element_ty
    if gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1) / (2 * HALF) + eps)[:, None]
        a *= scale * tl.load(gain + column, column < HALF).to(tl.float32)
        b *= scale * tl.load(gain + HALF + column, column < HALF).to(tl.float32)
    return (a * cos - b * sin).to(dtype), (b * cos + a * sin).to(dtype)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rope(
    x: tl.tensor, out: tl.tensor, positions: tl.tensor, table: tl.tensor,
    stride: tl.tensor, head_stride: tl.tensor, table_stride: tl.tensor,
    gain: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (head < HEADS) & (column < HALF)
    angles = table + tl.load(positions + token).to(tl.int64) * table_stride
    source = x + token * stride + head * head_stride
    first, second = _rotate(source, angles, column, inside, gain, eps, HALF)
    target = out + (token * HEADS + head) * (2 * HALF) + column
    tl.store(target, first, inside)
    tl.store(target + HALF, second, inside)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_write_pages(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
    positions: tl.tensor, table: tl.tensor,
    slots: tl.tensor, key_pages: tl.tensor, value_pages: tl.tensor,
    query_stride: tl.tensor, query_head_stride: tl.tensor,
    key_stride: tl.tensor, key_head_stride: tl.tensor,
    value_stride: tl.tensor, value_head_stride: tl.tensor, table_stride: tl.tensor,
    page_stride: tl.tensor, slot_stride: tl.tensor, head_stride: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first programs take its queries, and the rest its keys and values."""
    wait_for_inputs(OVERLAP)
    query_tiles: tl.constexpr = (HEADS + TILE - 1) // TILE
    if tl.program_id(1) < query_tiles:
        _rope(
            queries, out, positions, table, query_stride, query_head_stride, table_stride,
            query_gain, eps, HEADS, HALF, TILE, WIDTH,
        )  # fmt: skip
    else:
        token = tl.program_id(0).to(tl.int64)
        head = (tl.program_id(1) - query_tiles) * TILE + tl.arange(0, TILE)[:, None]
        column = tl.arange(0, WIDTH)[None, :]
        inside = (head < KV_HEADS) & (column < HALF)
        slot = tl.load(slots + token)
        angles = table + tl.load(positions + token).to(tl.int64) * table_stride
        value = values + token * value_stride + head * value_head_stride + column
        value_first, value_second = tl.load(value, inside), tl.load(value + HALF, inside)
        key = keys + token * key_stride + head * key_head_stride
        key_first, key_second = _rotate(key, angles, column, inside, key_gain, eps, HALF)
        at = slot_offset(slot, head, page_stride, slot_stride, head_stride, PAGE) + column
        live = inside & (slot >= 0)
        store_pair(key_pages + at, value_pages + at, key_first, value_first, live)
        store_pair(key_pages + at + HALF, value_pages + at + HALF, key_second, value_second, live)
