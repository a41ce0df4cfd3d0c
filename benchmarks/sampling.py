"""What sampling and streaming each cost, against greedy and unstreamed, over HTTP."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from engine_bench.metrics import duration

_LOADS = {"one stream": (1, 192), "16 streams": (16, 64)}  # requests, and tokens in a reply
_TITLES = {"sampled": "Sampling at temperature 0.8, top-p 0.95", "streamed": "Streaming"}


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    prompts, ways = Prompts(args.model), ["greedy", *_TITLES]
    with serve_ours(settings) as server:

        def speed(way: str, count: int, reply: int) -> float:
            requests = prompts.requests(count, 16, reply)
            if way == "sampled":
                requests = [replace(each, temperature=0.8, top_p=0.95) for each in requests]
            return count * reply / duration(ask(server, requests, stream=way == "streamed"))

        for load, (count, reply) in _LOADS.items():
            speed("sampled", count, reply // 4)
            speeds: dict[str, list[float]] = {way: [] for way in ways}
            for turn in range(args.rounds):
                for way in ways[turn % 3 :] + ways[: turn % 3]:
                    speeds[way].append(speed(way, count, reply))
            for way, title in _TITLES.items():
                cost = 1 - median(a / b for a, b in zip(speeds[way], speeds["greedy"], strict=True))
                text = f"costs {cost:.1%} of {median(speeds['greedy']):,.0f} tokens/s"
                figures = {"cost": cost, "greedy": speeds["greedy"], way: speeds[way]}
                yield Check(f"{title}, {load}", text, "under 5%", cost < 0.05, figures)


if __name__ == "__main__":
    run_checks("sampling", __doc__, measure, rounds=9)
