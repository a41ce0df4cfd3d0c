"""Sixteen requests that share a 1,024-token prefix and arrive together should compute it once.

The server's own count of cached tokens is checked against the clock.
"""

from argparse import Namespace
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from engine_bench.metrics import duration
from engine_bench.workloads import BenchRequest

_COUNT, _PREFIX, _OWN = 16, 1024, 16
_DISTINCT = _PREFIX + _COUNT * _OWN


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    prompts = Prompts(args.model)
    computed, ratios = [], []
    with serve_ours(settings) as server:
        ask(server, prompts.requests(1, 256, 1))
        for _ in range(args.rounds):
            prefix = prompts.tokens(_PREFIX)
            requests = [BenchRequest(prefix + prompts.tokens(_OWN), 1) for _ in range(_COUNT)]
            timings = ask(server, requests, may_share=True)
            computed.append(sum(each.prompt_tokens - each.cached_tokens for each in timings))
            ratios.append(
                duration(timings) / duration(ask(server, prompts.requests(1, _DISTINCT, 1)))
            )
    yield Check(
        f"{_COUNT} requests that share {_PREFIX:,} tokens and arrive together",
        f"{max(computed):,} of {_COUNT * (_PREFIX + _OWN):,} tokens computed, in "
        f"{median(ratios):.2f}x the time of one prompt of {_DISTINCT:,}",
        f"{_DISTINCT:,} tokens, under 1.5x",
        max(computed) <= _DISTINCT and median(ratios) < 1.5,
        {"computed_tokens": computed, "time_ratios": ratios},
    )


if __name__ == "__main__":
    run_checks("shared_prefix", __doc__, measure, rounds=3)
