"""Turning a step into a flat list of op calls, for a plugin to fuse, compile or replay."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partialmethod
from operator import methodcaller
from typing import Any

import torch

from engine.plugin.graphs import Step
from engine.plugin.ops import COMPOSITES, PRIMITIVES, Ops
from engine.plugin.recording import Call, Recording, Value

Keep = Collection[str] | Callable[[Call], bool]


def record(step: Step, ops: Ops, keep: Keep = ()) -> Recording:
    """Record `step` as `ops` would run it. A composite stays one call if `keep` names it, or is a
    function that holds for the call. The others are broken into primitives."""
    inputs = {n: Value(tuple(t.shape), t.dtype, step.axes[n]) for n, t in step.inputs.items()}
    return record_function(step.function, inputs, ops, keep)


def record_function(
    function: Callable[..., Any], inputs: Mapping[str, Value], ops: Ops, keep: Keep
) -> Recording:
    recorder = _Recorder(ops, keep)
    outputs = _as_tuple(function(recorder, **inputs))
    return Recording(inputs, tuple(recorder.calls), outputs)


def record_call(ops: Ops, keep: Keep, op: str, /, *args: Any, **kwargs: Any) -> Recording:
    """A recording of one op, on tensors or on another recording's values."""
    return record_function(methodcaller(op, *args, **kwargs), {}, ops, keep)


@cache
def parameters_of(op: str) -> dict[str, Any]:
    """In order, with their defaults."""
    _self, *parameters = inspect.signature(getattr(Ops, op)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


class _Recorder(Ops):
    def __init__(self, ops: Ops, keep: Keep) -> None:
        super().__init__(ops.dtype, ops.device)
        self.calls: list[Call] = []
        self._keeps = keep if callable(keep) else lambda call: call.op in keep

    def note(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        named, start = _by_name(op, args, kwargs), len(self.calls)
        if op in PRIMITIVES:
            result = _result_of(op, named, self.dtype)
        else:  # Its definition in primitives is its shape function.
            result = getattr(Ops, op)(self, *args, **kwargs)
        call = Call(op, named, _as_tuple(result))
        if op in PRIMITIVES or self._keeps(call):
            self.calls[start:] = [call]
        return result


for _op in PRIMITIVES + COMPOSITES:
    setattr(_Recorder, _op, partialmethod(_Recorder.note, _op))


def _result_of(op: str, args: Mapping[str, Any], activations: torch.dtype) -> Any:
    """The shape function of each primitive."""
    match op:
        case "write_kv":
            return None
        case "attend" | "attend_with_bias":
            spec, queries = args["attention"].spec, args["queries"]
            result = _like(queries, width=(spec.value_size or spec.head_size) + spec.partial)
            return replace(result, dtype=torch.float32) if spec.partial else result
        case "select_keys":
            return replace(_like(args["weights"], args["attention"].spec.top_k), dtype=torch.int32)
        case "delta_rule":
            return _like(args["values"])
        case "compress":
            scores = _like(args["scores"])
            return replace(scores, shape=scores.shape[::2])
        case "hash_ngrams":
            ids = _like(args["ids"])
            return replace(ids, shape=(ids.shape[0], args["moduli"].numel()))
        case "binary":
            return _like(args["a"])
        case "embed":
            ids = _like(args["ids"])
            return Value((ids.shape[0], args["weight"].shape[1]), activations, ids.axis)
        case "concat":
            return _like(args["parts"][0], width=sum(part.shape[-1] for part in args["parts"]))
    x = _like(args["x"])
    match op:
        case "linear":
            return _like(x, width=args["weight"].shape[0])
        case "reduce":
            return _like(x, width=1)
        case "narrow":
            return _like(x, width=args["stop"] - args["start"])
        case "cast":
            return replace(x, dtype=args["dtype"])
        case "reshape":
            return replace(x, shape=(x.shape[0], *args["row_shape"]))
        case "top_k":
            return _like(x, args["k"]), replace(_like(x, args["k"]), dtype=torch.int32)
        case "gather":
            return _like(x, width=args["indices"].shape[1])
        case "segment_linear":
            return replace(x, shape=(x.shape[0], args["segments"].shape[1], args["outputs"]))
        case "all_gather":
            return _like(x, width=x.shape[-1] * args["peers"].group.size)
        case "take_rows":
            rows = _like(args["rows"])
            return Value((rows.shape[0], *x.shape[1:]), x.dtype, rows.axis)
    return x


def _like(x: Value | torch.Tensor, width: int | None = None) -> Value:
    shape = tuple(x.shape) if width is None else (*x.shape[:-1], width)
    return Value(shape, x.dtype, x.axis if isinstance(x, Value) else None)


def _by_name(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = parameters_of(op) | dict(zip(parameters_of(op), args, strict=False)) | kwargs
    if op == "concat":
        named["parts"] = list(named["parts"])
    return named


def _as_tuple(result: Any) -> tuple[Value, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)
