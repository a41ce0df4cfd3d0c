"""Runs plans: fill the buffers, replay the smallest bucket that fits or run eagerly, finish."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from engine.models.builder.parts import Output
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
    as_tensor,
)
from engine.worker.buffers import Addressing, BucketView, StepBuffers
from engine.worker.sampler import Sampler


class Feed(Protocol):
    """Supplies a model with inputs that are not in the plan: images' embeddings, or the hidden
    states of the stage before."""

    inputs: Mapping[str, Tensor]
    """Persistent buffers, with a row for each of the most tokens in a step."""

    def fill(self, plan: StepPlan) -> None: ...


Finish = Callable[[StepPlan, Mapping[Output, Tensor]], Pending[StepOutput]]
"""Makes a step's output of the model's, which are valid only until the next step."""


@dataclass(frozen=True)
class Runnable:
    """A loaded model, with all that it reads and writes."""

    model: Model
    attentions: Mapping[Attention, Addressing]
    token_inputs: Sequence[str] = ()
    feeds: Sequence[Feed] = ()
    finish: Finish | None = None
    """None: its logits are sampled."""
    outputs: Sequence[Output] = ("logits",)
    keep: Callable[[Mapping[Output, Tensor]], None] | None = None
    """Is given them too, for a feed of the next step."""

    def fed_by(self, feed: Feed) -> "Runnable":
        return replace(self, feeds=[*self.feeds, feed])


class Runner:
    """A step is `forward`, and then `finish` on what that returned."""

    def __init__(self, device: Device, ops: Ops, runnable: Runnable, limits: Limits) -> None:
        self._ops = ops
        self._model = runnable.model
        self._outputs = runnable.outputs
        self._feeds = runnable.feeds
        self._keep = runnable.keep
        self._limits = limits
        layouts = list(dict.fromkeys(runnable.attentions.values()))
        self._attentions = [(each, layouts.index(at)) for each, at in runnable.attentions.items()]
        self._buffers = StepBuffers(device, limits, layouts, runnable.token_inputs)
        # Each with its own view of the token ids. Smallest first.
        self._replays: list[tuple[BucketView, Tensor, Callable[[], Any]]] = []
        sampled = 0 if runnable.finish else limits.max_seqs
        self._sampler = Sampler(device, ops, self._buffers.sampling, sampled)
        self.finish: Finish = runnable.finish or partial(_sample, self._sampler)

    def forward(self, plan: StepPlan) -> Mapping[Output, Tensor]:
        """The model's own outputs. Rows past the live ones are padding."""
        for feed in self._feeds:
            feed.fill(plan)
        shape = self._buffers.fill(plan)
        for view, ids, replay in self._replays:
            if view.batch.bucket.holds(shape):
                view.inputs["token_ids"] = self._with_sampled(plan, ids)
                self._prepare(view)
                return self._named(replay())
        view = self._view(shape)
        view.inputs["token_ids"] = as_tensor(self._with_sampled(plan, view.inputs["token_ids"]))
        self._prepare(view)
        return self._named(self._model(self._ops, **view.inputs))

    def capture(self, wrapper: GraphWrapper, buckets: Sequence[Bucket] | None = None) -> None:
        """Capture these buckets, or else the wrapper's own. No plan may have run yet."""
        buckets = wrapper.buckets(self._limits) if buckets is None else buckets
        for bucket in sorted(buckets, key=astuple, reverse=True):
            view = self._view(bucket)
            self._prepare(view)
            axes: dict[str, Axis] = dict.fromkeys(view.inputs, "tokens")
            axes["logit_rows"] = "logit_rows"
            step = Step(self._model, view.inputs, axes, view.batch.device.counts)
            self._replays.insert(0, (view, view.inputs["token_ids"], wrapper.capture(step, bucket)))

    def inputs(self) -> Mapping[str, Tensor]:
        """What the model is called with in the largest step."""
        return self._view(Bucket.largest(self._limits)).inputs

    def _named(self, result: Any) -> dict[Output, Tensor]:
        results = result if isinstance(result, tuple) else [result]
        named = dict(zip(self._outputs, results, strict=True))
        if self._keep:
            self._keep(named)
        return named

    def _with_sampled(self, plan: StepPlan, ids: Tensor) -> Tensor:
        """The token ids, with those that the last step sampled put in their places."""
        if min(plan.token_ids.tolist()) < 0:
            return self._ops.feed_tokens(ids, self._sampler.tokens)
        return ids

    def _view(self, bucket: Bucket) -> BucketView:
        view = self._buffers.view(bucket)
        for feed in self._feeds:
            view.inputs.update({name: rows[: bucket.tokens] for name, rows in feed.inputs.items()})
        return view

    def _prepare(self, view: BucketView) -> None:
        for attention, layout in self._attentions:
            attention.prepare(view.batches[layout])


def _sample(
    sampler: Sampler, plan: StepPlan, outputs: Mapping[Output, Tensor]
) -> Pending[StepOutput]:
    return sampler.sample(plan, outputs["logits"])
