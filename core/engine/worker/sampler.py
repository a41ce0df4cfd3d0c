"""From a step's logits to its output, with one copy back to the host."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin import Device, Ops, Pending, StepOutput, StepPlan
from engine.worker.buffers import uploaded
from engine.worker.kept_edits import EditLists


@dataclass(frozen=True, slots=True)
class _PendingOutput:
    fetched: Pending[ndarray]
    top: int | None

    def result(self) -> StepOutput:
        table = self.fetched.result()
        if self.top is None:
            return StepOutput(table)
        ids, logprobs = np.split(table, 2, axis=1)
        logprobs = logprobs.view(np.float32)
        return StepOutput(ids[:, 0], logprobs[:, 0], ids[:, 1:], logprobs[:, 1:])


def sample(
    device: Device, ops: Ops, plan: StepPlan, logits: Tensor, settings: Tensor, lists: EditLists
) -> tuple[Tensor, Pending[StepOutput]]:
    """Return the tokens, still on the device, and the output on its way to the host. It may
    overwrite the logits."""
    upload = partial(uploaded, device)
    rows = len(plan.logit_rows)
    logits = edited = logits[:rows]
    spare = plan.num_logprobs is None  # Logprobs are of the logits as they were.
    if kept := plan.kept_edits:
        edited, spare = lists.apply(kept, edited if spare else edited.clone()), True
    if edits := plan.edits:
        edit = ops.edit_logits_ if spare else ops.edit_logits
        edited, spare = edit(edited, upload(edits.index), upload(edits.values)), True
    if masks := plan.masks:
        mask = ops.mask_logits_ if spare else ops.mask_logits
        edited = mask(edited, upload(masks.rows), upload(masks.bits))
    tokens = ops.sample(edited, None if plan.sampling is None else settings[:rows])
    del edited  # If it is a copy, the logprobs can have its memory.
    if plan.targets is not None:
        targets = upload(plan.targets)
        tokens = torch.where((targets >= 0) & (tokens >= 0), targets, tokens)
    if plan.num_logprobs is None:
        return tokens, _PendingOutput(device.fetch(tokens), None)

    top = min(plan.num_logprobs, logits.shape[1])
    chosen, top_ids, top_logprobs = ops.logprobs(logits, tokens, top)
    bits = torch.cat([chosen[:, None], top_logprobs], dim=1).view(torch.int32)
    table = torch.cat([tokens[:, None], top_ids, bits], dim=1)  # [rows, 2 * (1 + top)]
    return tokens, _PendingOutput(device.fetch(table), top)
