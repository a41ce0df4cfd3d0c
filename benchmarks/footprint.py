"""A server's peak resident memory, loading included, and the CPU that it uses when idle."""

import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.harness import options
from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from engine.discovery import build_config, load_plugins
from engine.plugin import EngineError
from engine_bench.child import call_in_child
from engine_bench.limit import find_capacity

_COUNT, _PROMPT, _REPLY = 16, 128, 128
_SPARE_BYTES = 450_000_000
_IDLE_SECONDS = 5


def _idle_check(process: psutil.Process) -> Check:
    time.sleep(0.5)
    before = sum(process.cpu_times()[:2])
    time.sleep(_IDLE_SECONDS)
    busy = (sum(process.cpu_times()[:2]) - before) / _IDLE_SECONDS
    # The system counts CPU time in ticks of 10 ms, and one may fall on any short wake-up.
    return Check(
        "CPU when idle", f"{busy:.1%} of a core", "under 0.3%", busy < 0.003, {"cpu": busy}
    )


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    capacity = call_in_child(find_capacity, build_config(load_plugins(), settings))
    prompts = Prompts(args.model)
    with serve_ours(settings) as server:
        # Each round's KV is in use afterwards too: it stays in the prefix cache.
        for _ in range(args.rounds):
            ask(server, prompts.requests(_COUNT, _PROMPT, _REPLY))
        peak = server.peak_memory()
        # Idling is the same for every width.
        first = settings == options.settings(args, args.widths[0])
        idle = [_idle_check(psutil.Process(server.pid))] if first else []
    if peak is None:
        raise EngineError("This system does not report a process's peak memory.")

    blocks = args.rounds * _COUNT * -(-(_PROMPT + _REPLY) // capacity.block_size)
    weights, kv = capacity.weight_bytes, blocks * capacity.block_bytes
    rest = peak - weights - kv
    yield Check(
        f"Peak resident memory, after {args.rounds * _COUNT} requests",
        f"{peak / 1e6:,.0f} MB: weights {weights / 1e6:,.0f}, KV {kv / 1e6:,.0f}, "
        f"the rest {rest / 1e6:,.0f}",
        f"the rest at most {_SPARE_BYTES / 1e6:.0f}",
        rest <= _SPARE_BYTES,
        {"peak_bytes": peak, "weight_bytes": weights, "kv_bytes": kv},
    )
    yield from idle


if __name__ == "__main__":
    run_checks("footprint", __doc__, measure, rounds=1, widths="bf16,int8,int4")
