"""Tiny models' logits, through the real scheduler and worker, against one dense pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from engine.executor import Executor, start_executor
from engine.plugin import Capacity, Device, Limits, Pending, StepOutput, StepPlan
from engine.scheduler import Sampling, Scheduler, Sequence
from engine.worker.buffers import Addressing, StepBuffers
from engine_conformance.case import Case, Declined, Failed, NotRun, expect, explain, known_case
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.comparison import expect_close, model_tolerance
from engine_conformance.divergence import first_divergence
from engine_conformance.plans import make_plan
from engine_conformance.reference import DenseAttention, HostDevice, ReferenceOps
from engine_conformance.tiny_model import CONTEXT, DENSE, VOCABULARY, Family, TinyModel, families

_NEW_TOKENS = 5
_CACHE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class _Scenario:
    capacity: Capacity
    """What the scheduler is told. It may be less than the worker has."""
    prompts: list[list[int]]
    happened: Callable[[Scheduler], object] = lambda _: True


def _prompts(*lengths: int) -> list[list[int]]:
    random = np.random.default_rng(lengths)
    return [random.integers(VOCABULARY, size=length).tolist() for length in lengths]


def _batching(capacity: Capacity, quick: bool) -> _Scenario:
    longest = min(530, capacity.limits.max_model_len - _NEW_TOKENS)
    return _Scenario(capacity, _prompts(9, 1, 4) if quick else _prompts(33, 1, longest, 7, 130))


def _chunking(capacity: Capacity, quick: bool) -> _Scenario:
    limits = replace(capacity.limits, max_tokens=min(13, capacity.limits.max_tokens))
    return _Scenario(replace(capacity, limits=limits), _prompts(3, 17 if quick else 71))


def _preemption(capacity: Capacity, quick: bool) -> _Scenario:
    # Both outgrow their first block, and there is only one more.
    length = max(1, capacity.block_size - 2)
    blocks = 2 * -(-(length + _NEW_TOKENS - 1) // capacity.block_size) - 1
    scarce = replace(capacity, num_blocks=blocks)
    return _Scenario(
        scarce, _prompts(length, length), lambda scheduler: scheduler.counts.preemptions
    )


def _prefix_reuse(capacity: Capacity, quick: bool) -> _Scenario:
    prefix, *endings = _prompts((1 if quick else 2) * capacity.block_size, 3, 1, 8)
    prompts = [prefix + ending for ending in endings]
    return _Scenario(capacity, prompts, lambda scheduler: scheduler.counts.cached_tokens)


_SCENARIOS = {
    "batching": _batching,
    "chunking": _chunking,
    "preemption": _preemption,
    "prefix reuse": _prefix_reuse,
}


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    return checked.for_each_variant(_cases)


def _cases(checked: CheckedPlatform, device: Device, variant: Variant) -> Iterator[Case]:
    for family in families(variant, checked.settings.quick):
        with TemporaryDirectory() as folder:
            family.save(Path(folder))
            yield from _family_cases(family, folder, checked, device, variant)


def _family_cases(
    family: Family, folder: str, checked: CheckedPlatform, device: Device, variant: Variant
) -> Iterator[Case]:
    attention = family.first_attention(checked, device, variant)
    if attention is None:
        # One backend may lack a dtype, but a device that lists it must be able to serve in it.
        outcome = Declined if checked.settings.attention_backend or family is not DENSE else Failed
        yield known_case(
            family.title("start"), str(variant), outcome("no attention backend accepts the model")
        )
        return
    config = replace(
        checked.request,
        model=folder,
        dtype=variant.dtype,
        quantization=variant.quantization,
        skip_tokenizer_init=True,
        max_num_seqs=4,
        max_num_batched_tokens=32 if checked.settings.quick else 160,
        kv_cache_memory_bytes=_CACHE_BYTES,
    )
    with ExitStack() as stack:
        started: list[Executor] = []

        def start() -> str:
            try:
                started.append(stack.enter_context(closing(start_executor(config))))
            except Exception as error:
                blocks = -(-19 // attention.block_size)
                plan = make_plan([19], [19], np.arange(blocks)[None], np.arange(19), [18])
                culprit = _culprit(
                    family, checked, device, variant, Limits(19, 1, 1, 19), blocks, [plan]
                )
                raise Failed(f"{explain(error)} {culprit}") from error
            notes = started[0].capacity.notes
            return f"{notes.get('kernels', '')}; attention: {notes.get('attention', '')}"

        yield Case(family.title("start"), str(variant), start)
        for each, make in _SCENARIOS.items() if family is DENSE else [("batching", _batching)]:
            name = family.title(each)
            if not started:
                yield known_case(name, str(variant), NotRun("the worker did not start"))
                continue
            scenario = make(started[0].capacity, checked.settings.quick)
            run = partial(_run, family, checked, device, variant, started[0], scenario)
            yield Case(name, str(variant), run)


def _run(
    family: Family,
    checked: CheckedPlatform,
    device: Device,
    variant: Variant,
    executor: Executor,
    scenario: _Scenario,
) -> None:
    capacity, plans = scenario.capacity, []
    if max(map(len, scenario.prompts)) + _NEW_TOKENS > capacity.limits.max_model_len:
        raise NotRun(f"a context of {capacity.limits.max_model_len} tokens is too short for it")

    def submit(plan: StepPlan) -> Pending[StepOutput]:
        plans.append(plan)
        return executor.submit(plan)

    scheduler = Scheduler(capacity, submit)
    sampling = Sampling(max_tokens=_NEW_TOKENS, logprobs=VOCABULARY)
    sequences = [Sequence(prompt, sampling) for prompt in scenario.prompts]
    reference_ops = ReferenceOps(device.ops(variant.dtype))
    dense = DenseAttention(family.attention_spec(variant), CONTEXT)
    reference = family.load(reference_ops, dense, variant)
    try:
        for sequence in sequences:
            scheduler.add(sequence)
        while scheduler.busy:
            scheduler.step()
        for sequence in sequences:
            _compare(sequence, _logits(reference, reference_ops, sequence), variant)
    except Exception as error:
        culprit = _culprit(
            family, checked, device, variant, capacity.limits, capacity.num_blocks, plans
        )
        raise Failed(f"{culprit} End to end, {explain(error)}") from error
    if not scenario.happened(scheduler):
        raise NotRun("within this device's limits, the scheduler never came to it")


def _culprit(
    family: Family,
    checked: CheckedPlatform,
    device: Device,
    variant: Variant,
    limits: Limits,
    blocks: int,
    plans: list[StepPlan],
) -> str:
    attention = family.first_attention(checked, device, variant)
    assert attention is not None
    if found := first_divergence(family, device, attention, variant, limits, blocks, plans):
        return f"The first to diverge is {found}."
    return "Run eagerly, every op agrees with the reference: see the replay and sampling checks."


def _logits(model: TinyModel, ops: ReferenceOps, sequence: Sequence) -> Tensor:
    """At each position where a token was sampled, from one pass over the whole sequence."""
    tokens = np.array(sequence.tokens)
    length = len(tokens) - bool(sequence.output_ids)
    rows = range(sequence.prompt_len - 1, length)
    buffers = StepBuffers(HostDevice(), Limits(length, 1, len(rows), length), [Addressing(CONTEXT)])
    plan = make_plan([length], [length], np.zeros((1, 1)), tokens[:length], rows)
    view = buffers.view(buffers.fill(plan))
    model.attention.allocate(1)
    model.attention.prepare(view.batch)
    return model(ops, **view.inputs)


def _compare(sequence: Sequence, want: Tensor, variant: Variant) -> None:
    title = f"after a prompt of {sequence.prompt_len}"
    expect(not sequence.error, f"{title}: {sequence.error}")
    got = torch.full_like(want, torch.nan)
    for row, scored in zip(got, sequence.logprobs, strict=True):
        row[scored.top_ids] = torch.tensor(scored.top_logprobs)
    # Logprobs are logits less a constant.
    got, want = (x - x.mean(dim=1, keepdim=True) for x in (got, want))
    expect_close(f"{title}, the logit", got, want, model_tolerance(variant))
    chosen = got[range(len(got)), sequence.output_ids]
    expect(
        (chosen >= got.amax(dim=1) - 1e-5).all(), f"{title}, greedy took a token that is not best"
    )
