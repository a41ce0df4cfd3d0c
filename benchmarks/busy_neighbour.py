"""Decode on two cores while another process spins on one of them."""

import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, keep_to_two_cores, serve_ours

_REPLY = 192


@contextmanager
def busy_loop(core: int) -> Iterator[None]:
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    cores = keep_to_two_cores()
    prompts = Prompts(args.model)
    alone, beside = [], {core: list[float]() for core in cores}
    with serve_ours(settings) as server:

        def speed() -> float:
            return _REPLY / ask(server, prompts.requests(1, 8, _REPLY))[0].latency

        ask(server, prompts.requests(1, 8, 16))
        for _ in range(args.rounds):
            alone.append(speed())
            for core in cores:
                with busy_loop(core):
                    beside[core].append(speed())
    worse = min(map(median, beside.values()))
    kept = worse / median(alone)
    yield Check(
        "Decode beside a busy loop on one of two cores",
        f"keeps {kept:.0%}: {worse:,.0f} of {median(alone):,.0f} tokens/s",
        "at least 45%",
        kept >= 0.45,
        {"kept": kept, "alone": alone, "beside_by_core": list(beside.values())},
    )


if __name__ == "__main__":
    run_checks("busy_neighbour", __doc__, measure, rounds=3)
