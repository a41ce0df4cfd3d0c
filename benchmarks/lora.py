"""Sixteen requests over three rank-16 adapters and the base model, against a server with none."""

import time
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from engine import LLM, SamplingParams
from tests.support.adapters import save_adapter

_COUNT, _TOKENS = 16, 128
_NAMES = ("a", "b", "c")


@cache  # They serve every width, and are removed at exit.
def _adapters(model: str) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory()
    for seed, name in enumerate(_NAMES):
        save_adapter(model, Path(folder.name, name), seed, size=0.01)  # type: ignore[no-untyped-call]
    return folder


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    source = Prompts(args.model)

    def seconds(llm: LLM, names: list[str | None], length: int = _TOKENS) -> float:
        params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        prompts = [source.tokens(length) for _ in range(_COUNT)]
        start = time.perf_counter()
        llm.generate(prompts, params, lora_request=names * (_COUNT // len(names)))
        return time.perf_counter() - start

    folder, mixed = Path(_adapters(args.model).name), [*_NAMES, None]
    modules = [f"{name}={folder / name}" for name in _NAMES]
    with LLM(**settings) as plain, LLM(**settings, lora_modules=modules) as adapted:
        seconds(plain, [None], 8)
        seconds(adapted, mixed, 8)
        ratios = [seconds(plain, [None]) / seconds(adapted, mixed) for _ in range(args.rounds)]
    yield Check(
        f"{_COUNT} requests over three rank-16 adapters of every matrix, and the base model",
        f"{median(ratios):.2f}x the throughput without adapters",
        "at least 0.8x",
        median(ratios) >= 0.8,
        {"ratios": ratios},
    )


if __name__ == "__main__":
    run_checks("lora", __doc__, measure, rounds=3, widths="bf16,int8")
