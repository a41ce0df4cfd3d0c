"""Device graphs for every step: CUDA's, HIP's and XPU's, which torch gives one interface."""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.plugin import (
    Attention,
    Bucket,
    Call,
    EngineError,
    GraphWrapper,
    Limits,
    Ops,
    Recording,
    Step,
    Value,
    fuse,
    record,
    split,
)
from engine_attention.paged import PagedAttention
from engine_attention.tuning import Tuner
from engine_triton.vendor import Runtime
from engine_triton.warm_up import warm_up

# Larger batches of decodes take the graphs of other steps.
_BATCH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_WRITES = ("write_kv", "rope_write_kv", "norm_rope_write_kv")

Replays = list[Callable[[], object]]


class NoGraphs(GraphWrapper):
    """Runs every step eagerly, and says why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def describe(self) -> str:
        return f"eager: {self._reason}"


class DeviceGraphs(GraphWrapper):
    """A graph of the fused recording for each bucket, all in one memory pool. Where an attention
    cannot be captured, it runs between graphs of the rest.

    `runtime` is torch's module for the device, such as `torch.cuda`.
    """

    captures_compiled = several_outputs = True

    def __init__(
        self, runtime: Any, api: Runtime, ops: Ops, attentions: Sequence[Attention], tuner: Tuner
    ) -> None:
        self._runtime, self._api, self._ops, self._tuner = runtime, api, ops, tuner
        self._attentions = attentions
        self._pool = runtime.graph_pool_handle()
        self._stream = runtime.Stream()  # Graphs share a pool's memory only within one stream.
        self._recorded: tuple[object, Recording] | None = None
        self._buffers: dict[Hashable, Tensor] = {}
        self._captured: list[Bucket] = []

    def buckets(self, limits: Limits) -> list[Bucket]:
        seqs, rows, context = limits.max_seqs, limits.max_logit_rows, limits.max_model_len
        most = min(seqs, limits.max_tokens, rows, _BATCH_SIZES[-1])
        batches = [size for size in _BATCH_SIZES if size < most] + [most]
        return [Bucket(n, n, n, 1, context) for n in batches] + [
            Bucket(n, min(n, seqs), min(n, rows), min(n, context), context)
            for n in _step_sizes(min(limits.max_tokens, seqs * context))
            if n > 1
        ]

    def capture(self, step: Step, bucket: Bucket) -> Callable[[], Any]:
        if not self._captured:
            gc.collect()  # Freeing an earlier engine's graph in mid-capture would spoil this one.
        replays: Replays = []
        try:
            if step.compiled:
                outputs = self._warm_up(lambda: [step.run(self._ops)])
                with self._graph(replays):
                    outputs[0].copy_(step.run(self._ops))
            else:
                recording = self._record(step)
                outputs = self._warm_up(partial(warm_up, recording, self._ops, step.inputs))
                self._capture_calls(recording, step.inputs, bucket, outputs, replays)
        except RuntimeError as error:
            # Ending a spoilt capture raises too, and says only that something went wrong before.
            first = error.__context__ or error
            raise EngineError(
                f"Capturing the {self._api.name} graph for {bucket.tokens} tokens failed: "
                f"{first}\nIf memory ran out, lower --gpu-memory-utilization. Otherwise try "
                "another --attention-backend, or run without graphs by passing --enforce-eager."
            ) from error
        self._captured.append(bucket)

        def replay(recorded: object = self._recorded) -> Any:  # The graphs read its constants.
            for each in replays:
                each()
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return replay

    def describe(self) -> str:
        most = max((bucket.tokens for bucket in self._captured), default=0)
        text = f"{self._api.name} graphs for {len(self._captured)} sizes of step up to {most:,}"
        if not all(each.capturable for each in self._attentions):
            text += ", with attention outside them"
        elif not all(each.capturable_mixed for each in self._attentions):
            text += ", with attention outside them except in decoding"
        return f"{text}; {self._tuner.describe()}"

    def _record(self, step: Step) -> Recording:
        """It suits any number of rows, so all buckets share one."""
        if self._recorded is None or self._recorded[0] is not step.function:
            self._recorded = step.function, fused(step, self._ops)
        return self._recorded[1]

    def _warm_up(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        """An eager run compiles and tunes the kernels, and makes the libraries' workspaces for the
        stream. Returns places for its results."""
        self._stream.wait_stream(self._runtime.current_stream())
        with self._runtime.stream(self._stream), self._tuner.measuring():
            return [self._buffer(("output", i), x.shape, x.dtype) for i, x in enumerate(run())]

    @contextmanager
    def _graph(self, replays: Replays) -> Iterator[None]:
        assert self._api.new_graph is not None
        graph, options = self._api.new_graph(), self._api.capture_options
        with self._runtime.graph(graph, pool=self._pool, stream=self._stream, **options):
            yield
        replays.append(graph.replay)

    def _capture_calls(
        self,
        recording: Recording,
        inputs: Mapping[str, Tensor],
        bucket: Bucket,
        outputs: Sequence[Tensor],
        replays: Replays,
    ) -> None:
        """A graph for each section. If its last call cannot be captured, the graph leaves that
        call's inputs in shared buffers, and the next graph takes its result from one."""
        results = dict(zip(recording.outputs, outputs, strict=True))
        values = {value: inputs[name] for name, value in recording.inputs.items()}

        def shared(call: Call, place: int, value: Value) -> Tensor:
            if value in results:
                return results[value]
            shape = getattr(bucket, value.axis) if value.axis else value.shape[0], *value.shape[1:]
            return self._buffer((call.op, place), shape, value.dtype)

        outside = {
            call: {v: shared(call, i, v) for i, v in enumerate([*call.inputs(), *call.outputs])}
            for call in recording.calls
            if not _can_capture(call, bucket)
        }

        def execute(call: Call, args: dict[str, Any]) -> Any:
            if call in outside:
                for value in call.inputs():
                    outside[call][value].copy_(values[value])
                # An attention's op has one result, or none.
                return outside[call][call.outputs[0]] if call.outputs else None
            if call.op == "linear_float32" and call.outputs[0] in results:
                args["out"] = results[call.outputs[0]]  # Logits are too large to copy.
            return getattr(self._ops, call.op)(**args)

        arrived: Sequence[Value] = ()
        for section in split(recording, lambda call, _: call in outside):
            with self._graph(replays):
                values |= {value: values[value].clone() for value in arrived}
                section.run(values, execute)
                for value in section.outputs:
                    if value in results and values[value] is not results[value]:
                        results[value].copy_(values[value])
            if (last := section.calls[-1]) in outside:
                run = partial(getattr(self._ops, last.op), **last.bind(outside[last].__getitem__))
                replays.append(partial(_run_into, run, [outside[last][v] for v in last.outputs]))
                arrived = last.outputs

    def _buffer(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that all graphs share, so that the pool keeps nothing alive between replays."""
        size, shared = torch.Size(shape).numel(), self._buffers.get((name, dtype))
        if shared is None or len(shared) < size:
            shared = torch.empty(size, dtype=dtype, device=self._ops.device)
            self._buffers[name, dtype] = shared
        return shared[:size].view(*shape)


def fused(step: Step, ops: Ops) -> Recording:
    """`moe` is taken apart, so that its weighted sum can join the norm after it."""
    return fuse(record(step, ops, ops.native() - {"moe"}), ops.fusions)


def _step_sizes(most: int) -> list[int]:
    """Padding adds at most 15 tokens or an eighth, and from 4,096 tokens on a sixteenth."""
    sizes, size = [], 16
    while size < most:
        sizes.append(size)
        size += max(16, min(1 << size.bit_length() - 4, 256), 1 << max(size.bit_length() - 6, 0))
    return [*sizes, most]


def _can_capture(call: Call, bucket: Bucket) -> bool:
    attention: Attention | None = call.args.get("attention")
    if attention is None or (call.op in _WRITES and type(attention).write is PagedAttention.write):
        return True
    return attention.capturable if bucket.query_len == 1 else attention.capturable_mixed


def _run_into(run: Callable[[], Tensor], targets: list[Tensor]) -> None:
    result = run()
    for target in targets:
        target.copy_(result)
