import pytest

from engine.plugin import EngineError
from engine_bench.metrics import pareto_front, parse_goodput, summarise
from engine_bench.timing import Timing

# The first has its tokens at 10 ms each and then stalls; the second starts late.
STEADY = Timing(0, 1, 20, 4, 11, [(0.1, 1), (0.15, 5), (0.19, 4), (0.6, 1)])
LATE = Timing(1, 4, 30, 0, 3, [(3, 1), (3.04, 2)])
FAILED = Timing(2, 2.5, error="HTTP 429")


def test_rates_count_only_what_succeeded():
    summary = summarise([STEADY, LATE, FAILED], least_seconds=1)
    assert (summary.completed, summary.errors, summary.seconds) == (2, {"HTTP 429": 1}, 4)
    assert (summary.output_tokens_per_second, summary.total_tokens_per_second) == (3.5, 16)
    assert (summary.cached_tokens, summary.share_of_limit) == (4, 0.25)


def test_inter_token_latency_is_by_token_and_gaps_are_by_chunk():
    found = summarise([STEADY]).milliseconds
    expected = {"mean": 50, "p50": 10, "p90": 10, "p95": 410, "p99": 410}
    assert found["itl"] == pytest.approx(expected)
    medians = {name: found[name]["p50"] for name in ("gap", "tpot", "ttft", "e2el")}
    assert medians == pytest.approx({"gap": 50, "tpot": 50, "ttft": 100, "e2el": 1000})


@pytest.mark.parametrize(
    ("limits", "good"),
    [("ttft:500", 1), ("TTFT: 2500ms", 2), ("tpot=30", 1), ("ttft:500, tpot:30", 0)],
)
def test_a_good_request_keeps_every_limit(limits, good):
    summary = summarise([STEADY, LATE, FAILED], goodput=parse_goodput([limits]))
    assert summary.good_requests_per_second == good / 4


@pytest.mark.parametrize(
    "text", ["ttft", "ttft:-1", "speed:5", "ttft:nan", "ttft:1,500", "e2el:2s"]
)
def test_a_bad_goodput_limit_is_refused(text):
    with pytest.raises(EngineError, match="--goodput"):
        parse_goodput([text])


def test_a_run_with_no_success_gives_the_reason():
    with pytest.raises(EngineError, match="HTTP 429"):
        summarise([FAILED])


def test_the_pareto_front_has_the_points_that_none_beats():
    points = [(10, 1), (20, 2), (15, 3), (20, 5), (20, 2), (30, 9)]
    assert pareto_front(points) == [True, True, False, False, True, True]
