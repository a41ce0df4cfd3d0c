"""Finding a pattern of calls in a recording, and putting one call in its place."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from engine.plugin.attention import Attention
from engine.plugin.communicator import Communicator
from engine.plugin.ops import COMPOSITES, PRIMITIVES, Ops
from engine.plugin.recording import Call, Recording, Value

_RESULTS = {"write_kv": 0} | dict.fromkeys(
    ("top_k", "route", "add_rms_norm", "add_rms_norm_linear", "all_reduce_add_rms_norm"), 2
)


@dataclass(frozen=True)
class Fusion:
    """A pass that calls `op` wherever the calls of `definition` stand in order, and nothing else
    reads the values between them. It returns the new recording and how often it fired."""

    op: str
    definition: Callable[..., Any]
    """A function of `Ops` and parameters, which it may only pass on, by position. They become the
    new call's arguments, except for those whose names begin with an underscore."""
    accepts: Callable[..., bool] | None = None
    """Given all of the parameters by name, says whether `op` can take them."""
    expanded: Collection[str] = ()
    """The composites in `definition` that stand for their own definitions."""

    def __call__(self, recording: Recording) -> tuple[Recording, int]:
        parameters, pattern, results = self._pattern()
        calls, readers, count, start = list(recording.calls), readers_of(recording.calls), 0, 0
        while start < len(calls):
            matched, bound = _match(pattern, calls, start)
            if matched:
                outputs = tuple(bound[result] for result in results)
                hidden = [v for call in matched for v in call.outputs if v not in outputs]
                args = {each.name: bound[each] for each in parameters}
                private = _is_private(hidden, matched, readers, recording)
                if private and (self.accepts is None or self.accepts(**args)):
                    passed = {name: arg for name, arg in args.items() if not name.startswith("_")}
                    calls[calls.index(matched[-1])] = Call(self.op, passed, outputs)
                    calls, count = [call for call in calls if call not in matched], count + 1
                    continue
            start += 1
        return replace(recording, calls=tuple(calls)), count

    def _pattern(self) -> tuple[list["_Unknown"], list[Call], tuple["_Unknown", ...]]:
        """The definition's parameters, calls and results."""
        parameters = [_Unknown(name) for name in _parameters(self.definition)]
        pattern: list[Call] = []

        def note(op: str, *args: Any) -> Any:
            made: Any = tuple(_Unknown() for _ in range(_RESULTS.get(op, 1)))
            pattern.append(
                Call(op, dict(zip(_parameters(getattr(Ops, op)), args, strict=True)), made)
            )
            return made[0] if len(made) == 1 else made

        listener = Ops(torch.float32, torch.device("meta"))
        for op in set(PRIMITIVES + COMPOSITES).difference(self.expanded):
            setattr(listener, op, partial(note, op))
        results = self.definition(listener, *parameters)
        return parameters, pattern, results if isinstance(results, tuple) else (results,)


def is_stateful(call: Call) -> bool:
    """Such calls keep their order."""
    return any(isinstance(each, Attention | Communicator) for each in call.args.values())


def readers_of(calls: Iterable[Call]) -> Mapping[Value, list[Call]]:
    readers: dict[Value, list[Call]] = {}
    for call in calls:
        for value in call.inputs():
            readers.setdefault(value, []).append(call)
    return readers


@dataclass(frozen=True, eq=False)
class _Unknown:
    """A parameter of a definition, or a result inside it."""

    name: str = ""


_Bound = dict[_Unknown, Any]


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def _match(pattern: Sequence[Call], calls: Sequence[Call], start: int) -> tuple[list[Call], _Bound]:
    """Find the pattern from `start` on, such that all of it can move to its last call's place."""
    matched: list[Call] = []
    bound: _Bound = {}
    made: set[Value] = set()
    for place in range(start, len(calls)):
        call = calls[place]
        if (more := _unify(pattern[len(matched)], call, bound)) is not None:
            matched.append(call)
            made.update(call.outputs)
            bound = more
            if len(matched) == len(pattern):
                return matched, bound
        elif (
            not matched
            or not made.isdisjoint(call.inputs())
            or (is_stateful(call) and any(map(is_stateful, matched)))
        ):
            break
    return [], {}


def _unify(wanted: Call, call: Call, bound: _Bound) -> _Bound | None:
    if wanted.op != call.op:
        return None

    def pairs() -> Iterator[tuple[Any, Any]]:
        yield from ((each, call.args[name]) for name, each in wanted.args.items())
        yield from zip(wanted.outputs, call.outputs, strict=True)

    bound = dict(bound)
    for expected, found in pairs():
        if isinstance(expected, _Unknown):
            expected = bound.setdefault(expected, found)
        if expected is not found and not (
            isinstance(found, str | int | float) and expected == found
        ):
            return None
    return bound


def _is_private(
    values: Collection[Value],
    calls: Collection[Call],
    readers: Mapping[Value, list[Call]],
    recording: Recording,
) -> bool:
    return all(
        value not in recording.outputs and all(each in calls for each in readers.get(value, ()))
        for value in values
    )
