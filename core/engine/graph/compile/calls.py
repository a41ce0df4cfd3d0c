"""The form in which a model is rewritten and split: a `Recording` with sizes that may vary."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from engine.plugin import COMPOSITES, Call, Ops, Recording, Step, Value
from engine.plugin import record as record_step


class Size(str):
    """A Python expression in `tokens` and `logit_rows`, where a shape or a call has an integer."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def record(function: Callable[[Ops], Any], ops: Ops, keep: Collection[str]) -> Recording:
    """Record a function that brings its own `Value`s."""
    return record_step(Step(function, {}, {}, torch.empty(0, device="meta")), ops, keep)


def arguments(call: Call) -> Iterator[Any]:
    for argument in call.args.values():
        yield from argument if isinstance(argument, list | tuple) else [argument]


def torch_op(call: Call) -> Any:
    """The torch op that it calls, or None if it calls a method of `Ops`."""
    if "." not in call.op:
        return None
    namespace, name, overload = call.op.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def rewrite(recording: Recording, rule: Callable[[Call], Recording | None]) -> Recording:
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


def decompose(recording: Recording, ops: Ops, keep: Collection[str]) -> Recording:
    """Break up the composites that are not in `keep`."""

    def rule(call: Call) -> Recording | None:
        if call.op in keep or call.op not in COMPOSITES:
            return None
        return record(lambda recorder: getattr(recorder, call.op)(**call.args), ops, keep)

    return rewrite(recording, rule)
