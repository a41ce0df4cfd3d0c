"""Results as rows of text."""

from collections.abc import Sequence
from statistics import median

from engine_bench.metrics import PERCENTILES, pareto_front
from engine_bench.runs import Run
from engine_bench.startup import Launch

Rows = list[list[str]]

TITLES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "gap": "Gap between chunks",
    "e2el": "End to end",
}


def totals(run: Run) -> Rows:
    summary = run.summary
    failed, cached = sum(summary.errors.values()), summary.cached_tokens
    rows = [
        ["Requests", f"{summary.completed:,} in {summary.seconds:.2f} s"],
        *([["Failed", f"{failed:,}"]] if failed else []),
        ["Prompt tokens", f"{summary.prompt_tokens:,}" + f" ({cached:,} cached)" * bool(cached)],
        ["Output tokens", f"{summary.output_tokens:,}"],
        ["Requests/s", f"{summary.requests_per_second:,.2f}"],
        ["Output tokens/s", f"{summary.output_tokens_per_second:,.1f}"],
        ["Total tokens/s", f"{summary.total_tokens_per_second:,.1f}"],
    ]
    if (good := summary.good_requests_per_second) is not None:
        share = good * summary.seconds / len(run.timings)
        rows.append(["Goodput", f"{good:,.2f} requests/s ({share:.0%} of those sent)"])
    if run.limit:
        peaks = run.limit.peaks
        rates = f"{peaks.read_bytes_per_second / 1e9:,.1f} GB/s, {peaks.ops_per_second / 1e9:,.0f}"
        rows.append(["Share of the limit", f"{summary.share_of_limit:.0%} (at {rates} GOP/s)"])
    return rows


def latencies(run: Run) -> Rows:
    found = run.summary.milliseconds
    rows = [["Milliseconds", "mean", *(f"p{rank}" for rank in PERCENTILES)]]
    for name in filter(found.__contains__, TITLES):
        rows.append([TITLES[name], *(f"{value:,.2f}" for value in found[name].values())])
    return rows


def front(runs: Sequence[Run]) -> list[bool]:
    """Which runs no other beats in both output tokens a second and median end-to-end latency."""
    summaries = [run.summary for run in runs]
    return pareto_front(
        [(s.output_tokens_per_second, s.milliseconds["e2el"]["p50"]) for s in summaries]
    )


def sweep(runs: Sequence[Run]) -> Rows:
    def milliseconds(run: Run, name: str, rank: str) -> str:
        found = run.summary.milliseconds.get(name)
        return f"{found[rank]:,.1f}" if found else ""

    shown = (("ttft", "p50"), ("ttft", "p99"), ("tpot", "p50"), ("itl", "p99"), ("e2el", "p50"))
    head = ["Settings", "Load", "Tokens/s", *(f"{name.upper()} {rank}" for name, rank in shown)]
    rows = [[*head, "Goodput", "Failed", "Of limit", "Pareto"]]
    for run, best in zip(runs, front(runs), strict=True):
        summary = run.summary
        good, share = summary.good_requests_per_second, summary.share_of_limit
        rows.append(
            [
                *(run.variant, run.load_label, f"{summary.output_tokens_per_second:,.1f}"),
                *(milliseconds(run, *measure) for measure in shown),
                "" if good is None else f"{good:,.2f}",
                str(sum(summary.errors.values()) or ""),
                "" if share is None else f"{share:.0%}",
                "*" * best,
            ]
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*filled, strict=True)]


def startup(launches: Sequence[Launch]) -> Rows:
    rows = [["Median", "Launches", "Ready, s", "First token, s", "x import torch", "Peak RSS, MB"]]
    for kind in dict.fromkeys(launch.kind for launch in launches):
        alike = [launch for launch in launches if launch.kind == kind]
        first = median(launch.first_token_seconds for launch in alike)
        floor = median(launch.import_torch_seconds for launch in launches)
        memory = median(launch.peak_memory_bytes or 0 for launch in alike)
        ready = median(launch.ready_seconds for launch in alike)
        seconds = (f"{value:.2f}" for value in (ready, first, first / floor))
        rows.append([kind, str(len(alike)), *seconds, f"{memory / 1e6:,.0f}" if memory else "-"])
    return rows
