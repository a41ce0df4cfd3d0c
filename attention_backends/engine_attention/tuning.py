"""Choosing a kernel's tiles by timing them on the device, once."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from typing import Any, Protocol, TypeVar

import torch

from engine.plugin import Device, TuningFile

T = TypeVar("T")

logger = logging.getLogger("engine")

_VERSION = 1
_REPEATS = 9
_CLEARING_BYTES = 2**28  # More than any GPU's last cache holds.
_WORTH_A_CHANGE = 0.99  # Within this of the default's time, a gain is noise.


class Stopwatch(Protocol):
    def __call__(self, runs: Sequence[Callable[[], object]]) -> list[float]:
        """The seconds that each takes. Infinity for one that the device has no room for."""


class Tuner:
    """Without a stopwatch it takes every default.

    `invariant` asks kernels for results whose bits do not depend on the batch. They must then
    offer only candidates that add up in the same order.
    """

    def __init__(
        self,
        invariant: bool = False,
        stopwatch: Stopwatch | None = None,
        identity: str = "",
        seconds: float = 0,
    ) -> None:
        """`identity` names the device and the software. `seconds` bounds the measuring."""
        self.invariant = invariant
        self._stopwatch, self._identity, self._left = stopwatch, identity, seconds
        self._file = TuningFile("kernels", _VERSION, identity)
        self._stored: dict[str, str] = self._file.read() if stopwatch else {}
        self._chosen: dict[object, Any] = {}
        self._measuring = False
        self._measured = 0
        self._put_off: set[object] = set()
        self._peers: Any = None

    def choose(
        self, key: tuple[object, ...], candidates: Sequence[T], launch: Callable[[T], object]
    ) -> T:
        """The fastest candidate if that is known or may be measured now, and else the first.

        `key` holds the kernel's name and all that its speed depends on. It and the candidates are
        stored by their `repr`. `launch` may be called many times and on other threads, so it must
        change nothing but its own results.
        """
        if key in self._chosen:
            return self._chosen[key]  # type: ignore[no-any-return]
        if self._stopwatch is None or len(candidates) == 1:
            return candidates[0]
        names = [repr(each) for each in candidates]
        entry = f"{key!r} of {hashlib.sha256(repr(names).encode()).hexdigest()[:8]}"
        known = self._stored.get(entry) in names
        # Another worker's file may say otherwise, and only at start-up do they compare.
        if not self._measuring and (self._peers is not None or not known):
            return candidates[0]
        if not known and self._left <= 0:
            self._put_off.add(key)
            if self._peers is None:
                return candidates[0]
        elif not known:
            start = time.monotonic()
            times = self._stopwatch([lambda each=each: launch(each) for each in candidates])
            self._left -= time.monotonic() - start
            logger.debug(
                "tuning %s: %s",
                key,
                [f"{t * 1e6:.1f} {n}" for t, n in zip(times, names, strict=True)],
            )
            times[0] *= _WORTH_A_CHANGE
            self._stored[entry] = names[times.index(min(times))]
            self._measured += 1
        name = names[0] if key in self._put_off else self._stored[entry]
        if self._peers is not None:
            asked = hashlib.sha256(f"{self._identity}: {entry}".encode()).hexdigest()
            name = self._peers.compare_set(f"tuned {asked}", "", name).decode()
        chosen = self._chosen[key] = candidates[names.index(name)]
        return chosen

    def agree_through(self, store: Any) -> None:
        """Choose as the first worker did that has this `torch.distributed.Store`. None waits.

        Candidates round differently, and workers that repeat a computation must get the same bits
        from it: or they would choose different experts, and draw different tokens.
        """
        self._peers = store

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Only in here is anything timed, so no request ever waits for it."""
        self._measuring, before = True, self._measured
        try:
            yield
        finally:
            self._measuring = False
            if self._measured > before:
                # Another server may have added to it.
                self._file.write(self._file.read() | self._stored)

    def describe(self) -> str:
        """For the start-up log."""
        tuned = len(self._chosen.keys() - self._put_off)
        text = f"{tuned} kernels tuned, {self._measured} of them at this start"
        return text + (f", {len(self._put_off)} left for the next" if self._put_off else "")


def tuner_of(device: Device) -> Tuner:
    """A GPU's own, and for any other device one that takes the defaults."""
    tuner = getattr(device, "tuner", None)
    return tuner if isinstance(tuner, Tuner) else Tuner()


def time_on_device(device: torch.device, runs: Sequence[Callable[[], object]]) -> list[float]:
    """A `Stopwatch`. Each run starts with the device's cache cold, as it does in a step."""
    from triton.runtime.errors import OutOfResources

    runtime: Any = torch.get_device_module(device.type)

    def fits(run: Callable[[], object]) -> bool:
        runtime.set_device(device.index)
        try:
            run()
        except OutOfResources:
            return False
        except Exception as error:  # A compiler fails in many ways.
            if run is runs[0]:
                raise
            logger.warning("A kernel's tile is left out of the timing: %.300r", error)
            return False
        return True

    runtime.synchronize()
    # A first run compiles, and the compiler lets other threads go on.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        usable = list(pool.map(fits, runs))
    runtime.synchronize()
    # Reading it takes long enough for the host to queue the run behind it.
    clearing = torch.zeros(_CLEARING_BYTES // 4, device=device)
    events: list[list[tuple[Any, Any]]] = [[] for _ in runs]
    for _ in range(_REPEATS):  # By turns, since clocks drift as the device warms.
        for run, fit, pairs in zip(runs, usable, events, strict=True):
            if fit:
                start, end = (runtime.Event(enable_timing=True) for _ in range(2))
                clearing.sum()
                clearing.sum()
                start.record()
                run()
                end.record()
                pairs.append((start, end))
    runtime.synchronize()
    return [median(a.elapsed_time(b) for a, b in e) / 1e3 if e else float("inf") for e in events]
