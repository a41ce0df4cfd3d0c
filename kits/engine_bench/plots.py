"""Results as pictures. Needs matplotlib, which the `plots` extra installs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from engine_bench.metrics import by_request, completed, pareto_front
from engine_bench.runs import Run
from engine_bench.startup import Launch
from engine_bench.tables import TITLES


@contextmanager
def figure(file: Path, title: str, panels: int) -> Iterator[list[Axes]]:
    """Panels side by side, saved when the block ends."""
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        drawing = Figure(figsize=(max(7, min(5 * panels, 13)), 4.2), layout="constrained")
        drawing.suptitle(title)
        row = [drawing.add_subplot(1, panels, index + 1) for index in range(panels)]
        for axes in row:
            axes.spines[["top", "right"]].set_visible(False)
        yield row
        drawing.savefig(file, dpi=130)


def plot_run(file: Path, title: str, runs: Sequence[Run]) -> None:
    """How each latency is spread over the requests of one run."""
    (run,) = runs
    found = {name: times for name, times in by_request(completed(run.timings)).items() if times}
    with figure(file, title, len(found)) as row:
        row[0].set_ylabel("Share of requests")
        for axes, (name, times) in zip(row, found.items(), strict=True):
            axes.ecdf([seconds * 1000 for seconds in times])
            axes.set_xlabel(f"{TITLES[name]}, ms")


def plot_sweep(file: Path, title: str, runs: Sequence[Run]) -> None:
    """Latency against throughput, with each panel's Pareto front."""
    measures = [
        (name, rank)
        for name, rank in (("e2el", "p50"), ("ttft", "p99"))
        if all(name in run.summary.milliseconds for run in runs)
    ]
    with figure(file, title, len(measures)) as row:
        for axes, (name, rank) in zip(row, measures, strict=True):
            points = [
                (run.summary.output_tokens_per_second, run.summary.milliseconds[name][rank])
                for run in runs
            ]
            best = sorted(compress(points, pareto_front(points)))
            axes.plot(
                *zip(*best, strict=True), "o-", color="0.8", lw=5, ms=12, label="Pareto front"
            )
            for variant in dict.fromkeys(run.variant for run in runs):
                own = compress(points, (run.variant == variant for run in runs))
                axes.plot(*zip(*own, strict=True), "o", label=variant or None)
            for run, point in zip(runs, points, strict=True):
                axes.annotate(run.load_label, point, (6, 6), textcoords="offset points", size=8)
            axes.margins(0.15)
            axes.set(xlabel="Output tokens a second", ylabel=f"{TITLES[name]}, {rank}, ms")
            axes.set_ylim(bottom=0)
        row[0].legend()


def plot_startup(file: Path, title: str, launches: Sequence[Launch]) -> None:
    """Each launch, beside the time that importing torch takes."""
    with figure(file, title, 1) as (axes,):
        names = [f"{number}: {launch.kind}" for number, launch in enumerate(launches, start=1)]
        axes.bar(names, [launch.first_token_seconds for launch in launches], label="first token")
        axes.bar(names, [launch.import_torch_seconds for launch in launches], label="import torch")
        axes.set_ylabel("Seconds from launch")
        axes.legend()


PLOTS: dict[str, Callable[[Path, str, Sequence[Any]], None]] = {
    **dict.fromkeys(("latency", "throughput", "serve"), plot_run),
    "sweep": plot_sweep,
    "startup": plot_startup,
}
"""By benchmark."""
