"""Core's passes. A fusion's pattern is read from its composite's definition in `Ops`."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from engine.graph.fuse import apply_fusion
from engine.graph.record import record_call
from engine.plugin import COMPOSITES, Call, Compiler, Fusion, Ops, Recording, Value

FUSED = (
    *("all_reduce_add_rms_norm", "add_rms_norm_linear", "add_rms_norm"),
    *("gated_act_linear", "rms_norm_rope", "rope_write_kv"),
)
"""Where two overlap, the earlier one wins."""


def optimise(recording: Recording, ops: Ops, compiler: Compiler) -> tuple[Recording, Counter[str]]:
    """Leave only primitives and the device's own ops. Also says how often each pass fired."""
    kept, fired = ops.native() - compiler.inlined, Counter[str]()

    def note(name: str, result: Recording, count: int) -> Recording:
        fired[name] += count
        return result

    for fusion in ops.fusions:  # Those that make one of core's ops are left to core's, below.
        if hasattr(ops, fusion.op) and not hasattr(Ops, fusion.op):
            recording = note(fusion.op, *apply_fusion(fusion, recording))
    # Fused composites are first taken apart, so that it does not matter how a model was written.
    recording = _decompose(recording, ops, set(COMPOSITES).difference(FUSED))
    for each in (remove_no_ops, *compiler.passes()):
        recording = note(each.__name__, *each(recording))
    for op in FUSED:
        if op in kept:
            fusion = Fusion(op, getattr(Ops, op), _fits, FUSED)
            recording = note(op, *apply_fusion(fusion, recording))
    return _decompose(recording, ops, kept), +fired


def remove_no_ops(recording: Recording) -> tuple[Recording, int]:
    """Drop the calls that return their input, and those whose results nothing needs."""

    def rule(call: Call) -> Recording | None:
        return Recording({}, (), tuple(call.inputs())) if _is_identity(call) else None

    shorter = _rewrite(recording, rule)
    needed, calls = set(shorter.outputs), []
    for call in reversed(shorter.calls):
        if call.stateful or not call.outputs or not needed.isdisjoint(call.outputs):
            needed.update(call.inputs())
            calls.append(call)
    return replace(shorter, calls=tuple(reversed(calls))), len(recording.calls) - len(calls)


def _decompose(recording: Recording, ops: Ops, keep: Collection[str]) -> Recording:
    """Break up the composites that are not in `keep`."""

    def rule(call: Call) -> Recording | None:
        if call.op in keep or call.op not in COMPOSITES:
            return None
        return record_call(ops, keep, call.op, **call.args)

    return _rewrite(recording, rule)


def _rewrite(recording: Recording, rule: Callable[[Call], Recording | None]) -> Recording:
    """Replace each call for which `rule` gives other calls, and outputs to stand for its own."""
    calls: list[Call] = []
    aliases: dict[Value, Value] = {}
    for old in recording.calls:
        call = replace(old, args=old.bind(lambda value: aliases.get(value, value)))
        if (new := rule(call)) is None:
            calls.append(call)
        else:
            calls += new.calls
            aliases.update(zip(call.outputs, new.outputs, strict=True))
    outputs = tuple(aliases.get(value, value) for value in recording.outputs)
    return Recording(recording.inputs, tuple(calls), outputs)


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


def _fits(**args: Any) -> bool:
    """An addition also takes a number or broadcasts a bias, but a residual is as large as x."""
    if "residual" not in args:
        return True
    x, residual = args["x"], args["residual"]
    return isinstance(x, Value) and isinstance(residual, Value) and x.shape == residual.shape
