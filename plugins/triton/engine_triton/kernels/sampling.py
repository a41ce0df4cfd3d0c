"""Sampling without sorting: `Ops.sample`, in two launches.

The first reads the logits once, over the whole device, and keeps each small group's largest logit
and its weight. The second has one program for each row, and reads only the groups that matter.

Top-k and top-p each come down to a floor on the weights. Positive floats order as their bits do,
so the floor is found exactly by bisecting integers. That happens in registers if the best groups
hold all that is kept, and otherwise takes several passes over the row. No size depends on the
number of rows, and so no sum's order does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUP = 64  # logits
_BEST_GROUPS = 128  # that a program holds in registers
_SUMMARY_GROUPS = 64  # for each program of the first launch
_BLOCK = 2048  # Logits that a pass over the row loads at once.

_ONE = tl.constexpr(0x3F800000)  # The bits of the largest weight.
_PARTS = tl.constexpr(8)  # A pass over the row cuts the range of floors into this many.
_UNROLL = tl.constexpr(4)  # Blocks that a pass has on their way from memory.


def sample(logits: Tensor, settings: Tensor | None) -> Tensor:
    """Draw a token for each row of float32 logits: int32 [rows]."""
    rows, vocabulary = logits.shape
    groups = triton.next_power_of_2(triton.cdiv(vocabulary, _GROUP))
    each, block = min(groups, _SUMMARY_GROUPS), min(groups * _GROUP, _BLOCK)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    summary = logits.new_empty(rows, 3, groups)  # Largest logits, weights, and room for a list.
    # Greedy steps run the same compiled kernels, so the first sampled request waits for nothing.
    given = logits if settings is None else settings
    shared = logits, given, summary, logits.stride(0), given.stride(0), int(settings is not None)
    _summarize[(rows, triton.cdiv(vocabulary, each * _GROUP))](
        *shared, VOCABULARY=vocabulary, GROUP=_GROUP, GROUPS=groups, EACH=each, num_warps=8
    )
    _sample[(rows,)](
        *shared, tokens,
        VOCABULARY=vocabulary, GROUP=_GROUP, GROUPS=groups, BEST=min(groups, _BEST_GROUPS),
        BLOCK=block, num_warps=max(block // 128, 1),
    )  # fmt: skip
    return tokens


@triton.jit
def _scale(temperature: tl.tensor) -> tl.tensor:
    """Never 0 or infinite, so that a weight is never NaN."""
    return tl.minimum(tl.maximum(1.4426950408889634 / temperature, 1e-30), 1e38)


@triton.jit
def _weights(
    logits: tl.tensor, token: tl.tensor, largest: tl.tensor, scale: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    logit = tl.load(logits + token, token < VOCABULARY, other=-float("inf"))
    return tl.exp2((logit - largest) * scale)


@triton.jit
def _bits(weight: tl.tensor) -> tl.tensor:
    return weight.to(tl.int32, bitcast=True)


@triton.jit
def _kept(weight: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Floors are the bits of a weight."""
    return tl.where(_bits(weight) >= floor, weight, 0.0)


@triton.jit(
    do_not_specialize=["settings_stride", "has_settings"],
    do_not_specialize_on_alignment=["settings"],
)
def _summarize(
    logits: tl.tensor, settings: tl.tensor, summary: tl.tensor,
    stride: tl.tensor, settings_stride: tl.tensor, has_settings: tl.tensor,
    VOCABULARY: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, EACH: tl.constexpr,
) -> None:  # fmt: skip
    """Each group's largest logit, where a NaN counts as infinity, and its weight beside that."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * EACH + tl.arange(0, EACH)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    temperature = tl.load(settings + row * settings_stride, has_settings != 0, other=0.0)
    logit = tl.load(logits + row * stride + token, token < VOCABULARY, other=-float("inf"))
    largest = tl.max(tl.where(logit == logit, logit, float("inf")), 1)
    summary += row * 3 * GROUPS + group
    tl.store(summary, largest)
    if temperature > 0:
        base = tl.where(largest > -float("inf"), largest, 0.0)
        weight = tl.exp2((logit - base[:, None]) * _scale(temperature))
        tl.store(summary + GROUPS, tl.sum(weight, 1))


@triton.jit
def _raise_floor(
    weight: tl.tensor, low: tl.tensor, target: tl.tensor, slack: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """The highest floor from `low` up that keeps `target` tokens (COUNT) or `target` weight, or
    one that falls short of that by at most `slack`.

    Each step moves a bound past the pivot to the nearest weight that occurs. That ends the search
    as soon as one candidate is left, well before the 30 steps that the bits would take.
    """
    bits, high = _bits(weight), tl.full([], _ONE, tl.int32)
    while low < high:
        pivot = (low + high + 1) // 2
        kept = tl.sum(tl.where(bits >= pivot, 1.0 if COUNT else weight, 0.0))
        if kept >= target:
            low = tl.min(tl.where(bits >= pivot, bits, high))
        else:
            high = tl.max(tl.where(bits >= pivot, low, bits))
            low = tl.where(kept >= target - slack, high, low)
    return low


@triton.jit
def _raise_floor_of_row(
    logits: tl.tensor, largest: tl.tensor, scale: tl.tensor,
    low: tl.tensor, high: tl.tensor, target: tl.tensor,
    COUNT: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same over a whole row, for a floor between `low` and `high`."""
    part, lane = tl.arange(0, _PARTS), tl.arange(0, BLOCK)[None, :]
    while low < high:
        width = (high - low) // _PARTS + 1
        pivots = (low + part * width)[:, None]
        kept = tl.zeros([_PARTS, BLOCK], tl.float32)
        # The least weight from `low` up and the greatest from `high` down, as distances. Without
        # a sign, one on the wrong side is farther than any other.
        above = tl.full([1, BLOCK], _ONE, tl.uint32)
        below = tl.full([1, BLOCK], _ONE, tl.uint32)
        for start in range(0, VOCABULARY, _UNROLL * BLOCK):
            for i in tl.static_range(_UNROLL):
                weight = _weights(logits, start + i * BLOCK + lane, largest, scale, VOCABULARY)
                bits = _bits(weight)
                kept = tl.where(bits >= pivots, kept + (1.0 if COUNT else weight), kept)
                above = tl.minimum(above, (bits - low).to(tl.uint32, bitcast=True))
                below = tl.minimum(below, (high - bits).to(tl.uint32, bitcast=True))
        first = low + width * tl.max(tl.where(tl.sum(kept, 1) >= target, part, 0))
        high = tl.minimum(first + width - 1, high - tl.min(below).to(tl.int32))
        low = tl.minimum(tl.maximum(first, low + tl.min(above).to(tl.int32)), high)
    return low


@triton.jit
def _weigh_groups(
    logits: tl.tensor, largest: tl.tensor, scale: tl.tensor, floor: tl.tensor, sums: tl.tensor,
    VOCABULARY: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, BEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The kept weight of every group, by way of the memory at `sums`."""
    tl.debug_barrier()
    for start in range(0, (VOCABULARY + GROUP - 1) // GROUP, BEST):
        group = start + tl.arange(0, BEST)
        token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        weight = _weights(logits, token, largest, scale, VOCABULARY)
        tl.store(sums + group, tl.sum(_kept(weight, floor), 1))
    tl.debug_barrier()  # A thread goes on to read what another one stored.
    every = tl.arange(0, GROUPS)
    return tl.load(sums + every, every * GROUP < VOCABULARY, other=0.0)


@triton.jit
def _first_past(parts: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first part at which the running sum passes `target`. Rounding never picks an empty
    part: if none passes, it is the last that holds anything."""
    index = tl.arange(0, parts.shape[0])
    last = tl.max(tl.where(parts > 0, index, 0))
    return tl.min(tl.where((tl.cumsum(parts, 0) > target) & (parts > 0), index, last))


@triton.jit
def _pick(sums: tl.tensor, uniform: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The group that a draw falls in, and how far into that group's weight."""
    target = uniform * tl.sum(sums)
    index = _first_past(sums, target)
    return index, target - tl.sum(tl.where(tl.arange(0, sums.shape[0]) < index, sums, 0.0))


@triton.jit
def _draw(
    logits: tl.tensor, settings: tl.tensor, summary: tl.tensor, tops: tl.tensor, largest: tl.tensor,
    VOCABULARY: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, BEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    scale, top_k, top_p = _scale(tl.load(settings)), tl.load(settings + 1), tl.load(settings + 2)
    least, uniform = tl.maximum(_bits(tl.load(settings + 3)), 0), tl.load(settings + 4)
    every, lane = tl.arange(0, GROUPS), tl.arange(0, GROUP)
    sums, listed = summary + GROUPS, summary + 2 * GROUPS
    tops = tl.exp2((tops - largest) * scale)
    whole = tops * tl.load(sums + every, every * GROUP < VOCABULARY, other=0.0)
    by_count, by_weight = (top_k > 0) & (top_k < VOCABULARY), top_p < 1
    floor = tl.zeros([], tl.int32)

    if by_count | by_weight | (least > 0):
        mass = tl.sum(whole)
        # Every weight above `cut` lies in one of the best groups.
        cut = _raise_floor(tops, floor, BEST + 1.0, BEST // 8 + 1, True)
        best = (_bits(tops) > cut).to(tl.int32)
        tl.store(listed + tl.cumsum(best, 0) - 1, every.to(tl.float32), best != 0)
        tl.debug_barrier()
        slot = tl.arange(0, BEST)
        groups = tl.load(listed + slot, slot < tl.sum(best), other=GROUPS).to(tl.int32)
        token = groups[:, None] * GROUP + lane[None, :]
        weight = _kept(_weights(logits, token, largest, scale, VOCABULARY), cut + 1)
        if by_count:
            enough = tl.sum((weight > 0).to(tl.float32)) >= top_k
        else:
            enough = by_weight & (tl.sum(weight) >= tl.maximum(top_p * mass, 1.0))
        # Top-p is a share of what top-k keeps, whatever min-p drops later.
        if enough | ((least > cut) & ~(by_count & by_weight)):
            floor = cut + 1
            if enough & by_count:
                floor = _raise_floor(weight, floor, top_k, 0, True)
                mass = tl.sum(_kept(weight, floor))
            if enough & by_weight:
                floor = _raise_floor(weight, floor, top_p * mass, 0, False)
            floor = tl.maximum(floor, least)
            index, rest = _pick(tl.sum(_kept(weight, floor), 1), uniform)
            group = tl.load(listed + index).to(tl.int32)
        else:
            high = cut
            if by_count:
                floor = _raise_floor_of_row(
                    logits, largest, scale, floor, cut, top_k, True, VOCABULARY, BLOCK
                )
                high = tl.full([], _ONE, tl.int32)
                if by_weight:
                    mass = tl.sum(_weigh_groups(
                        logits, largest, scale, floor, sums, VOCABULARY, GROUP, GROUPS, BEST
                    ))  # fmt: skip
            if by_weight:
                # All that is lighter than this holds less than top-p leaves out.
                floor = tl.maximum(floor, _bits((1 - top_p) * mass / (2 * VOCABULARY)))
                floor = _raise_floor_of_row(
                    logits, largest, scale, floor, high, top_p * mass, False, VOCABULARY, BLOCK
                )
            floor = tl.maximum(floor, least)
            group, rest = _pick(_weigh_groups(
                logits, largest, scale, floor, sums, VOCABULARY, GROUP, GROUPS, BEST
            ), uniform)  # fmt: skip
    else:
        group, rest = _pick(whole, uniform)
    last = _weights(logits, group * GROUP + lane, largest, scale, VOCABULARY)
    return group * GROUP + _first_past(_kept(last, floor), rest)


@triton.jit(
    do_not_specialize=["settings_stride", "has_settings"],
    do_not_specialize_on_alignment=["settings"],
)
def _sample(
    logits: tl.tensor, settings: tl.tensor, summary: tl.tensor,
    stride: tl.tensor, settings_stride: tl.tensor, has_settings: tl.tensor, tokens: tl.tensor,
    VOCABULARY: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, BEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    settings += row * settings_stride
    summary += row * 3 * GROUPS
    temperature = tl.load(settings, has_settings != 0, other=0.0)
    every = tl.arange(0, GROUPS)
    tops = tl.load(summary + every, every * GROUP < VOCABULARY, other=-float("inf"))
    largest = tl.max(tops)
    if tl.abs(largest) == float("inf"):
        chosen = tl.full([], -1, tl.int32)
    elif temperature > 0:
        chosen = _draw(
            logits, settings, summary, tops, largest, VOCABULARY, GROUP, GROUPS, BEST, BLOCK
        )
    else:
        token = tl.min(tl.where(tops == largest, every, GROUPS)) * GROUP + tl.arange(0, GROUP)
        logit = tl.load(logits + token, token < VOCABULARY, other=-float("inf"))
        chosen = tl.min(tl.where(logit == largest, token, VOCABULARY))
    tl.store(tokens + row, chosen)
