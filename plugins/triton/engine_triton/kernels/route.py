"""Choosing each token's experts: `Ops.route`, with one program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_attention import overlap
from engine_attention.hardware import Gpu
from engine_attention.overlap import wait_for_inputs


def route(
    logits: Tensor,
    chosen: int,
    scoring: str,
    normalized: bool,
    scale: float,
    correction: Tensor | None,
    groups: tuple[int, int] | None,
    gpu: Gpu,
) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    experts = logits.new_empty(rows, chosen, dtype=torch.int32)
    weights = logits.new_empty(rows, chosen)
    total, kept = groups or (1, 1)
    _route[(rows,)](
        logits, correction, experts, weights, logits.stride(0), float(scale),
        COUNT=count, CHOSEN=chosen, SIGMOID=scoring == "sigmoid", NORMALIZED=normalized,
        GROUPS=total, KEPT=kept, BLOCK=triton.next_power_of_2(count),
        WIDTH=triton.next_power_of_2(chosen), GROUPS_WIDTH=triton.next_power_of_2(total),
        num_warps=1, **overlap.options(gpu),
    )  # fmt: skip
    return experts, weights


@triton.jit
def _best(ranks: tl.tensor, free: tl.tensor) -> tl.tensor:
    """The lowest index that has the highest rank, among those that are free."""
    best = tl.max(tl.where(free, ranks, -float("inf")))
    return tl.min(tl.where(free & (ranks == best), tl.arange(0, ranks.shape[0]), ranks.shape[0]))


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, COUNT: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, GROUPS_WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether fewer than KEPT groups beat an expert's own, by the sum of their best two."""
    index, group = tl.arange(0, ranks.shape[0])[None, :], tl.arange(0, GROUPS_WIDTH)[:, None]
    member = (index // (COUNT // GROUPS) == group) & (index < COUNT)
    own = tl.where(member, ranks[None, :], -float("inf"))
    best = tl.max(own, axis=1)[:, None]
    place = tl.min(tl.where(own == best, index, COUNT), axis=1)[:, None]
    worth = best + tl.max(tl.where(index == place, -float("inf"), own), axis=1)[:, None]
    own_worth = tl.max(tl.where(member, worth, -float("inf")), axis=0)[None, :]
    return tl.sum((worth > own_worth).to(tl.int32), axis=0) < KEPT


@triton.jit
def _route(
    logits: tl.tensor, correction: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    stride: tl.tensor, scale: tl.tensor,
    COUNT: tl.constexpr, CHOSEN: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, GROUPS_WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, index, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    free = index < COUNT
    ranks = tl.load(logits + row * stride + index, free, other=-float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(ranks)
    else:
        scores = tl.exp(ranks - tl.max(ranks))
        if not NORMALIZED:
            scores /= tl.sum(scores)
    if correction is not None:
        ranks = scores + tl.load(correction + index, free, other=0.0)
    ranks = tl.where(ranks == ranks, ranks, float("inf"))  # A row of NaNs still names experts.
    if KEPT < GROUPS:
        ranks = tl.where(_in_best_groups(ranks, COUNT, GROUPS, KEPT, GROUPS_WIDTH), ranks, -1e30)
    taken = tl.zeros([WIDTH], tl.int32)
    for turn in tl.static_range(CHOSEN):
        best = _best(ranks, free)
        taken = tl.where(slot == turn, best, taken)
        free &= index != best
    weight = tl.where(slot < CHOSEN, tl.gather(scores, taken, 0), 0.0)
    if NORMALIZED:
        weight /= tl.sum(weight) + 1e-20
    at = row * CHOSEN + slot
    tl.store(experts + at, taken, slot < CHOSEN)
    tl.store(weights + at, (weight * scale).to(weights.dtype.element_ty), slot < CHOSEN)
