"""Timing a Python library beside our engine, in a process that shares no threads with it."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.harness.checks import Check

TARGET = 1.3


def has_bfloat16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text()


def fair_dtype(ours: str) -> str:
    """Without the CPU's own bfloat16, torch is several times faster in float32."""
    return ours if has_bfloat16() else "float32"


def child_process() -> ProcessPoolExecutor:
    """One that lasts, so that it imports its libraries once."""
    return ProcessPoolExecutor(1, get_context("spawn"))


@contextmanager
def rival() -> Iterator[Callable[..., tuple[float, Any]]]:
    """Gives `timed`, run in that process. Enter it before our engine binds any thread."""
    with child_process() as pool:
        pool.submit(int).result()
        yield lambda work, *arguments: pool.submit(timed, work, *arguments).result()


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = perf_counter()
    result = work(*arguments)
    seconds = perf_counter() - start
    print(f"{work.__name__.strip('_')}: {seconds:.2f} s", file=sys.stderr, flush=True)
    return seconds, result


def speedup(what: str, name: str, ours: list[float], theirs: list[float], **figures: Any) -> Check:
    ratio = median(theirs) / median(ours)
    return Check(
        what,
        f"{median(ours):.2f} s against {median(theirs):.2f} s for {name}: {ratio:.2f}x",
        f"at least {TARGET}x",
        ratio >= TARGET,
        {"our_seconds": ours, "their_seconds": theirs, **figures},
    )
