"""The small kernels around sampling. Each changes its first argument, and copies nothing."""

import triton
import triton.language as tl
from torch import Tensor

_EDIT_BLOCK = 256
_LIST_PROGRAMS = 4  # They take a list's blocks in turns.
_MASK_BLOCK = 4096


def edit(logits: Tensor, index: Tensor, values: Tensor) -> None:
    """Apply a `LogitEdits`."""
    count = index.shape[0]
    _edit[(triton.cdiv(count, _EDIT_BLOCK),)](
        logits, index.contiguous(), values.contiguous(), logits.stride(0), count,
        BLOCK=_EDIT_BLOCK, enable_fp_fusion=False,
    )  # fmt: skip


def edit_from(logits: Tensor, lists: Tensor, rows: Tensor) -> None:
    """Apply the lists of edits that `rows` names."""
    _edit_from[(rows.shape[0], _LIST_PROGRAMS)](
        logits, lists.contiguous(), rows.contiguous(), logits.stride(0), lists.shape[1],
        BLOCK=_EDIT_BLOCK, enable_fp_fusion=False,
    )  # fmt: skip


def mask(logits: Tensor, rows: Tensor, bits: Tensor) -> None:
    """Apply a `TokenMasks`."""
    vocabulary = logits.shape[1]
    block = min(triton.next_power_of_2(vocabulary), _MASK_BLOCK)
    _mask[(rows.shape[0], triton.cdiv(vocabulary, block))](
        logits, rows.contiguous(), bits.contiguous(), logits.stride(0), bits.shape[1],
        VOCABULARY=vocabulary, BLOCK=block, num_warps=8,
    )  # fmt: skip


def feed(ids: Tensor, sampled: Tensor) -> None:
    """Replace each -1 - i by the sampled token i."""
    count = ids.shape[0]
    _feed[(triton.cdiv(count, _EDIT_BLOCK),)](ids, sampled, count, BLOCK=_EDIT_BLOCK)


@triton.jit
def _penalise(places: tl.tensor, penalty: tl.tensor, bias: tl.tensor, live: tl.tensor) -> None:
    """Each operation is rounded as IEEE 754 has it, so the bits are the reference's."""
    old = tl.load(places, live, other=0.0)
    tl.store(places, tl.where(old > 0, tl.div_rn(old, penalty), old * penalty) + bias, live)


@triton.jit(do_not_specialize=["count"])
def _edit(
    logits: tl.tensor, index: tl.tensor, values: tl.tensor, stride: tl.tensor, count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    row = tl.load(index + 2 * at, live, other=0).to(tl.int64)
    token = tl.load(index + 2 * at + 1, live, other=0)
    penalty = tl.load(values + 2 * at, live, other=1.0)
    bias = tl.load(values + 2 * at + 1, live, other=0.0)
    _penalise(logits + row * stride + token, penalty, bias, live)


@triton.jit
def _edit_from(
    logits: tl.tensor, lists: tl.tensor, rows: tl.tensor, stride: tl.tensor, entries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows += 3 * tl.program_id(0)
    logits += tl.load(rows).to(tl.int64) * stride
    lists += tl.load(rows + 1).to(tl.int64) * entries * 3
    count, start = tl.load(rows + 2), tl.program_id(1) * BLOCK
    while start < count:
        at = start + tl.arange(0, BLOCK)
        live = at < count
        token = tl.load(lists + 3 * at, live, other=0)
        penalty = tl.load(lists + 3 * at + 1, live, other=0).to(tl.float32, bitcast=True)
        bias = tl.load(lists + 3 * at + 2, live, other=0).to(tl.float32, bitcast=True)
        _penalise(logits + token, penalty, bias, live)
        start += tl.num_programs(1) * BLOCK


@triton.jit
def _mask(
    logits: tl.tensor, rows: tl.tensor, bits: tl.tensor, stride: tl.tensor, words: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    which = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = token < VOCABULARY
    word = tl.load(bits + which * words + (token >> 5), live, other=0)
    places = logits + tl.load(rows + which).to(tl.int64) * stride + token
    # Allowed logits are written too: a store under a ragged mask goes a word at a time.
    allowed = ((word >> (token & 31)) & 1) != 0
    tl.store(places, tl.where(allowed, tl.load(places, live), -float("inf")), live)


@triton.jit(do_not_specialize=["count"])
def _feed(ids: tl.tensor, sampled: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(ids + at, at < count, other=0)
    token = tl.load(sampled + (-1 - given), given < 0, other=0)
    tl.store(ids + at, tl.maximum(token, 0), given < 0)
