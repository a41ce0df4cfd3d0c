"""Host time per decode step, at 800 and at 8,000 tokens of context.

It is all the time from the end of one replay of the model to the start of the next: sampling,
detokenising, streaming, scheduling and filling the step's buffers.
"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise
from statistics import median
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from engine import LLM, SamplingParams
from engine.plugin import Bucket, EngineError, GraphWrapper, Step
from engine.worker.runner import Runner

_SHORT, _LONG, _STEPS = 800, 8000, 64


def load_timed(settings: dict[str, Any], replays: list[tuple[float, float]]) -> LLM:
    """An engine that notes when each of its replays begins and ends."""
    capture_all = Runner.capture

    def capture_timed(runner: Runner, wrapper: GraphWrapper) -> None:
        capture = wrapper.capture

        def timed(step: Step, bucket: Bucket) -> Callable[[], Tensor]:
            replay = capture(step, bucket)

            def run() -> Tensor:
                start = time.perf_counter()
                logits = replay()
                replays.append((start, time.perf_counter()))
                return logits

            return run

        with patch.object(wrapper, "capture", timed):
            capture_all(runner, wrapper)

    with patch.object(Runner, "capture", capture_timed):
        return LLM(**settings)


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    source, replays = Prompts(args.model), list[tuple[float, float]]()
    prompts = {length: source.tokens(length) for length in (_SHORT, _LONG)}
    params = SamplingParams(temperature=0, max_tokens=_STEPS + 1, ignore_eos=True)
    gaps: dict[int, list[float]] = {length: [] for length in prompts}
    with closing(load_timed(settings, replays)) as llm:
        for _ in range(args.rounds):  # After the first, the prefix cache spares the prefill.
            for length, prompt in prompts.items():
                replays.clear()
                tokens = sum(len(out.outputs[0].token_ids) for out in llm.stream(prompt, params))
                if min(tokens, len(replays)) <= _STEPS:
                    raise EngineError(f"Only {len(replays)} steps of {tokens} were replays.")
                gaps[length] += [b - a for (_, a), (b, _) in pairwise(replays[-_STEPS:])]
    short, long = median(gaps[_SHORT]), median(gaps[_LONG])
    yield Check(
        f"Host time per step at {_LONG:,} tokens of context, against {_SHORT}",
        f"{long / short:.2f}x: {long * 1e6:,.0f} against {short * 1e6:,.0f} microseconds",
        "at most 1.2x",
        long / short <= 1.2,
        {"short_seconds": short, "long_seconds": long},
    )


if __name__ == "__main__":
    run_checks("host_time", __doc__, measure, rounds=5)
