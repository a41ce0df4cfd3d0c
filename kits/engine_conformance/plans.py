"""Hand-made steps, for the checks that need a layout that a scheduler gives only by chance."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy import ndarray
from torch import Tensor

from engine.plugin import Attention, Device, Limits, StepPlan
from engine.worker.buffers import Addressing, StepBuffers


def make_plan(
    counts: Sequence[int],
    lengths: Sequence[int],
    tables: ndarray,
    token_ids: ndarray | None = None,
    logit_rows: Iterable[int] = (),
) -> StepPlan:
    """A step of `counts[i]` new tokens for each sequence, which then has `lengths[i]`."""
    starts = np.cumsum([0, *counts], dtype=np.int32)
    return StepPlan(
        token_ids=(np.zeros(starts[-1]) if token_ids is None else token_ids).astype(np.int32),
        query_starts=starts,
        seq_lens=np.array(lengths, np.int32),
        block_tables=(tables.astype(np.int32),),
        logit_rows=np.array([*logit_rows], np.int32),
    )


def flood(
    device: Device, attention: Attention, blocks: int, contents: Callable[[int], list[Tensor]]
) -> None:
    """Allocate a cache and write to all of it. `contents(slots)` is [2, slots, ...] per layer."""
    attention.allocate(blocks)
    slots = blocks * attention.block_size
    buffers = StepBuffers(device, Limits(slots, 1, 1, slots), [Addressing(attention.block_size)])
    bucket = buffers.fill(make_plan([slots], [slots], np.arange(blocks)[None]))
    attention.prepare(buffers.view(bucket).batch)
    for layer, both in enumerate(contents(slots)):
        attention.write(layer, *both.to(device.torch_device))


def describe(plan: StepPlan) -> str:
    return f"{np.diff(plan.query_starts).tolist()} new tokens, lengths {plan.seq_lens.tolist()}"
