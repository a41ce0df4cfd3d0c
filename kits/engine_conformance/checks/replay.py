"""Captured steps against eager ones, after the tokens, lengths and blocks have all changed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.plugin import (
    COMPOSITES,
    Axis,
    Bucket,
    Device,
    Limits,
    Ops,
    Recording,
    Step,
    StepPlan,
    Value,
    record,
)
from engine.plugin.buckets import AXES
from engine.worker.buffers import Addressing, BucketView, StepBuffers
from engine_conformance import tiny_model
from engine_conformance.case import Case, Declined, Failed, expect
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.comparison import mismatch, model_tolerance
from engine_conformance.divergence import Places
from engine_conformance.plans import describe, flood, make_plan
from engine_conformance.tiny_model import SPEC, TinyModel

Function = Callable[..., Tensor]
Script = Sequence[tuple[Bucket, StepPlan]]

_AXES: dict[str, Axis] = {"token_ids": "tokens", "positions": "tokens", "logit_rows": "logit_rows"}
_NO_KERNEL = ("narrow", "reshape", "write_kv")


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    return checked.for_each_variant(_cases)


def _cases(checked: CheckedPlatform, device: Device, variant: Variant) -> Iterator[Case]:
    yield Case("against eager", str(variant), partial(_replay, checked, device, variant))


def _replay(checked: CheckedPlatform, device: Device, variant: Variant) -> str:
    twins = _Twins(checked, device, variant)
    wrapper = device.graph_wrapper(twins.ops, [twins.replayed.attention])
    block = twins.replayed.attention.block_size
    asked = Limits(24, 3, 3, block + 24) if checked.settings.quick else Limits(45, 4, 7, 600)
    limits = wrapper.constrain(asked)
    wider = any(new > old for new, old in zip(astuple(limits), astuple(asked), strict=True))
    expect(not wider, f"constrain widens {asked} to {limits}")
    buckets = sorted(wrapper.buckets(limits), key=astuple, reverse=True)
    if not buckets:
        raise Declined("it lists no buckets, so every step runs eagerly")
    for bucket in buckets:
        expect(Bucket.largest(limits).holds(bucket), f"{bucket} is larger than {limits} allow")

    plans = [
        [(b, plan) for plan in _plans(b, limits, block, checked.settings.quick)] for b in buckets
    ]
    # Buckets take turns, as they share the buffers and may share an arena.
    script = [entry for entry in chain(*zip_longest(*plans)) if entry]
    if problem := twins.first_mismatch(twins.replayed, twins.eager, "logit_rows", limits, script):
        raise Failed(f"{twins.locate(limits, script)}The logit {problem}.")
    return f"{len(script)} steps in {len(buckets)} bucket{'s' * (len(buckets) > 1)}"


def _pool(limits: Limits, block: int) -> int:
    return limits.max_seqs * -(-limits.max_model_len // block)


def _plans(bucket: Bucket, limits: Limits, block: int, quick: bool) -> Iterator[StepPlan]:
    """Steps that are nearly empty, full, and in between, each with lengths of its own."""
    random = np.random.default_rng(astuple(bucket))
    total, width = _pool(limits, block), -(-bucket.context // block)
    for fill in (0.0, 1.0, 0.5) if quick else (0.0, 1.0, 0.5, 0.0, 0.8, 0.3):
        tokens = max(1, round(fill * bucket.tokens))
        seqs = min(tokens, max(1, round(fill * bucket.seqs)))
        counts = 1 + random.multinomial(tokens - seqs, random.dirichlet(np.ones(seqs)))
        counts = counts.clip(max=min(bucket.query_len, bucket.context))
        if counts.max() > 1 and not limits.mixed_batches:
            counts = counts[[counts.argmax()]]
        lengths = random.integers(counts, bucket.context + 1)
        # The first sequence reads the cache's first and last slots, where stray writes land.
        lengths[0] = min(block + 1 + counts[0] + random.integers(3), bucket.context)
        order = [total - 1, 0, *random.permutation(np.arange(1, total - 1))]
        tables = np.array(order[: len(counts) * width]).reshape(-1, width)
        ids = random.integers(SPEC.vocab_size, size=counts.sum())
        others = random.permutation(np.arange(counts[0], len(ids)))
        rows = [counts[0] - 1, *others, *range(counts[0] - 1)][: 1 + int(fill * bucket.logit_rows)]
        rows = sorted(rows[: bucket.logit_rows])
        yield make_plan(counts.tolist(), lengths.tolist(), tables, ids, rows)


class _Twins:
    """The same model twice, with a KV cache each, so that neither can mend or spoil the other's."""

    def __init__(self, checked: CheckedPlatform, device: Device, variant: Variant) -> None:
        self._device = device
        self._variant = variant
        self.ops = device.ops(variant.dtype)

        def load() -> TinyModel:
            attention = tiny_model.first_attention(checked, device, variant)
            if attention is None:
                raise Declined("no attention backend accepts the model")
            return tiny_model.load(self.ops, attention, variant)

        self.replayed, self.eager = load(), load()

    def first_mismatch(
        self, captured: Function, eager: Function, axis: Axis, limits: Limits, script: Script
    ) -> str | None:
        """Capture `captured` afresh, and run the script on it and on `eager`."""
        buffers = self._fresh_state(limits)
        wrapper = self._device.graph_wrapper(self.ops, [self.replayed.attention])
        wrapper.constrain(limits)
        wrapper.buckets(limits)
        replays = {}
        for bucket in dict.fromkeys(bucket for bucket, _ in script):
            view = buffers.view(bucket)
            self.replayed.attention.prepare(view.batch)
            replays[bucket] = view, wrapper.capture(_step(captured, view), bucket)
        for index, (bucket, plan) in enumerate(script):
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

    def locate(self, limits: Limits, script: Script) -> str:
        """Capture ever longer beginnings of the step, until one differs from eager."""
        view = self._fresh_state(limits).view(script[0][0])
        recordings = [
            record(_step(model, view), self.ops, COMPOSITES)
            for model in (self.replayed, self.eager)
        ]
        places = Places(self.replayed)
        for index, call in enumerate(recordings[0].calls):
            place = places.visit(call.op, call.args.values())
            if call.op in _NO_KERNEL:
                continue
            captured, eager = (partial(_beginning, each, index + 1) for each in recordings)
            axis = call.outputs[0].axis or "tokens"
            try:
                if self.first_mismatch(captured, eager, axis, limits, script):
                    return f"The first to differ from eager is {place}. "
            except Exception:  # A wrapper need not be able to capture part of a model.
                break
        return ""

    def _fresh_state(self, limits: Limits) -> StepBuffers:
        """Fill both caches with the same noise, so that a step may claim any length."""

        def contents(slots: int) -> list[Tensor]:
            spec = self.replayed.attention.spec
            shape = spec.num_layers, 2, slots, spec.num_kv_heads, spec.head_size
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            return [*noise.to(self.ops.dtype)]

        block = self.replayed.attention.block_size
        for model in (self.replayed, self.eager):
            flood(self._device, model.attention, _pool(limits, block), contents)
        return StepBuffers(self._device, limits, [Addressing(block)])


def _step(function: Function, view: BucketView) -> Step:
    return Step(function, view.inputs, _AXES, view.batch.device.counts)


def _beginning(recording: Recording, calls: int, ops: Ops, **inputs: Tensor) -> Tensor:
    """A step made of a recording's first calls. Its result is shaped like logits."""
    values: dict[Value, Any] = {value: inputs[name] for name, value in recording.inputs.items()}
    for call in recording.calls[:calls]:
        result = getattr(ops, call.op)(*call.bind(values.__getitem__).values())
        results = result if isinstance(result, tuple) else (result,)
        values.update(zip(call.outputs, results, strict=False))
    last = call.outputs[0]
    return ops.cast(ops.reshape(values[last], (int(np.prod(last.shape[1:])),)), torch.float32)
