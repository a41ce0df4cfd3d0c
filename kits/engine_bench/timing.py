"""Send requests on a schedule, and keep what happened to each."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import uvloop

from engine_bench.options import Load
from engine_bench.workloads import BenchRequest


@dataclass(frozen=True)
class Timing:
    """One request. Times are `time.perf_counter`'s."""

    start: float
    end: float
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    chunks: Sequence[tuple[float, float]] = ()
    """When each part of a streamed reply came, and how many tokens it held."""
    error: str | None = None

    @property
    def latency(self) -> float:
        return self.end - self.start

    @property
    def first_token(self) -> float | None:
        return self.chunks[0][0] - self.start if self.chunks else None

    @property
    def per_token(self) -> float | None:
        """The mean time of the tokens that came after the first chunk."""
        later = sum(tokens for _, tokens in self.chunks[1:])
        return (self.chunks[-1][0] - self.chunks[0][0]) / later if later else None


Send = Callable[[BenchRequest], Awaitable[Timing]]


def failure(start: float, reason: str) -> Timing:
    return Timing(start, time.perf_counter(), error=reason)


def arrival_times(count: int, rate: float | None, seed: int) -> list[float]:
    """Seconds from the first request: a Poisson process, or all at once."""
    draws, times = random.Random(seed), [0.0]
    while len(times) < count:
        times.append(times[-1] + (draws.expovariate(rate) if rate else 0))
    return times


def run_load(
    send: Send, requests: Sequence[BenchRequest], load: Load | None = None, seed: int = 0
) -> list[Timing]:
    """Arrivals keep to their schedule however slow the replies are, up to the concurrency."""
    load = load or Load()

    async def run() -> list[Timing]:
        slots = asyncio.Semaphore(load.max_concurrency or len(requests))
        tasks = []
        start = time.perf_counter()
        times = arrival_times(len(requests), load.request_rate, seed)
        for request, due in zip(requests, times, strict=True):
            if (wait := start + due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            await slots.acquire()
            tasks.append(asyncio.ensure_future(send(request)))
            tasks[-1].add_done_callback(lambda _: slots.release())
        return await asyncio.gather(*tasks)

    return uvloop.run(run())
