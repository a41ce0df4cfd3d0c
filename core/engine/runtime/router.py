"""Copies of a model behind one door. Each has its own scheduler, cache and thread."""

import threading
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeVar

from engine.runtime.loop import EngineThread
from engine.runtime.request import Notify, Request
from engine.runtime.stats import EngineStats, joint_stats

T = TypeVar("T")

# For the sake of a cached prefix, a copy may be this much busier than the idlest.
_EXTRA_SEQUENCES = 2
_EXTRA_SHARE = 0.25


class Router:
    """Its methods may be called from any thread."""

    def __init__(self, engines: Sequence[EngineThread]) -> None:
        self._engines = engines
        self._choosing = threading.Lock()

    def submit(self, requests: list[Request], notify: Notify, group: object = None) -> None:
        """Together they get one request's share of the engine, which they share with any others
        that are submitted with the same `group`."""
        group = object() if group is None else group
        for request in requests:
            for choice in request.choices:
                choice.seq.group = group
        if len(self._engines) == 1:
            return self._engines[0].submit(requests, notify)
        with self._choosing:
            alive = [each for each in self._engines if each.stopped is None] or self._engines
            engines = [each for each in alive if each.ready] or alive
            loads = {engine: engine.load for engine in engines}
            shares: dict[EngineThread, list[Request]] = {}
            for request in requests:
                engine = _choose(request, loads)
                loads[engine] += len(request.choices)
                shares.setdefault(engine, []).append(request)
            for engine, share in shares.items():
                engine.submit(share, notify)

    def abort(self, requests: list[Request]) -> None:
        for engine in self._engines:
            engine.abort(requests)

    def everywhere(self, action: Callable[[EngineThread], T]) -> list[T]:
        """Have each copy's thread do something between two steps, and wait for them all."""
        futures = [engine.between_steps(action) for engine in self._engines]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise errors[0]
        return [future.result() for future in futures]

    @property
    def asleep(self) -> bool:
        return any(engine.asleep for engine in self._engines)

    def stats(self) -> EngineStats:
        return reduce(joint_stats, (engine.stats() for engine in self._engines))

    def close(self) -> None:
        for engine in self._engines:
            engine.stop()
        for engine in self._engines:
            engine.join()


def _choose(request: Request, loads: dict[EngineThread, int]) -> EngineThread:
    """Of the copies that are not much busier than any other, the one with most of the prompt."""
    least, seq = min(loads.values()), request.choices[0].seq
    most = least + max(_EXTRA_SEQUENCES, least * _EXTRA_SHARE)
    free = [engine for engine, load in loads.items() if load <= most]
    return max(free, key=lambda engine: (engine.scheduler.cached_length(seq), -loads[engine]))
