"""The results of `compare`, judged against the targets: as a table and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harness.cache import model_label
from benchmarks.harness.options import MODEL
from benchmarks.harness.rows import OTHER_MODELS, OVER_OPENVINO, ROWS
from benchmarks.harness.tables import Table, verdict

_NAMES = {"engine": "engine", "llama": "llama-server", "openvino": "OpenVINO GenAI"}
_COLOURS = {"engine": "#2563eb", "llama": "#8b95a5", "openvino": "#cfd5de"}


def table(results: Mapping[str, Any], *, targets: bool = True) -> Table:
    scale = 1 if model_label(results["model"]) == model_label(MODEL) else OTHER_MODELS
    lines = []
    for key, row in ROWS.items():
        for width, measured in results["widths"].items():
            if not (found := measured["rows"].get(key)):
                continue
            ours = found["engine"]["median"]
            share, target = ours / found["limit"], scale * row.over_llama[width]
            llama = against(ours, found.get("llama"), target, targets, excused=share >= row.share)
            openvino = against(ours, found.get("openvino"), OVER_OPENVINO, targets)
            limit = f"{share:.0%} of {found['limit']:,.0f}"
            lines.append([row.title, width, f"{ours:,.0f}", limit, *llama, *openvino])
    head = ["", "Weights", "engine", "Share of the limit"]
    ratio = "Ratio (target)" if targets else "Ratio"
    head += [_NAMES["llama"], ratio, _NAMES["openvino"], ratio]
    rounds = f"median of {results['rounds']} rounds" if results["rounds"] > 1 else "one round"
    return Table(f"{model_label(results['model'])}, tokens a second, {rounds}", head, lines)


def against(
    ours: float,
    theirs: Mapping[str, float] | None,
    target: float,
    shown: bool,
    *,
    excused: bool = False,
) -> list[str]:
    """Their speed, and ours over it, with the target if that is `shown`."""
    if theirs is None:
        return ["-", "-"]
    ratio = ours / theirs["median"]
    outcome = "met by the share" if excused and ratio < target else verdict(ratio >= target)
    return [f"{theirs['median']:,.0f}", f"{ratio:.2f}x" + f" ({target:g}x: {outcome})" * shown]


def plot(results: Mapping[str, Any], file: Path) -> None:
    """A panel for each row, in which each width has a bar for each server."""
    widths = results["widths"]
    keys = list(next(iter(widths.values()))["rows"])
    figure = Figure(figsize=(max(2.6 * len(keys), 6), 3.1), layout="constrained")
    panels = figure.subplots(1, len(keys), squeeze=False)[0]
    legend = {}
    for axes, key in zip(panels, keys, strict=True):
        for place, measured in enumerate(widths.values()):
            found = measured["rows"][key]
            for index, name in enumerate(name for name in _NAMES if name in found):
                y, speed = place + 0.27 * index, found[name]["median"]
                bar = legend[_NAMES[name]] = axes.barh(y, speed, 0.25, color=_COLOURS[name])
                weight = "bold" if name == "engine" else "normal"
                axes.bar_label(bar, [f"{speed:,.0f}"], padding=3, size=8.5, weight=weight)
        axes.set_yticks([place + 0.2 for place in range(len(widths))], list(widths))
        axes.set_title(ROWS[key].title, size=10.5, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.24, y=0.03)
        axes.tick_params(length=0, labelbottom=False, labelleft=axes is panels[0])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color("0.75")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    title = f"Tokens a second over HTTP: {model_label(results['model'])}"
    figure.suptitle(title, size=12, weight="bold", parse_math=False)
    figure.savefig(file, dpi=150)
