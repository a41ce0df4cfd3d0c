"""One op as a whole step, captured and replayed against the reference.

A step's inputs are contiguous, so a strided one is made as models make it: by `narrow`.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from math import prod
from typing import Any

import torch
from torch import Tensor

from engine.plugin import Ops, Step
from engine_conformance.capture import INPUT_AXES, Capture
from engine_conformance.guards import Layout
from engine_conformance.op_arguments import Arguments, MatrixArgument, OpArguments, Table
from engine_conformance.op_calls import VIEWS, OpCalls, as_tuple, each_argument, show_argument

_LEAD, _GAP = 3, 8  # Elements before each run of values, and in all between one and the next.


def check_captured(capture: Capture, calls: OpCalls, model_dtype: torch.dtype) -> None:
    def layouts(arguments: Arguments) -> list[Layout]:
        found = calls.layouts(arguments)
        if any(view in calls.failed for view in VIEWS):
            found = ["contiguous"]
        elif calls.op == "narrow" and "narrowed" in found:
            found = ["narrowed", "contiguous"]  # Strided heads need `reshape`, which comes later.
        return found[: 1 if capture.quick else None]

    listed = OpArguments(calls.ops.dtype, model_dtype, thorough=False).of(calls.op)
    pairs = ((arguments, layout) for arguments in listed for layout in layouts(arguments))
    calls.check(_varied(pairs), partial(_capture_and_replay, capture, calls))


def _varied(calls: Iterable[tuple[Arguments, Layout]]) -> Iterator[tuple[Arguments, Layout]]:
    """Those with an argument that no earlier one had, since each capture may compile."""
    seen: set[object] = set()
    for arguments, layout in calls:
        traits = {
            (place, show_argument(each), layout if isinstance(each, Tensor | list) else None)
            for place, each in enumerate(arguments)
        }
        if not traits <= seen:
            seen |= traits
            yield arguments, layout


def _capture_and_replay(
    capture: Capture, calls: OpCalls, arguments: Arguments, layout: Layout
) -> None:
    bucket, buffers = capture.buckets[0], capture.new_buffers()
    view, inputs = buffers.view(bucket), dict[str, _Input]()

    def place(argument: Any) -> Any:
        if _has_rows(argument):
            name = f"input_{len(inputs)}"
            inputs[name] = _Input(name, argument, layout, bucket.tokens, calls.ops.device)
            return inputs[name]
        if isinstance(argument, Table | Tensor):
            values = argument.values if isinstance(argument, Table) else argument
            return values.to(calls.ops.device)
        return calls.weight(argument) if isinstance(argument, MatrixArgument) else argument

    placed = each_argument(place, arguments)

    def function(index: int | None, ops: Ops, **values: Tensor) -> Any:
        given = each_argument(lambda a: a.read(ops, values) if isinstance(a, _Input) else a, placed)
        results = getattr(ops, calls.op)(*given)
        return results if index is None else as_tuple(results)[index]

    tensors = view.inputs | {name: each.buffer for name, each in inputs.items()}
    axes = dict.fromkeys(inputs, INPUT_AXES["token_ids"]) | INPUT_AXES
    count = len(calls.expected(arguments))
    capture.attention.prepare(view.batch)
    indices = [None] if capture.several_outputs else range(count)
    steps = [Step(partial(function, i), tensors, axes, view.batch.device.counts) for i in indices]
    replays = [capture.new_wrapper().capture(step, bucket) for step in steps]

    for turn, plan in enumerate(islice(capture.plans(bucket), capture.quick, 3)):
        buffers.fill(plan)
        capture.attention.prepare(view.batch)
        rows = len(plan.token_ids)
        live = each_argument(partial(_with_rows, rows, turn), arguments)
        if calls.op == "take_rows" and _has_rows(live[0]):
            live = live[0], live[1] % rows
        for each, values in zip(inputs.values(), _row_tensors(live), strict=True):
            each.fill(values)
        results = (result[:rows].cpu() for replay in replays for result in as_tuple(replay()))
        for index, (got, want) in enumerate(zip(results, calls.expected(live), strict=True)):
            name = f"result {index}" if count > 1 else "the result"
            where = f"replayed with {rows} of {bucket.tokens} rows live, {name}"
            calls.judge(where, got, want, live)


class _Input:
    """An input of the step, with NaN (or 0, for integers) in any gaps between its values."""

    def __init__(
        self, name: str, like: Tensor, layout: Layout, rows: int, device: torch.device
    ) -> None:
        self._name, self._shape = name, tuple(like.shape[1:])
        self._gaps = layout != "contiguous" and like.dim() > 1
        shape = (prod(self._shape),) if layout == "strided" and self._gaps else self._shape
        if self._gaps:
            shape = (*shape[:-1], shape[-1] + _GAP)
        self.buffer = torch.zeros(rows, *shape, dtype=like.dtype, device=device)

    def read(self, ops: Ops, values: dict[str, Tensor]) -> Tensor:
        x = values[self._name]
        if self._gaps:
            x = ops.narrow(x, _LEAD, _LEAD + x.shape[-1] - _GAP)
        return x if tuple(x.shape[1:]) == self._shape else ops.reshape(x, self._shape)

    def fill(self, values: Tensor) -> None:
        host = torch.zeros_like(self.buffer, device="cpu")
        live = host[: len(values)]
        if self._gaps:
            live.fill_(torch.nan if values.is_floating_point() else 0)
            live = live[..., _LEAD : _LEAD - _GAP]
        live.copy_(values.reshape(live.shape))
        self.buffer.copy_(host)


def _has_rows(argument: Any) -> bool:
    """A floating-point vector is a bias or a norm's weight, which is a constant."""
    return isinstance(argument, Tensor) and (argument.dim() > 1 or not argument.is_floating_point())


def _with_rows(rows: int, shift: int, argument: Any) -> Any:
    return (
        argument[(torch.arange(rows) + shift) % len(argument)] if _has_rows(argument) else argument
    )


def _row_tensors(arguments: Arguments) -> list[Tensor]:
    parts = (part for each in arguments for part in (each if isinstance(each, list) else [each]))
    return [part for part in parts if _has_rows(part)]
