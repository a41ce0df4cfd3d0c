"""From a step's logits to its output. Whatever is on the device is touched only through ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin import Device, KeptEdits, Ops, Pending, StepOutput, StepPlan
from engine.plugin.worker import Ready
from engine.worker.buffers import uploaded

NO_TOKENS: Pending[StepOutput] = Ready(StepOutput(np.empty(0, np.int32)))


def kept_edits(device: Device) -> int:
    """`Capacity.kept_edits`. A device that the host waits for gains nothing by keeping any."""
    return 8192 if device.asynchronous else 0


class Sampler:
    """Keeps the latest tokens, and each sequence's list of logit edits, on the device."""

    def __init__(self, device: Device, ops: Ops, settings: Tensor, seqs: int) -> None:
        """`settings` is the buffer that holds each step's `StepPlan.sampling`."""
        self._ops = ops
        self._upload = partial(uploaded, device)
        self._fetch = device.fetch
        self._settings = settings
        shape = seqs, kept_edits(device), 3
        self._edit_lists = torch.empty(shape, dtype=torch.int32, device=device.torch_device)
        self.tokens = torch.empty(0)

    def sample(self, plan: StepPlan, logits: Tensor) -> Pending[StepOutput]:
        """It may overwrite the logits."""
        if not (rows := len(plan.logit_rows)):
            return NO_TOKENS
        ops, logits = self._ops, logits[:rows]
        settings = None if plan.sampling is None else self._settings[:rows]
        self.tokens = ops.sample(self._edited(plan, logits), settings)
        results = [self.tokens]
        if plan.targets is not None:
            ids = np.where(plan.targets >= 0, plan.targets, -1 - np.arange(rows, dtype=np.int32))
            self.tokens = ops.feed_tokens(self._upload(ids), self.tokens)
        if plan.num_logprobs is not None:
            results += ops.logprobs(logits, self.tokens, min(plan.num_logprobs, logits.shape[1]))
        return _PendingOutput([self._fetch(result) for result in results], plan.targets)

    def _edited(self, plan: StepPlan, logits: Tensor) -> Tensor:
        ops, upload = self._ops, self._upload
        if plan.num_logprobs is not None and (plan.kept_edits or plan.edits or plan.masks):
            # A copy, since logprobs are of the logits as they were.
            logits = ops.take_rows(logits, upload(np.arange(logits.shape[0], dtype=np.int32)))
        if plan.kept_edits:
            logits = self._apply_kept(plan.kept_edits, logits)
        if edits := plan.edits:
            logits = ops.edit_logits(logits, upload(edits.index), upload(edits.values))
        if masks := plan.masks:
            logits = ops.mask_logits(logits, upload(masks.rows), upload(masks.bits))
        return logits

    def _apply_kept(self, kept: KeptEdits, logits: Tensor) -> Tensor:
        if len(kept.index):
            changes = self._upload(np.hstack([kept.index, kept.values.view(np.int32)]))
            self._edit_lists.index_put_((changes[:, 0], changes[:, 1]), changes[:, 2:])
        rows, total = self._upload(kept.rows), int(kept.rows[:, 2].sum())
        return self._ops.edit_logits_from(logits, self._edit_lists, rows, total)


@dataclass(frozen=True, slots=True)
class _PendingOutput:
    fetches: Sequence[Pending[ndarray]]
    """In the order of `StepOutput`'s fields."""
    targets: ndarray | None

    def result(self) -> StepOutput:
        # The last first: once that has arrived, so have the others.
        *logprobs, tokens = (fetch.result() for fetch in reversed(self.fetches))
        if self.targets is not None:
            tokens = np.where((self.targets >= 0) & (tokens >= 0), self.targets, tokens)
        return StepOutput(tokens, *reversed(logprobs))
