"""Throughput over HTTP with 1,000 requests queued, against 100."""

from argparse import Namespace
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from engine_bench.metrics import duration
from engine_bench.serving import allow_many_connections

_RUNNING = 20  # It divides both counts, so that their steps are equally full.
_PROMPT, _REPLY = 8, 16


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    allow_many_connections()
    prompts = Prompts(args.model)
    speeds: dict[int, list[float]] = {100: [], 1000: []}
    with serve_ours({"max_num_seqs": _RUNNING, **settings}) as server:
        ask(server, prompts.requests(_RUNNING, _PROMPT, _REPLY))
        for count in (100, 1000, 100) * args.rounds:
            timings = ask(server, prompts.requests(count, _PROMPT, _REPLY))
            speeds[count].append(count * _REPLY / duration(timings))
    few, many = median(speeds[100]), median(speeds[1000])
    yield Check(
        "Throughput with 1,000 requests queued, against 100",
        f"{many / few:.2f}x: {many:,.0f} against {few:,.0f} tokens/s",
        "at least 0.95x",
        many / few >= 0.95,
        {"ratio": many / few, "with_100": speeds[100], "with_1000": speeds[1000]},
    )


if __name__ == "__main__":
    run_checks("long_queue", __doc__, measure, rounds=2)
