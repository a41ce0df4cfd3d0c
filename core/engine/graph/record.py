"""Turning a step into a flat list of op calls, for a plugin to fuse, compile or replay."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from engine.plugin.graphs import Step
from engine.plugin.ops import COMPOSITES, PRIMITIVES, Ops
from engine.plugin.recording import Call, Recording, Value


def record(step: Step, ops: Ops, keep: Collection[str] = ()) -> Recording:
    """Record `step` as `ops` would run it. Composites not in `keep` are broken into primitives."""
    recorder = _Recorder(ops, keep)
    inputs = {n: Value(tuple(t.shape), t.dtype, step.axes[n]) for n, t in step.inputs.items()}
    try:
        outputs = _as_tuple(step.function(recorder, **inputs))
        return Recording(inputs, tuple(recorder.calls), outputs)
    finally:
        vars(recorder).clear()  # Its methods refer to it, and its calls to the weights.


class _Recorder(Ops):
    def __init__(self, ops: Ops, keep: Collection[str]) -> None:
        super().__init__(ops.dtype, ops.device)
        self.calls: list[Call] = []
        for op in PRIMITIVES:
            setattr(self, op, partial(self._primitive, op))
        for op in set(COMPOSITES).intersection(keep):
            setattr(self, op, partial(self._composite, op))

    def _primitive(self, op: str, *args: Any, **kwargs: Any) -> Any:
        named = _by_name(op, args, kwargs)
        result = _result_of(op, named, self.dtype)
        self.calls.append(Call(op, named, _as_tuple(result)))
        return result

    def _composite(self, op: str, *args: Any, **kwargs: Any) -> Any:
        # Its definition in primitives is its shape function: run that, and keep only the results.
        start = len(self.calls)
        result = getattr(Ops, op)(self, *args, **kwargs)
        self.calls[start:] = [Call(op, _by_name(op, args, kwargs), _as_tuple(result))]
        return result


def _result_of(op: str, args: Mapping[str, Any], activations: torch.dtype) -> Any:
    """The shape function of each primitive."""
    match op:
        case "write_kv":
            return None
        case "attend":
            spec, queries = args["attention"].spec, args["queries"]
            result = _like(queries, width=(spec.value_size or spec.head_size) + spec.partial)
            return replace(result, dtype=torch.float32) if spec.partial else result
        case "select_keys":
            return replace(_like(args["weights"], args["attention"].spec.top_k), dtype=torch.int32)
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


@cache
def _defaults(op: str) -> dict[str, Any]:
    _self, *parameters = inspect.signature(getattr(Ops, op)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


def _by_name(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = _defaults(op) | dict(zip(_defaults(op), args, strict=False)) | kwargs
    if op == "concat":
        named["parts"] = list(named["parts"])
    return named


def _as_tuple(result: Any) -> tuple[Value, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)
