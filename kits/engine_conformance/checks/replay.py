"""Captured steps: each op against the reference, then whole models against eager runs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.plugin import (
    COMPOSITES,
    Attention,
    Axis,
    Call,
    Device,
    Ops,
    Recording,
    Step,
    record,
)
from engine.plugin.buckets import AXES
from engine.worker.buffers import BucketView, StepBuffers
from engine_conformance.capture import INPUT_AXES, Capture
from engine_conformance.captured_ops import check_captured
from engine_conformance.case import Case, Declined, Failed, expect, known_case
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.comparison import mismatch, model_tolerance
from engine_conformance.divergence import Places
from engine_conformance.op_calls import OpCalls, stateless_ops
from engine_conformance.plans import describe, flood
from engine_conformance.tiny_model import DENSE, Family, TinyModel, families

Function = Callable[..., Tensor]


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    return checked.for_each_variant(_cases)


def _cases(checked: CheckedPlatform, device: Device, variant: Variant) -> Iterator[Case]:
    ops, failed, quick = device.ops(variant.dtype), list[str](), checked.settings.quick

    def attention(family: Family) -> Attention:
        if (found := family.first_attention(checked, device, variant)) is None:
            raise Declined("no attention backend accepts the model")
        return found

    def against_eager(family: Family) -> str:
        replayed, eager = (family.load(ops, attention(family), variant) for _ in range(2))
        capture = Capture(device, ops, replayed.attention, quick)
        if family is not DENSE:
            del capture.buckets[1:-1]  # The dense model has tried those between.
        return _Twins(capture, replayed, eager, variant).compare()

    try:
        capture = Capture(device, ops, attention(DENSE), quick)
        capture.attention.allocate(capture.blocks)
    except Exception as error:
        yield known_case("against eager", str(variant), error)
        return
    for op in stateless_ops(variant):
        calls, dtype = OpCalls(ops, op, variant, failed), getattr(torch, variant.dtype)
        yield Case(op, str(variant), partial(check_captured, capture, calls, dtype))
    for family in families(variant, quick):
        yield Case(family.title("against eager"), str(variant), partial(against_eager, family))


class _Twins:
    """The same model twice, with a KV cache each, so that neither can mend or spoil the other's."""

    def __init__(
        self, capture: Capture, replayed: TinyModel, eager: TinyModel, variant: Variant
    ) -> None:
        self._capture, self._script, self._variant = capture, capture.script(), variant
        self.ops, self.replayed, self.eager = capture.ops, replayed, eager

    def compare(self) -> str:
        if problem := self._first_mismatch(self.replayed, self.eager, "logit_rows"):
            raise Failed(f"{self._locate()}The logit {problem}.")
        buckets = len(self._capture.buckets)
        return f"{len(self._script)} steps in {buckets} bucket{'s' * (buckets > 1)}"

    def _first_mismatch(self, captured: Function, eager: Function, axis: Axis) -> str | None:
        """Capture `captured` afresh, and run the script on it and on `eager`."""
        buffers, wrapper = self._fresh_state(), self._capture.new_wrapper()
        replays = {}
        for bucket in self._capture.buckets:
            view = buffers.view(bucket)
            self.replayed.attention.prepare(view.batch)
            replays[bucket] = view, wrapper.capture(_step(captured, view), bucket)
        for index, (bucket, plan) in enumerate(self._script):
            view, replay = replays[bucket]
            buffers.fill(plan)
            live = view.batch.host.counts[AXES.index(axis)]
            self.replayed.attention.prepare(view.batch)
            got = replay()[:live].cpu().clone()
            self.eager.attention.prepare(view.batch)
            want = eager(self.ops, **view.inputs)[:live]
            expect(got.dtype == want.dtype, f"a replay gives {got.dtype}, not {want.dtype}")
            if problem := mismatch(got, want, model_tolerance(self._variant)):
                return f"{problem}, in replay {index} ({describe(plan)}) of {bucket}"
        return None

    def _locate(self) -> str:
        """Capture ever longer beginnings of the step, until one differs from eager."""
        view = self._fresh_state().view(self._capture.buckets[0])
        recordings = [
            record(_step(model, view), self.ops, COMPOSITES)
            for model in (self.replayed, self.eager)
        ]
        places = Places(self.replayed)
        for index, call in enumerate(recordings[0].calls):
            place = places.visit(call.op, call.args.values())
            if not (result := _result(call)):
                continue
            captured, eager = (partial(_beginning, each, index + 1) for each in recordings)
            try:
                if self._first_mismatch(captured, eager, result.axis or "tokens"):
                    return f"The first to differ from eager is {place}. "
            except Exception:  # A wrapper need not be able to capture part of a model.
                break
        return ""

    def _fresh_state(self) -> StepBuffers:
        """Fill both caches with the same noise, so that a step may claim any length."""

        def contents(slots: int) -> list[Tensor]:
            spec = self.replayed.attention.spec
            shape = spec.num_layers, 2, slots, spec.num_kv_heads, spec.head_size
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            return [*noise.to(self.ops.dtype)]

        for model in (self.replayed, self.eager):
            flood(self._capture.device, model.attention, self._capture.blocks, contents)
        return self._capture.new_buffers()


def _step(function: Function, view: BucketView) -> Step:
    return Step(function, view.inputs, INPUT_AXES, view.batch.device.counts)


def _beginning(recording: Recording, calls: int, ops: Ops, **inputs: Tensor) -> Tensor:
    """A step made of a recording's first calls."""
    values = {value: inputs[name] for name, value in recording.inputs.items()}
    for call in recording.calls[:calls]:
        result = getattr(ops, call.op)(*call.bind(values.__getitem__).values())
        results = result if isinstance(result, tuple) else (result,)
        values.update(zip(call.outputs, results, strict=False))
    return values[_result(call)]


def _result(call: Call) -> Any:
    """Its first floating-point one: between two right runs, a near tie may change an index."""
    return next((value for value in call.outputs if value.dtype.is_floating_point), None)
