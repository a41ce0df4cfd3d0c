"""Core's passes. A fusion's pattern is read from its composite's definition in `Ops`."""

from dataclasses import replace
from typing import Any

from engine.graph.compile.calls import decompose, rewrite
from engine.graph.fuse import is_stateful
from engine.plugin import COMPOSITES, Call, Compiler, Fusion, Ops, Pass, Recording, Value

FUSIONS = (
    *("all_reduce_add_rms_norm", "add_rms_norm_linear", "add_rms_norm"),
    *("gated_act_linear", "rms_norm_rope", "rope_write_kv"),
)
"""Where two overlap, the earlier one wins."""


def optimise(
    recording: Recording, ops: Ops, compiler: Compiler
) -> tuple[Recording, dict[str, int]]:
    """Leave only primitives and the device's own ops. Also says how often each pass fired."""
    kept = ops.native() - compiler.inlined
    # Fused ops are first taken apart, so that it does not matter how a model was written.
    recording = decompose(recording, ops, set(COMPOSITES).difference(FUSIONS))
    fusions = (fusion(op) for op in FUSIONS if op in kept)
    fired: dict[str, int] = {}
    for each in (remove_no_ops, *compiler.passes(), *fusions):
        recording, count = each(recording)
        if count:
            fired[each.__name__] = fired.get(each.__name__, 0) + count
    return decompose(recording, ops, kept), fired


def remove_no_ops(recording: Recording) -> tuple[Recording, int]:
    """Drop the calls that return their input, and those whose results nothing needs."""

    def rule(call: Call) -> Recording | None:
        return Recording({}, (), tuple(call.inputs())) if _is_identity(call) else None

    shorter = rewrite(recording, rule)
    needed, calls = set(shorter.outputs), []
    for call in reversed(shorter.calls):
        if is_stateful(call) or not call.outputs or not needed.isdisjoint(call.outputs):
            needed.update(call.inputs())
            calls.append(call)
    return replace(shorter, calls=tuple(reversed(calls))), len(recording.calls) - len(calls)


def _is_identity(call: Call) -> bool:
    inputs = list(call.inputs())
    if len(inputs) != 1 or [(v.shape, v.dtype) for v in call.outputs] != [
        (inputs[0].shape, inputs[0].dtype)
    ]:
        return False
    if call.op == "binary":
        kind, number = call.args["kind"], call.args["b"]
        neutral = {"mul": 1, "div": 1, "add": 0, "sub": 0}.get(kind)
        return isinstance(number, int | float) and number == neutral
    return call.op in ("cast", "reshape", "narrow", "concat") or call.op.startswith(
        ("aten.reshape.", "aten.slice.", "aten.expand.", "aten.alias.", "aten.detach.")
    )


def fusion(op: str) -> Pass:
    """The pass that calls the composite `op` wherever its definition's calls stand in order."""

    def fuse(recording: Recording) -> tuple[Recording, int]:
        return Fusion(op, getattr(Ops, op), _fits, FUSIONS)(recording)

    fuse.__name__ = op
    return fuse


def _fits(**args: Any) -> bool:
    """An addition also takes a number or broadcasts a bias, but a residual is as large as x."""
    if "residual" not in args:
        return True
    x, residual = args["x"], args["residual"]
    return isinstance(x, Value) and isinstance(residual, Value) and x.shape == residual.shape
