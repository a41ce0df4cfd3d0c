"""Measurements of a device: the most that it can do, and where a step's time goes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Peaks:
    """Measured limits, against which benchmarks are read. A multiply-add is two operations."""

    read_bytes_per_second: float
    ops_per_second: float


class Span(NamedTuple):
    """One piece of work in a profile. Times are nanoseconds of `time.monotonic_ns`."""

    name: str
    track: str
    """Where it ran: "steps", "ops", a stream."""
    start: int
    duration: int


def start_torch_profile() -> Callable[[], list[Span]]:
    """The default `Device.profile`: what torch's profiler sees of the host and of its devices."""
    from torch import profiler

    running = profiler.profile()
    running.start()
    started = time.monotonic_ns()
    with profiler.record_function("start"):  # It ties torch's clock to ours.
        pass

    def stop() -> list[Span]:
        running.stop()
        events = [event for event in running.events() or () if event.cpu_parent is None]
        mark = next(event for event in events if event.name == "start")
        return [
            Span(
                event.name,
                "ops" if event.device_type.name == "CPU" else "device",
                started + int(1000 * (event.time_range.start - mark.time_range.start)),
                int(1000 * event.time_range.elapsed_us()),
            )
            for event in events
            if event is not mark
        ]

    return stop
