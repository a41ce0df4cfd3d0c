"""Two workers of one core each against one worker of two, with the server on the same cores."""

from argparse import Namespace
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, keep_to_two_cores, serve_ours
from benchmarks.harness.rows import ROWS

_CASES = (("tensor", ROWS["decode"], 0.80), ("data", ROWS["batch"], 0.85))


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    cores = keep_to_two_cores()
    prompts = Prompts(args.model)
    with serve_ours(settings | {"cpu_bind": "{},{}".format(*cores)}) as single:
        for way, row, target in _CASES:
            two = {f"{way}_parallel_size": 2, "cpu_bind": "{}|{}".format(*cores)}
            with serve_ours(settings | two) as parallel:
                servers = single, parallel
                speeds: tuple[list[float], ...] = ([], [])
                for server in servers:
                    ask(server, prompts.requests(row.requests, row.prompt, 8))
                for _ in range(args.rounds):
                    for server, found in zip(servers, speeds, strict=True):
                        requests = prompts.requests(row.requests, row.prompt, row.reply)
                        found.append(row.speed(server, requests))
            one, both = map(median, speeds)
            yield Check(
                f"{row.title}: {way} parallel on two cores, against one worker",
                f"{both / one:.0%}: {both:,.0f} of {one:,.0f} tokens/s",
                f"at least {target:.0%}",
                both / one >= target,
                {"kept": both / one, "one_worker": speeds[0], "two_workers": speeds[1]},
            )


if __name__ == "__main__":
    run_checks("parallel", __doc__, measure, rounds=3, widths="bf16")
