"""Finding a pattern of calls in a recording, and putting one call in its place."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from engine.graph.record import parameters_of
from engine.plugin.fusion import Fusion
from engine.plugin.ops import Ops
from engine.plugin.recording import Call, Recording

_RESULTS = {"write_kv": 0} | dict.fromkeys(
    ("top_k", "route", "add_rms_norm", "add_rms_norm_linear", "all_reduce_add_rms_norm"), 2
)
_OTHERS = "**"  # In a pattern's call: the arguments that it does not name.


def fuse(
    recording: Recording, fusions: Iterable[Fusion], accepts: Callable[[Call], bool] | None = None
) -> Recording:
    """Apply each fusion in turn, so where two overlap the earlier one wins. A new call is made
    only if `accepts` allows it."""
    for fusion in fusions:
        recording, _ = apply_fusion(fusion, recording, accepts)
    return recording


def apply_fusion(
    fusion: Fusion, recording: Recording, accepts: Callable[[Call], bool] | None = None
) -> tuple[Recording, int]:
    """Also says in how many places."""
    pattern, calls, count, start = _pattern_of(fusion), list(recording.calls), 0, 0
    while start < len(calls):
        first = calls[start]
        if first.op == pattern.calls[0].op and (match := _match(pattern, recording, calls[start:])):
            fused = _fused(fusion, pattern, match.bound)
            if (
                fused
                and _hides_nothing(fused, match.calls, recording)
                and (accepts is None or accepts(fused))
            ):
                calls[calls.index(match.place)] = fused
                calls, count = [call for call in calls if call not in match.calls], count + 1
                if match.place is not first:
                    continue  # Another call has moved up to `start`.
        start += 1
    return replace(recording, calls=tuple(calls)) if count else recording, count


@dataclass(frozen=True, eq=False)
class _Unknown:
    """A parameter of a definition, or a result inside it."""


_Bound = dict[_Unknown, Any]


@dataclass(frozen=True)
class _Pattern:
    parameters: dict[str, _Unknown]
    calls: list[Call]
    results: tuple[_Unknown, ...]


@dataclass(frozen=True)
class _Match:
    calls: list[Call]
    bound: _Bound
    place: Call
    """The one of them whose place they can all take: the first, or else the last."""


class _Listener:
    """Stands for `Ops` while a definition runs."""

    def __init__(self, expanded: Collection[str]) -> None:
        self.calls: list[Call] = []
        self._expanded = expanded

    def __getattr__(self, op: str) -> Any:
        return partial(getattr(Ops, op), self) if op in self._expanded else partial(self._note, op)

    def _note(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        defaults = parameters_of(op)
        named = dict(zip(defaults, args, strict=False)) | kwargs
        made: Any = tuple(_Unknown() for _ in range(_RESULTS.get(op, 1)))
        self.calls.append(Call(op, named if _OTHERS in named else defaults | named, made))
        return made[0] if len(made) == 1 else made


@lru_cache(maxsize=256)
def _pattern_of(fusion: Fusion) -> _Pattern:
    _ops, *declared = inspect.signature(fusion.definition).parameters.values()
    parameters = {_OTHERS if p.kind is p.VAR_KEYWORD else p.name: _Unknown() for p in declared}
    listener = _Listener(fusion.expanded)
    results = fusion.definition(listener, **parameters)
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    return _Pattern(parameters, listener.calls, results)


def _match(pattern: _Pattern, recording: Recording, calls: Sequence[Call]) -> _Match | None:
    """Find the pattern from the first of `calls` on."""
    matched: list[Call] = []
    skipped: list[Call] = []
    bound: _Bound = {}
    readers: set[Call] = set()  # Those still to come, of what has been matched.
    can_rise = can_sink = True
    for call in calls:
        readers.discard(call)
        if (more := _unify(pattern.calls[len(matched)], call, bound)) is None:
            skipped.append(call)
            can_sink = can_sink and not _must_follow(call, matched)
        else:
            matched.append(call)
            bound, can_rise = more, can_rise and not _must_follow(call, skipped)
            readers.update(each for value in call.outputs for each in recording.readers(value))
        if not matched or not (can_rise or can_sink):
            break
        if len(matched) == len(pattern.calls):
            return _Match(matched, bound, matched[0] if can_rise else call)
        if not can_sink and not readers:
            break
    return None


def _must_follow(call: Call, earlier: Sequence[Call]) -> bool:
    inputs, stateful = set(call.inputs()), call.stateful
    return any(not inputs.isdisjoint(e.outputs) or (stateful and e.stateful) for e in earlier)


def _unify(wanted: Call, call: Call, bound: _Bound) -> _Bound | None:
    if wanted.op != call.op or len(wanted.outputs) != len(call.outputs):
        return None
    args = {name: arg for name, arg in call.args.items() if name in wanted.args}
    others = {name: arg for name, arg in call.args.items() if name not in wanted.args}
    if others or _OTHERS in wanted.args:
        args[_OTHERS] = others
    if args.keys() != wanted.args.keys():
        return None
    bound = dict(bound)
    for expected, found in _pairs(
        [*map(wanted.args.get, args), *wanted.outputs], [*args.values(), *call.outputs]
    ):
        if isinstance(expected, _Unknown):
            expected = bound.setdefault(expected, found)
        plain = isinstance(found, str | int | float | tuple)
        if expected is not found and not (plain and expected == found):
            return None
    return bound


def _pairs(expected: Any, found: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for pair in zip(expected, found, strict=True):
            yield from _pairs(*pair)
    else:
        yield expected, found


def _fused(fusion: Fusion, pattern: _Pattern, bound: _Bound) -> Call | None:
    args = {name: bound[unknown] for name, unknown in pattern.parameters.items()}
    others = args.pop(_OTHERS, {})
    if not args.keys().isdisjoint(others):  # The call has been through this fusion already.
        return None
    if fusion.accepts and not fusion.accepts(**others, **args):
        return None
    passed = {name: arg for name, arg in args.items() if not name.startswith("_")}
    return Call(fusion.op, others | passed, tuple(bound[each] for each in pattern.results))


def _hides_nothing(fused: Call, matched: Sequence[Call], recording: Recording) -> bool:
    """No value that the fused call does not give is needed, and it reads none of its own."""
    made = {value for call in matched for value in call.outputs}
    return made.isdisjoint(fused.inputs()) and all(
        value not in recording.outputs and set(recording.readers(value)).issubset(matched)
        for value in made.difference(fused.outputs)
    )
