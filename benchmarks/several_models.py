"""Two models behind one port: what they keep of their speed when both are busy, and a load."""

import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import httpx

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask
from engine_bench.launch import launch_engine

_NAMES = ("first", "second")
_REPLY = 192


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    prompts, shared = Prompts(args.model), dict(settings)
    model = shared.pop("model")
    models = {name: {"model": model} for name in _NAMES}
    in_turn, at_once, loads = list[float](), list[float](), list[float]()
    with launch_engine(shared | {"models": models}) as server:

        def speed(threads: int, tokens: int = _REPLY) -> float:
            work = [(name, prompts.requests(1, 8, tokens)) for name in _NAMES]
            began = time.perf_counter()
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda each: ask(server, each[1], model=each[0]), work))
            return len(_NAMES) * tokens / (time.perf_counter() - began)

        def keep(seconds: int) -> float:
            body, began = {"model": _NAMES[0], "keep_alive": seconds}, time.perf_counter()
            url = f"{server.address.url}/api/generate"
            httpx.post(url, json=body, timeout=None, trust_env=False).raise_for_status()
            return time.perf_counter() - began

        speed(1, 16)
        for _ in range(args.rounds):
            in_turn.append(speed(1))
            at_once.append(speed(2))
        for _ in range(args.rounds):
            keep(0)
            loads.append(keep(-1))
    kept = median(at_once) / median(in_turn)
    yield Check(
        "Two models decoding at once, against one after the other",
        f"keep {kept:.0%}: {median(at_once):,.0f} of {median(in_turn):,.0f} tokens/s",
        "at least 85%",
        kept >= 0.85,
        {"kept": kept, "in_turn": in_turn, "at_once": at_once},
    )
    yield Check(
        "Unloading one of several models and loading it again",
        f"{median(loads):.1f} s",
        "at most 5 s",
        median(loads) <= 5,
        {"seconds": loads},
    )


if __name__ == "__main__":
    run_checks("several_models", __doc__, measure, rounds=3)
