"""From the timings of a run to its figures."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from engine.plugin import EngineError
from engine_bench.timing import Timing

PERCENTILES = (50, 90, 95, 99)
_MEASURES = {"ttft": "first_token", "tpot": "per_token", "e2el": "latency"}


@dataclass(frozen=True)
class Summary:
    """Failed requests count only in `errors` and `seconds`."""

    completed: int
    errors: Mapping[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    good_requests_per_second: float | None
    share_of_limit: float | None
    milliseconds: Mapping[str, Mapping[str, float]]
    """The mean and percentiles of ttft, tpot, itl, gap and e2el, where there are any."""


def summarise(
    timings: Sequence[Timing],
    *,
    seconds: float | None = None,
    least_seconds: float | None = None,
    goodput: Mapping[str, float] | None = None,
) -> Summary:
    done = completed(timings)
    seconds = seconds or duration(timings)
    prompt = sum(timing.prompt_tokens for timing in done)
    output = sum(timing.output_tokens for timing in done)
    gaps = [(b - a, tokens) for t in done for (a, _), (b, tokens) in pairwise(t.chunks)]
    samples = {
        **{name: [(value, 1.0) for value in values] for name, values in by_request(done).items()},
        "itl": [(gap / tokens, tokens) for gap, tokens in gaps],
        "gap": [(gap, 1.0) for gap, _ in gaps],
    }
    good = sum(_is_good(timing, goodput or {}) for timing in done)
    return Summary(
        completed=len(done),
        errors=dict(Counter(timing.error for timing in timings if timing.error)),
        seconds=seconds,
        prompt_tokens=prompt,
        cached_tokens=sum(timing.cached_tokens for timing in done),
        output_tokens=output,
        requests_per_second=len(done) / seconds,
        output_tokens_per_second=output / seconds,
        total_tokens_per_second=(prompt + output) / seconds,
        good_requests_per_second=good / seconds if goodput else None,
        share_of_limit=None if least_seconds is None else least_seconds / seconds,
        milliseconds={name: _spread(pairs) for name, pairs in samples.items() if pairs},
    )


def completed(timings: Sequence[Timing]) -> list[Timing]:
    """The requests that succeeded. None at all is an error."""
    if done := [timing for timing in timings if timing.error is None]:
        return done
    raise EngineError(f"No request succeeded. The first failed with: {timings[0].error}")


def duration(timings: Sequence[Timing]) -> float:
    return max(timing.end for timing in timings) - min(timing.start for timing in timings)


def by_request(timings: Sequence[Timing]) -> dict[str, list[float]]:
    """Seconds, for each measure that a request has one of."""
    return {
        name: [value for timing in timings if (value := getattr(timing, attribute)) is not None]
        for name, attribute in _MEASURES.items()
    }


def _spread(weighted: Sequence[tuple[float, float]]) -> dict[str, float]:
    seconds, weights = np.array(weighted).T
    values = seconds * 1000
    ranks = np.percentile(values, PERCENTILES, weights=weights, method="inverted_cdf")
    named = {f"p{rank}": float(value) for rank, value in zip(PERCENTILES, ranks, strict=True)}
    return {"mean": float(np.average(values, weights=weights)), **named}


def _is_good(timing: Timing, limits: Mapping[str, float]) -> bool:
    return all((getattr(timing, _MEASURES[name]) or 0) * 1000 <= ms for name, ms in limits.items())


def parse_goodput(texts: Iterable[str]) -> dict[str, float]:
    """Milliseconds by measure, from texts such as "ttft:500,tpot:50"."""
    limits = {}
    joined = re.sub(r"\s*[:=]\s*", ":", " ".join(texts).lower())
    for item in joined.replace(",", " ").split():
        name, _, number = item.partition(":")
        try:
            limits[name] = float(number.removesuffix("ms"))
        except ValueError:
            limits[name] = math.nan
        if name not in _MEASURES or not 0 < limits[name] < math.inf:
            raise EngineError(
                f"--goodput has {item!r}, but takes ttft, tpot or e2el with a number of "
                "milliseconds, such as ttft:500,tpot:50."
            )
    return limits


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """For each (throughput, latency): whether no other point is as good in both and differs."""
    return [
        not any(
            other != point and other[0] >= point[0] and other[1] <= point[1] for other in points
        )
        for point in points
    ]
