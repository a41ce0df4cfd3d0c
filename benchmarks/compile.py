"""`--compile`: decoding against eager, and a warm start against a plain one.

The code is kept in the usual cache. A first run compiles it, which takes a minute or two more.
"""

import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.harness.checks import Check, run_checks
from engine import LLM, SamplingParams
from engine.plugin import Device
from engine_bench.launch import launch_engine
from engine_cpu.platform import CpuPlatform
from engine_cpu.worker import CpuWorker

_STEPS = 16
_SMALL = {"max_model_len": 256, "kv_cache_memory_bytes": 128 << 20}


class _Reference(Device):
    """Hardware that has a compiler, and no kernels yet."""

    def free_memory(self) -> int:
        return 1 << 40


def _step_seconds(engines: list[LLM], batch: int, rounds: int) -> list[float]:
    """For each engine, taking turns: the median time of a step of short, decoding sequences."""
    params = SamplingParams(temperature=0, max_tokens=_STEPS, ignore_eos=True)
    prompts: list[Any] = [{"prompt_token_ids": [100 + index]} for index in range(batch)]
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(rounds):
        for llm, own in zip(engines, times, strict=True):
            start = time.perf_counter()
            llm.generate(prompts, params)
            own.append((time.perf_counter() - start) / _STEPS)
    return list(map(median, times))


def _decoding(what: str, baseline: float, seconds: float) -> Check:
    return Check(
        what,
        f"{baseline / seconds:.2f}x the speed: {seconds * 1e3:.1f} against {baseline * 1e3:.1f} ms",
        "faster",
        seconds < baseline,
        {"baseline_seconds": baseline, "seconds": seconds},
    )


def _ready_seconds(settings: Mapping[str, object]) -> float:
    with launch_engine(settings) as server:
        return time.perf_counter() - server.launched


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    plain: dict[str, Any] = _SMALL | settings
    compiled: dict[str, Any] = plain | {"compile": True}
    with ExitStack() as stack:
        stack.enter_context(patch.object(CpuPlatform, "open", lambda *_: _Reference()))
        # The CPU's worker starts with one torch thread, and code is compiled for that number.
        stack.enter_context(patch.object(CpuWorker, "_loading", nullcontext))
        both: tuple[dict[str, Any], ...] = (plain, compiled | {"compile_sizes": [1]})
        engines = [stack.enter_context(LLM(**each)) for each in both]
        for batch, code in ((1, "`--compile-sizes 1`"), (4, "code for any size")):
            what = f"Compiled against eager decoding on reference ops, batch {batch}, {code}"
            yield _decoding(what, *_step_seconds(engines, batch, args.rounds))
    with LLM(**plain) as replayed, LLM(**compiled) as llm:
        what = "The CPU's default, its replay, against `--compile`, batch 1"
        yield _decoding(what, *_step_seconds([llm, replayed], 1, args.rounds))
    without, warm = _ready_seconds(plain), _ready_seconds(compiled)
    yield Check(
        "A warm start with `--compile`, against one without",
        f"{warm - without:+.1f} s: {warm:.1f} against {without:.1f} s",
        "at most 10 s more",
        warm - without <= 10,
        {"warm_seconds": warm, "plain_seconds": without},
    )


if __name__ == "__main__":
    run_checks("compile", __doc__, measure, rounds=3, widths="bf16")
