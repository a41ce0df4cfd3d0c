"""Runs plans: fill the buffers, replay the smallest bucket that fits or run eagerly, finish."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from engine.models.builder.spec import Model
from engine.plugin import (
    Attention,
    Axis,
    Bucket,
    Device,
    GraphWrapper,
    Limits,
    Ops,
    Pending,
    Step,
    StepOutput,
    StepPlan,
)
from engine.plugin.worker import Ready
from engine.worker.buffers import Addressing, BucketView, StepBuffers
from engine.worker.kept_edits import EditLists
from engine.worker.sampler import sample


class Feed(Protocol):
    """Supplies a model with inputs that are not in the plan: images' embeddings, or the hidden
    states of the stage before."""

    inputs: Mapping[str, Tensor]
    """Persistent buffers, with a row for each of the most tokens in a step."""

    def fill(self, plan: StepPlan) -> None: ...


Finish = Callable[[StepPlan, Tensor], Pending[StepOutput]]
"""Makes a step's output of the model's, which is valid only until the next step."""

NO_TOKENS: Pending[StepOutput] = Ready(StepOutput(np.empty(0, np.int32)))


@dataclass(frozen=True)
class Runnable:
    """A loaded model, with all that it reads and writes."""

    model: Model
    attentions: Mapping[Attention, Addressing]
    token_inputs: Sequence[str] = ()
    feeds: Sequence[Feed] = ()
    finish: Finish | None = None
    """None: its output is logits, to be sampled."""


class Runner:
    def __init__(self, device: Device, ops: Ops, runnable: Runnable, limits: Limits) -> None:
        self._device = device
        self._ops = ops
        self._model = runnable.model
        self._feeds = runnable.feeds
        self._finish = runnable.finish  # A bound method here would be a cycle that holds the model.
        self._limits = limits
        layouts = list(dict.fromkeys(runnable.attentions.values()))
        self._attentions = [(each, layouts.index(at)) for each, at in runnable.attentions.items()]
        self._buffers = StepBuffers(device, limits, layouts, runnable.token_inputs)
        self._replays: list[tuple[BucketView, Callable[[], Tensor]]] = []  # Smallest first.
        self._sampled = torch.empty(0)
        self._lists = EditLists(device, ops, 0 if runnable.finish else limits.max_seqs)

    def capture(self, wrapper: GraphWrapper) -> None:
        """Capture each of the wrapper's buckets. No plan may have run yet."""
        for bucket in sorted(wrapper.buckets(self._limits), key=astuple, reverse=True):
            step, view = self.step(bucket)
            self._replays.insert(0, (view, wrapper.capture(step, bucket)))

    def inputs(self) -> Mapping[str, Tensor]:
        """What the model is called with in the largest step."""
        return self._view(Bucket.largest(self._limits)).inputs

    def step(self, bucket: Bucket) -> tuple[Step, BucketView]:
        """The model over the buffers as they are, cut to a bucket and ready to run."""
        view = self._view(bucket)
        self._prepare(view)
        axes: dict[str, Axis] = dict.fromkeys(view.inputs, "tokens")
        axes["logit_rows"] = "logit_rows"
        return Step(self._model, view.inputs, axes, view.batch.device.counts), view

    def run(self, plan: StepPlan) -> Pending[StepOutput]:
        return self.finish(plan, self.forward(plan))

    def finish(self, plan: StepPlan, output: Tensor) -> Pending[StepOutput]:
        """The rest of a step, given what the last `forward` returned."""
        return (self._finish or self._sample)(plan, output)

    def forward(self, plan: StepPlan) -> Tensor:
        """The model's own output. Rows past the live ones are padding."""
        for feed in self._feeds:
            feed.fill(plan)
        view, forward = self._choose(self._buffers.fill(plan))
        if min(plan.token_ids.tolist()) < 0:
            self._ops.feed_tokens_(view.inputs["token_ids"], self._sampled)
        self._prepare(view)
        return forward()

    def _view(self, bucket: Bucket) -> BucketView:
        view = self._buffers.view(bucket)
        for feed in self._feeds:
            view.inputs.update({name: rows[: bucket.tokens] for name, rows in feed.inputs.items()})
        return view

    def _prepare(self, view: BucketView) -> None:
        for attention, layout in self._attentions:
            attention.prepare(view.batches[layout])

    def _choose(self, shape: Bucket) -> tuple[BucketView, Callable[[], Tensor]]:
        for view, replay in self._replays:
            if view.batch.bucket.holds(shape):
                return view, replay
        view = self._view(shape)
        return view, partial(self._model, self._ops, **view.inputs)

    def _sample(self, plan: StepPlan, logits: Tensor) -> Pending[StepOutput]:
        if not len(plan.logit_rows):
            return NO_TOKENS
        settings = self._buffers.sampling
        self._sampled, output = sample(self._device, self._ops, plan, logits, settings, self._lists)
        return output
