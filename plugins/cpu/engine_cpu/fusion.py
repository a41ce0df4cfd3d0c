"""Rewriting a recording's calls into those that the kernels take.

Besides the arguments of `Ops`, a matmul may then have `base`, `activation` and `gated`, or
`inner`, `adapters` and `up` (see `Epilogue` in native/kernel_set.h). A norm may have a `residual`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from engine.plugin import COMPOSITES, Activation, Call, Ops, Recording, Step, Value, record
from engine_cpu._native import PANEL
from engine_cpu.coverage import KERNEL_OPS, MATMULS, has_kernel, is_view
from engine_cpu.kernels import groups_in


def rewrite(recording: Recording, ops: Ops) -> Recording:
    renamed: dict[Value, Value] = {}
    calls = list(_with_dense_reshapes(_expanded(recording.calls, ops, renamed)))
    outputs = tuple(renamed.get(value, value) for value in recording.outputs)
    merged = _merged(_with_adapters_merged(calls, outputs), outputs)
    return Recording(recording.inputs, tuple(merged), outputs)


def record_call(ops: Ops, op: str, *args: Any, **kwargs: Any) -> Recording:
    """A recording of one call, on tensors or on another recording's values."""
    return record(_step(lambda ops: getattr(ops, op)(*args, **kwargs)), ops, KERNEL_OPS)


def readers_of(calls: Iterable[Call]) -> dict[Value, list[Call]]:
    readers = defaultdict(list)
    for call in calls:
        for value in call.inputs():
            readers[value].append(call)
    return readers


def _step(function: Any) -> Step:
    return Step(function, {}, {}, torch.empty(0))


def _expanded(calls: Iterable[Call], ops: Ops, renamed: dict[Value, Value]) -> Iterator[Call]:
    """A composite that has no kernel for its arguments gives way to its definition."""
    for call in calls:
        if renamed:
            call = replace(call, args=call.bind(lambda value: renamed.get(value, value)))
        if call.op in COMPOSITES and not has_kernel(call):
            inner = record(_step(partial(getattr(Ops, call.op), **call.args)), ops, KERNEL_OPS)
            yield from _expanded(inner.calls, ops, renamed)
            results = [renamed.get(value, value) for value in inner.outputs]
            renamed.update(zip(call.outputs, results, strict=True))
        elif call.op == "lora":
            yield from _lora(call)
        else:
            yield call


def _lora(call: Call) -> Iterator[Call]:
    args, (result,) = call.args, call.outputs
    inner = replace(result, shape=(result.shape[0], args["up"].shape[1]))
    both = {"segments": args["adapters"], "bias": None, "name": "lora"}
    down = {"x": args["x"], "weight": args["down"], "outputs": inner.shape[1]}
    up = {"x": inner, "weight": args["up"], "outputs": groups_in(result.shape[1]) * PANEL}
    yield Call("segment_linear", both | down, (inner,))
    yield Call("segment_linear", both | up | {"base": args["base"]}, (result,))


def _with_dense_reshapes(calls: Iterable[Call]) -> Iterator[Call]:
    """A reshape is a view only of dense rows, so rows with gaps in them are copied first."""
    gapped: set[Value] = set()
    for call in calls:
        x: Any = call.args.get("x")
        if call.op == "reshape" and isinstance(x, Value) and x in gapped:
            dense = replace(x)
            yield Call("concat", {"parts": [x]}, (dense,))
            call = replace(call, args={**call.args, "x": dense})
        elif is_view(call) and len(x.shape) > 2 and (call.op == "narrow" or x in gapped):
            gapped.add(call.outputs[0])
        yield call


def _with_adapters_merged(calls: Sequence[Call], outputs: Sequence[Value]) -> list[Call]:
    """A matmul whose result LoRA changes waits for the adapters' first half, and does the rest."""
    readers, kept = readers_of(calls), dict(zip(calls, calls, strict=True))
    for call in calls:
        if call.op != "linear" or not has_kernel(call) or call.outputs[0] in outputs:
            continue
        second, *others = readers[call.outputs[0]] or [call]
        args = second.args
        if others or args.get("base") is not call.outputs[0]:
            continue
        if args["weight"].format in ("float32", "bfloat16", "float16"):
            more = {"inner": args["x"], "adapters": args["segments"], "up": args["weight"]}
            kept[second] = Call("linear", {**call.args, **more}, second.outputs)
            del kept[call]
    return list(kept.values())


def _merged(calls: Sequence[Call], outputs: Sequence[Value]) -> Iterator[Call]:
    """A merged pair takes the place of the first, so the second may need nothing made between."""
    readers, absorbed = readers_of(calls), set()
    for call in calls:
        if call in absorbed:
            continue
        if call.op in (*MATMULS, "binary") and has_kernel(call):
            (result,) = call.outputs
            hidden = len(readers[result]) == 1 and result not in outputs
            for reader in readers[result]:
                if merged := _merge(call, reader, hidden):
                    absorbed.add(reader)
                    call = merged
                    break
        yield call


def _merge(call: Call, reader: Call, hidden: bool) -> Call | None:
    """`hidden`: nothing else reads the first call's result."""
    args, (result,) = call.args, call.outputs
    if list(reader.inputs()) != [result] or not has_kernel(reader):
        return None
    if call.op == "binary":
        same = getattr(args["b"], "shape", None) == result.shape
        if args["kind"] == "add" and same and reader.op in ("rms_norm", "layer_norm"):
            added = {"x": args["a"], "residual": args["b"]}
            return Call(reader.op, {**reader.args, **added}, (*reader.outputs, result))
        return None
    gated = reader.op == "gated_act" and result.shape[-1] % (2 * PANEL) == 0
    plain = reader.op == "unary" and reader.args["kind"] in get_args(Activation)
    if hidden and (gated or plain):
        epilogue = {"activation": reader.args["kind"], "gated": gated}
        return Call(call.op, {**args, **epilogue}, reader.outputs)
    return None
