"""Write the figures in benchmarks/results into the docs, between their markers."""

import argparse
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import quality
from benchmarks.harness import checks, comparison, options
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
    for results in found:
        if results["benchmark"] == "compare":
            if results["model"] == options.MODEL:
                comparison.plot(results, docs / _PLOT)
                picture = "![Tokens a second, beside llama-server and OpenVINO GenAI]({})"
                headline = comparison.headline(results).markdown()
                texts["headline"] += [picture.format(f"docs/{_PLOT}"), headline]
                texts["compare"].append(picture.format(_PLOT))
            texts["compare"] += [comparison.table(results).markdown(), _machine(results)]
        elif results["benchmark"] == "quality":
            texts["quality"].append(quality.table(results).markdown())
        else:
            checks_by_model[results["model"]] += results["checks"]
    texts["checks"] = [checks.table(*each).markdown() for each in checks_by_model.items()]
    return texts


def _machine(results: Results) -> str:
    host, widths = results["host"], results["widths"]
    peaks = (
        f"{each['peaks']['read_bytes_per_second'] / 1e9:,.0f} GB/s and "
        f"{each['peaks']['ops_per_second'] / 1e9:,.0f} GOP/s with {width}"
        for width, each in widths.items()
    )
    return textwrap.fill(
        f"Measured on {results['date'][:10]}, on {host['logical_cores']} logical cores of an "
        f"{host['processor']} ({host['system']}). Its peaks were {', '.join(peaks)}. "
        f"Our kernels: {next(iter(widths.values()))['notes']['kernels']}.",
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
