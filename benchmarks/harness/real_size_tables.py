"""The cases that `real_sizes` measures, and its results judged against the targets."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from benchmarks.harness.comparison import against
from benchmarks.harness.rows import Row
from benchmarks.harness.shapes import FORMATS, SHAPES
from benchmarks.harness.tables import Table, verdict

Measured = Sequence[Mapping[str, Any]]
"""The results for each file."""

ROWS = {
    "decode": Row("Decode", "decode", 1, 16, 64, dict.fromkeys(FORMATS, 1.4), 0.9),
    "prefill": Row("Prefill", "prefill", 1, 512, 1, dict.fromkeys(FORMATS, 4), inf),
    "long": Row("Decode at 4,096", "decode", 1, 4096, 48, dict.fromkeys(FORMATS, 2), inf),
    "batch": Row("8 requests", "batch", 8, 64, 48, dict.fromkeys(FORMATS, 3.5), inf),
}
_LATER_START_SECONDS = 3


def allowed_memory(file_bytes: int, kv_bytes: int) -> float:
    return 1.1 * file_bytes + (550 << 20) + kv_bytes


def speed_table(measured: Measured, *, targets: bool = True) -> Table:
    lines = []
    for results in _in_order(measured):
        for key, row in ROWS.items():
            if found := results["rows"].get(key):
                ours, target = found["engine"]["median"], row.over_llama[results["format"]]
                share = ours / found["limit"]
                llama = against(
                    ours, found.get("llama"), target, targets, excused=share >= row.share
                )
                limit = f"{share:.0%} of {found['limit']:,.0f}"
                lines.append([_name(results), row.title, f"{ours:,.0f}", limit, *llama])
    head = ["", "", "engine", "Share of the limit", "llama-server", "Ratio" + " (target)" * targets]
    return Table("Tokens a second", head, lines)


def footprint_table(measured: Measured, *, targets: bool = True) -> Table:
    lines = []
    for results in _in_order(measured):
        size, ours, theirs = results["file_bytes"], results["ours"], results.get("llama")
        most = allowed_memory(size, results["kv_tokens"] * results["kv_bytes"])
        met = verdict(ours["peak_bytes"] <= most)
        memory = f"{ours['peak_bytes'] / size:.2f}" + f" ({most / size:.2f}: {met})" * targets
        start, their_memory, their_start = f"{ours['start_seconds']:.1f}", "-", "-"
        if theirs:
            latest = theirs["start_seconds"] + _LATER_START_SECONDS
            start += f" ({latest:.1f}: {verdict(ours['start_seconds'] <= latest)})" * targets
            their_memory = f"{theirs['peak_bytes'] / size:.2f}"
            their_start = f"{theirs['start_seconds']:.1f}"
        lines.append([_name(results), f"{size >> 20:,}", memory, their_memory, start, their_start])
    note = " (target)" * targets
    head = ["", "File, MiB", f"Memory / file{note}", "llama-server's"]
    return Table("Peak memory and start", [*head, f"Start, s{note}", "llama-server's"], lines)


def headline(measured: Measured) -> Table:
    """Only our speed and its ratio to llama-server's, for the README."""

    def cell(found: Mapping[str, Any] | None) -> str:
        if found is None:
            return "-"
        ours = found["engine"]["median"]
        ratio = f" ({ours / found['llama']['median']:.1f}x)" if "llama" in found else ""
        return f"{ours:,.0f}{ratio}"

    lines = [
        [_name(results), *(cell(results["rows"].get(key)) for key in ROWS)]
        for results in _in_order(measured)
    ]
    head = ["", *(row.title for row in ROWS.values())]
    return Table("Tokens a second, and times llama-server's speed on the same file", head, lines)


def _in_order(measured: Measured) -> Measured:
    return sorted(measured, key=lambda each: (each["shape"], FORMATS.index(each["format"])))


def _name(results: Mapping[str, Any]) -> str:
    shape = SHAPES[results["shape"]]
    return f"{shape.title}, {results['layers']} of {shape.all_layers} layers, {results['format']}"
