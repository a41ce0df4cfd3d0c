"""For a device with memory of its own: eager ops and replays, from one table of lowerings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, wraps
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor

from engine.graph.fuse import fuse
from engine.graph.record import record, record_call
from engine.graph.split import Operand, Section, split
from engine.plugin.arrays import DeviceArray
from engine.plugin.buckets import AXES, Bucket
from engine.plugin.config import WeightFormat
from engine.plugin.graphs import GraphWrapper, Step
from engine.plugin.ops import COMPOSITES, PRIMITIVES, SAMPLING_OPS, Ops
from engine.plugin.plan import Limits
from engine.plugin.recording import Call, Recording, Value
from engine.plugin.weights import Weight

_RECORDED = frozenset(PRIMITIVES + COMPOSITES)


@dataclass(frozen=True, eq=False)
class BufferWeight(Weight):
    """A matrix that lives in one of the device's buffers alone."""

    buffer: Any
    to_host: Callable[[Any], Tensor]

    @property
    def nbytes(self) -> int:
        itemsize: int = getattr(torch, self.format).itemsize
        return self.shape[0] * self.shape[1] * itemsize

    def unpack(self) -> Tensor:
        return self.to_host(self.buffer)


@dataclass(frozen=True, eq=False)
class BufferArray(DeviceArray):
    """Logits or tokens in one of the device's buffers. An asynchronous `Device.fetch` reads
    `buffer`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    buffer: Any
    _ops: "LoweredOps"

    def __getitem__(self, rows: slice) -> Any:
        if rows.stop >= self.shape[0]:
            return self
        return self._ops.take_rows(cast(Tensor, self), torch.arange(rows.stop, dtype=torch.int32))

    def cpu(self) -> Tensor:
        return self._ops.to_host(self.buffer)


class LoweredOps(Ops):
    """Ops that work on a runtime's own buffers. Give `lowerings`, `to_device` and `to_host`, and
    return `LoweredGraphs(ops)` from `Device.graph_wrapper`.

    A buffer is any object of yours, and core never looks inside one. Do not override the ops
    themselves: each copies its host tensors to the device, runs the lowerings, and copies the
    results back. A composite with no lowering is broken into primitives, and a primitive with none
    runs as the reference on the host. The sampling ops may have lowerings too. Their results stay
    on the device, and with one for `sample`, so do a replay's.
    """

    lowerings: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """By the name of an op, or of one of `fusions`. Each gets all of the op's arguments by name,
    with a buffer in place of each tensor and each matrix that this class packed, and returns a
    buffer for each result. It changes no input, so a result may be a view of one."""

    def to_device(self, tensor: Tensor) -> Any:
        """A buffer with a copy of this contiguous host tensor."""
        raise NotImplementedError

    def to_host(self, buffer: Any) -> Tensor:
        """A host tensor with the buffer's shape, type and contents. It waits for them."""
        raise NotImplementedError

    def accepts(self, call: Call) -> bool:
        """Whether a lowering takes this call. Override it to leave some kinds, types or
        attentions to the reference."""
        return call.op in self.lowerings

    def native(self) -> frozenset[str]:
        own = (n for n in SAMPLING_OPS if getattr(type(self), n) is not getattr(LoweredOps, n))
        return _RECORDED.union(SAMPLING_OPS).intersection(self.lowerings).union(own)

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        outputs, inputs = matrix.shape
        buffer = self.to_device(matrix.to(getattr(torch, format)).contiguous())
        return BufferWeight((outputs, inputs), format, (), buffer, self.to_host)

    def evaluate(self, recording: Recording) -> Sequence[Tensor]:
        """The results of one eager op, recorded as calls on constants that are all accepted."""
        (section,) = split(recording)
        results = _interpret(self, section, *(_upload(self, each) for each in section.reads))
        buffers = dict(zip(section.outputs, results, strict=True))
        return [self.to_host(buffers[value]) for value in recording.outputs]

    def take_rows(self, x: Tensor, rows: Tensor) -> Any:
        if isinstance(x, BufferArray):
            return self._keep("take_rows", [((len(rows), *x.shape[1:]), x.dtype)], x=x, rows=rows)
        return _eager("take_rows")(self, x, rows)

    def edit_logits(self, logits: Tensor, index: Tensor, values: Tensor) -> Any:
        result = logits.shape, torch.float32
        return self._keep("edit_logits", [result], logits=logits, index=index, values=values)

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> Any:
        result = logits.shape, torch.float32
        return self._keep("mask_logits", [result], logits=logits, rows=rows, bits=bits)

    def sample(self, logits: Tensor, settings: Tensor | None) -> Any:
        result = logits.shape[:1], torch.int32
        return self._keep("sample", [result], logits=logits, settings=settings)

    def feed_tokens(self, ids: Tensor, sampled: Tensor) -> Any:
        return self._keep("feed_tokens", [(ids.shape, torch.int32)], ids=ids, sampled=sampled)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Any:
        rows, wide = logits.shape[0], torch.float32
        results = [((rows,), wide), ((rows, top), torch.int32), ((rows, top), wide)]
        return self._keep("logprobs", results, logits=logits, tokens=tokens, top=top)

    def _keep(
        self, op: str, results: Sequence[tuple[Sequence[int], torch.dtype]], **args: Any
    ) -> Any:
        """Run a lowering, and leave its results, of these shapes and types, on the device."""
        if op not in self.lowerings:
            return getattr(Ops, op)(self, **args)
        buffers = self.lowerings[op](**{name: _upload(self, arg) for name, arg in args.items()})
        pairs = zip(results, buffers if len(results) > 1 else [buffers], strict=True)
        arrays = [
            BufferArray(tuple(shape), dtype, buffer, self) for (shape, dtype), buffer in pairs
        ]
        return tuple(arrays) if len(arrays) > 1 else arrays[0]


@cache
def _eager(op: str) -> Callable[..., Any]:
    reference = getattr(Ops, op)

    @wraps(reference)
    def run(self: LoweredOps, /, *args: Any, **kwargs: Any) -> Any:
        recording = record_call(self, self.accepts, op, *args, **kwargs)
        if not all(map(self.accepts, recording.calls)):
            return reference(self, *args, **kwargs)
        results = tuple(self.evaluate(recording))
        return results if len(results) > 1 else results[0] if results else None

    return run


for _op in _RECORDED - {"take_rows"}:
    setattr(LoweredOps, _op, _eager(_op))


class LoweredGraphs(GraphWrapper):
    """Records a step once and fuses it. A replay copies the inputs to the device. Values then
    stay there, except around a call that falls back to the reference."""

    several_outputs = True

    static_shapes = False
    """False: one bucket holds every step, and lowerings get only the live rows, or one row of
    padding if there is none. True: they get all of a bucket's rows, so override `buckets`."""

    cut_after: Collection[str] = ()
    """The ops that end a section. With "attend", like layers give like sections."""

    def __init__(self, ops: LoweredOps) -> None:
        self._ops = ops
        self._constants: dict[Operand, Any] = {}  # Copied once, and shared by every bucket.
        self._on_host: set[str] = set()

    def buckets(self, limits: Limits) -> list[Bucket]:
        return [Bucket.largest(limits)]

    def compile(self, section: Section, bucket: Bucket) -> Callable[..., Sequence[Any]]:
        """A function from the buffers of `section.reads` to those of `section.outputs`. By default
        it calls the lowerings one by one. With `static_shapes` it is first run while capturing."""
        return partial(_interpret, self._ops, section)

    def capture(self, step: Step, bucket: Bucket) -> Callable[[], Tensor]:
        ops = self._ops
        recording = fuse(record(step, ops, ops.accepts), ops.fusions, ops.accepts)
        parts = [(each, self._part(each, bucket)) for each in split(recording, self._cuts)]

        def replay() -> Any:
            values = self._constants | {
                value: _upload(ops, self._rows(step, name))
                for name, value in recording.inputs.items()
            }
            for section, run in parts:
                results = run(*(values.get(each, each) for each in section.reads))
                values.update(zip(section.outputs, results, strict=True))
                for call in section.calls:
                    for value in section.last_reads.get(call, ()):
                        values.pop(value, None)
            outputs = tuple(self._result(step, each, values[each]) for each in recording.outputs)
            return outputs if len(outputs) > 1 else outputs[0]

        if self.static_shapes:
            replay()  # The buffers hold only padding, so this changes nothing.
        return replay

    def describe(self) -> str:
        if self._on_host:
            return f"replayed on the device, with {', '.join(sorted(self._on_host))} on the host"
        return "replayed on the device"

    def _cuts(self, first: Call, second: Call) -> bool:
        return first.op in self.cut_after or self._ops.accepts(first) != self._ops.accepts(second)

    def _part(self, section: Section, bucket: Bucket) -> Callable[..., Sequence[Any]]:
        if not self._ops.accepts(section.calls[0]):
            self._on_host.update(call.op for call in section.calls)
            return partial(_fall_back, self._ops, section)
        for each in section.reads:
            if not isinstance(each, Value) and each not in self._constants:
                self._constants[each] = _upload(self._ops, each)
        return self.compile(section, bucket)

    def _rows(self, step: Step, name: str) -> Tensor:
        tensor = step.inputs[name]
        if self.static_shapes:
            return tensor
        live = int(step.counts[AXES.index(step.axes[name])])
        return tensor[:live] if live else torch.zeros((1, *tensor.shape[1:]), dtype=tensor.dtype)

    def _result(self, step: Step, value: Value, buffer: Any) -> Tensor:
        if "sample" not in self._ops.lowerings:
            return self._ops.to_host(buffer)
        rows, *row_shape = value.shape
        if value.axis and not self.static_shapes:
            rows = max(int(step.counts[AXES.index(value.axis)]), 1)
        return cast(Tensor, BufferArray((rows, *row_shape), value.dtype, buffer, self._ops))


def _upload(ops: LoweredOps, constant: Any) -> Any:
    if isinstance(constant, Tensor):
        return ops.to_device(constant.contiguous())
    return constant.buffer if isinstance(constant, BufferWeight | BufferArray) else constant


def _interpret(ops: LoweredOps, section: Section, *buffers: Any) -> list[Any]:
    values = dict(zip(section.reads, buffers, strict=True))
    section.run(values, lambda call, args: ops.lowerings[call.op](**args))
    return [values[value] for value in section.outputs]


def _fall_back(ops: LoweredOps, section: Section, *buffers: Any) -> list[Any]:
    given = zip(section.reads, buffers, strict=True)
    values = {each: ops.to_host(buffer) for each, buffer in given if isinstance(each, Value)}
    section.run(values, lambda call, args: getattr(Ops, call.op)(ops, **args))
    return [ops.to_device(values[value].contiguous()) for value in section.outputs]
