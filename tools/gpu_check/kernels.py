"""What ran on the device and when, from torch's profiler."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from engine.plugin import Span

_HOST_GAP_NS = 10_000  # Kernels that are already queued follow each other sooner than this.
_LISTED = 24


@contextmanager
def device_spans() -> Iterator[list[Span]]:
    """The list is filled at the end, with kernels and copies. It stays empty without a GPU.

    Unlike `Device.profile`, it leaves out the host's ops: noting them would hold the GPU up.
    """
    spans: list[Span] = []
    if not torch.accelerator.is_available():
        yield spans
        return
    torch.accelerator.synchronize()
    with profile(activities=supported_activities() - {ProfilerActivity.CPU}) as session:
        yield spans
        torch.accelerator.synchronize()
    for event in session.profiler.kineto_results.events():
        if event.device_type().name != "CPU":
            spans.append(Span(event.name(), "device", event.start_ns(), event.duration_ns()))


def idleness(spans: list[Span]) -> dict[str, float]:
    """The share of the time in which nothing ran, and the share spent in long gaps."""
    ordered = sorted(spans, key=lambda span: span.start)
    end, gaps = ordered[0].start, []
    for span in ordered:
        gaps.append(max(span.start - end, 0))
        end = max(end, span.start + span.duration)
    whole = end - ordered[0].start
    long = sum(gap for gap in gaps if gap > _HOST_GAP_NS)
    return {"idle_share": sum(gaps) / whole, "host_wait_share": long / whole}


def summary(spans: list[Span], steps: int) -> dict[str, Any]:
    """For one of `steps` like steps: its launches, and the kernels that took longest in all."""
    counts, times = Counter(span.name for span in spans), Counter[str]()
    for span in spans:
        times[span.name] += span.duration
    top = [
        {"name": name[:120], "count": counts[name] / steps, "microseconds": total / steps / 1000}
        for name, total in times.most_common(_LISTED)
    ]
    busy = times.total() / steps / 1000
    return {"launches": len(spans) / steps, "microseconds": busy, **idleness(spans), "kernels": top}
