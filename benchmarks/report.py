"""Write the figures in benchmarks/results into the docs, between their markers.

The docs get no targets: those are for each benchmark's own output.
"""

import argparse
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import quality
from benchmarks.harness import checks, comparison, options, real_size_tables
from engine.plugin import EngineError
from engine_bench.results import FORMAT_VERSION

Results = Mapping[str, Any]

_PLOT = "performance.png"


def read_results(folder: Path) -> list[Results]:
    found = []
    for file in sorted(folder.glob("*.json")):
        found.append(json.loads(file.read_text(encoding="utf-8")))
        if found[-1]["version"] > FORMAT_VERSION:
            raise EngineError(f"{file} is from a later release. Run its benchmark again.")
    return found


def blocks(found: Sequence[Results], docs: Path) -> dict[str, list[str]]:
    """The paragraphs for each marker. The plot is written into `docs`."""
    texts: dict[str, list[str]] = defaultdict(list)
    checks_by_model: dict[str, list[Results]] = defaultdict(list)
    real_sizes: list[Results] = []
    for results in found:
        if results["benchmark"] == "compare":
            if results["model"] == options.MODEL:
                comparison.plot(results, docs / _PLOT)
                alternative = "Tokens a second, beside llama-server and OpenVINO GenAI"
                texts["compare"].append(f"![{alternative}]({_PLOT})")
            widths = results["widths"]
            peaks = ", ".join(f"{_peaks(each)} with {width}" for width, each in widths.items())
            kernels = next(iter(widths.values()))["notes"]["kernels"]
            machine = _machine(results, f"{peaks}. Our kernels: {kernels}")
            texts["compare"] += [comparison.table(results, targets=False).markdown(), machine]
        elif results["benchmark"] == "quality":
            texts["quality"].append(quality.table(results, targets=False).markdown())
        elif results["benchmark"] == "gguf_quality":
            texts["quality"].append(_checks(results["model"], results["checks"]))
        elif results["benchmark"] == "real_sizes":
            real_sizes.append(results)
        else:
            checks_by_model[results["model"]] += results["checks"]
    texts["checks"] = [_checks(*each) for each in checks_by_model.items()]
    if real_sizes:
        tables = real_size_tables.speed_table, real_size_tables.footprint_table
        texts["real_sizes"] = [table(real_sizes, targets=False).markdown() for table in tables]
        latest = max(real_sizes, key=lambda results: results["date"])
        rounds = min(results["rounds"] for results in real_sizes)
        each = "one round" if rounds == 1 else f"the median of {rounds} rounds"
        more = f"{_peaks(latest)} in integers. A speed is {each}"
        texts["real_sizes"].append(_machine(latest, more))
        texts["headline"] = [real_size_tables.headline(real_sizes).markdown()]
    return texts


def _checks(model: str, measured: Sequence[Results]) -> str:
    return checks.table(model, measured, targets=False).markdown()


def _peaks(results: Results) -> str:
    read, ops = (results["peaks"][key] for key in ("read_bytes_per_second", "ops_per_second"))
    return f"{read / 1e9:,.0f} GB/s and {ops / 1e9:,.0f} GOP/s"


def _machine(results: Results, peaks: str) -> str:
    host = results["host"]
    return textwrap.fill(
        f"Measured on {results['date'][:10]}, on {host['logical_cores']} logical cores of an "
        f"{host['processor']} ({host['system']}). Its peaks were {peaks}.",
        100,
    )


def fill(page: str, texts: Mapping[str, Sequence[str]]) -> str:
    """Replace what lies between `<!-- results: NAME -->` and `<!-- end -->`."""

    def block(match: re.Match[str]) -> str:
        paragraphs = texts.get(match[1]) or ["Not measured yet."]
        return "\n\n".join([f"<!-- results: {match[1]} -->", *paragraphs, "<!-- end -->"])

    return re.sub(r"<!-- results: (\w+) -->.*?<!-- end -->", block, page, flags=re.DOTALL)


def write_pages() -> None:
    texts = blocks(read_results(options.RESULTS), options.ROOT / "docs")
    for page in (options.ROOT / "docs/performance.md", options.ROOT / "README.md"):
        page.write_text(fill(page.read_text(encoding="utf-8"), texts), encoding="utf-8")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    options.run_main(write_pages)
