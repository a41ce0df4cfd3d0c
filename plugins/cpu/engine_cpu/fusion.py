"""From a recording to the calls that the kernels take.

Besides the arguments of `Ops`, a matmul may then have `base`, `activation` or `gate`, and `inner`,
`adapters` and `up` (see `Epilogue` in native/kernel_set.h). A norm may have a `residual`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from engine.plugin import Activation, Call, Fusion, Recording, Value, fuse
from engine_cpu._native import PANEL
from engine_cpu.coverage import MATMULS, has_kernel, is_view
from engine_cpu.kernels import groups_in


def rewrite(recording: Recording) -> Recording:
    calls = _with_dense_reshapes(_with_lora_as_matmuls(recording.calls))
    return fuse(replace(recording, calls=tuple(calls)), FUSIONS, has_kernel)


def _with_lora_as_matmuls(calls: Iterable[Call]) -> Iterator[Call]:
    for call in calls:
        if call.op != "lora":
            yield call
            continue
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


def _adapted(ops: Any, inner: Any, adapters: Any, up: Any, _padded: Any, **linear: Any) -> Any:
    """The matmul that LoRA changes waits for the adapters' first half, and does the second."""
    base = ops.linear(**linear)
    return ops.segment_linear(inner, up, adapters, _padded, base=base, name="lora")


def _activated(op: str, ops: Any, activation: Any, **matmul: Any) -> Any:
    return ops.unary(activation, getattr(ops, op)(**matmul))


def _gated(op: str, ops: Any, gate: Any, **matmul: Any) -> Any:
    return ops.gated_act(gate, getattr(ops, op)(**matmul))


def _added(op: str, ops: Any, x: Any, residual: Any, **norm: Any) -> Any:
    total = ops.binary("add", x, residual)
    return getattr(ops, op)(total, **norm), total


def _has_float_adapters(up: Any, **_: Any) -> bool:
    return up.format in ("float32", "bfloat16", "float16")


def _is_activation(activation: str, **_: Any) -> bool:
    return activation in get_args(Activation)


def _has_whole_panels(weight: Any, **args: Any) -> bool:
    """Each half of the result must be whole panels."""
    width = args["base"].shape[-1] if "base" in args else args.get("outputs", weight.shape[0])
    return bool(width % (2 * PANEL) == 0) and "activation" not in args


def _is_residual(x: Any, residual: Any, **_: Any) -> bool:
    return bool(getattr(residual, "shape", None) == x.shape)


FUSIONS = (
    Fusion("linear", _adapted, _has_float_adapters),
    *(Fusion(op, partial(_activated, op), _is_activation) for op in MATMULS),
    *(Fusion(op, partial(_gated, op), _has_whole_panels) for op in MATMULS),
    *(Fusion(op, partial(_added, op), _is_residual) for op in ("rms_norm", "layer_norm")),
)
