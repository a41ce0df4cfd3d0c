import asyncio

import numpy as np
import pytest

from engine_bench.options import Load
from engine_bench.timing import Timing, arrival_times, run_load
from engine_bench.workloads import BenchRequest


def test_poisson_gaps_are_exponential_at_the_rate():
    gaps = np.diff(arrival_times(20_000, rate=8, seed=0))
    assert gaps.mean() == pytest.approx(1 / 8, rel=0.03)
    assert np.median(gaps) == pytest.approx(np.log(2) / 8, rel=0.03)


@pytest.mark.parametrize(("load", "most"), [(Load(), 10), (Load(max_concurrency=3), 3)])
def test_as_many_requests_are_in_flight_as_are_allowed(load, most):
    flying, counts = set(), []

    async def send(request):
        flying.add(request)
        await asyncio.sleep(0.002)
        counts.append(len(flying))
        flying.remove(request)
        return Timing(0, 1, output_tokens=request.max_tokens)

    timings = run_load(send, [BenchRequest("a", length) for length in range(10)], load)
    assert max(counts) == most
    assert [timing.output_tokens for timing in timings] == list(range(10))


def test_arrivals_do_not_wait_for_replies():
    arrived, everyone = [], asyncio.Event()

    async def send(request):
        arrived.append(request)
        if len(arrived) == 5:
            everyone.set()
        await asyncio.wait_for(everyone.wait(), 10)
        return Timing(0, 1)

    assert len(run_load(send, [BenchRequest("a", 1)] * 5, Load(request_rate=500))) == 5
