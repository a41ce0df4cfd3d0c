"""Write the pages that come from the code. `make docs` runs this; `--check` only compares."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from pathlib import Path

from docs.api_page import api_page
from docs.cli_page import cli_page, vllm_page
from docs.models_page import native_rows, other_natives, survey_parts, transformers_lists
from engine.cli.backends import backend_rows, describe_backends, priority_rows
from engine.discovery import Plugins
from engine.plugin.hookspecs import ENTRY_POINT_GROUP
from engine.server.errors import STATUS_OF_CODE
from tools.checkout import ROOT, link_checkout

BEGIN = "<!-- The rest of this page comes from the code: run `make docs`. -->\n"

Part = str | Sequence[Sequence[str]]  # Markdown, or a table's rows.


def repository_plugins() -> Plugins:
    """The plugins in this repository, whether or not they are installed, and no others."""
    projects = [".", *sorted(str(file.parent) for file in ROOT.glob("plugins/*/pyproject.toml"))]
    with tempfile.TemporaryDirectory() as scratch:
        sys.path += map(str, link_checkout(Path(scratch), *projects)[1:])
        found = (d.entry_points for d in distributions(path=[scratch]))
        plugins = Plugins(e for points in found for e in points.select(group=ENTRY_POINT_GROUP))
    for plugin in plugins.installed:
        if plugin.fault:
            sys.exit(f"{plugin.name}: {plugin.fault}")
    return plugins


def backends_page(plugins: Plugins) -> Iterator[Part]:
    report = describe_backends(plugins)
    yield from ("## Backends", backend_rows(report), "## Priorities", priority_rows(report))


def models_page() -> Iterator[Part]:
    yield from ("## Published configs", *survey_parts())
    yield from ("## Native decoders", list(native_rows()), other_natives())
    yield from ("## On transformers' code", *transformers_lists())


def http_page() -> Iterator[Part]:
    codes: dict[int, list[str]] = {}
    for code, status in STATUS_OF_CODE.items():
        codes.setdefault(status, []).append(f"`{code}`")
    yield "## Error codes"
    yield [["Status", "`code`"], *([str(s), ", ".join(codes[s])] for s in sorted(codes))]


def markdown(part: Part) -> str:
    if isinstance(part, str):
        return part
    heading, *body = ([cell.replace("|", "\\|").replace("<", "&lt;") for cell in r] for r in part)
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body))


def main() -> None:
    plugins, stale = repository_plugins(), []
    pages = {
        "models.md": models_page(),
        "vllm.md": vllm_page(),
        "reference/backends.md": backends_page(plugins),
        "reference/cli.md": cli_page(plugins),
        "reference/http.md": http_page(),
        "reference/plugin-api.md": api_page(),
    }
    for name, parts in pages.items():
        path = ROOT / "docs" / name
        old = path.read_text("utf-8")
        new = old.partition(BEGIN)[0] + BEGIN + "\n" + "\n\n".join(map(markdown, parts)) + "\n"
        if "--check" not in sys.argv:
            path.write_text(new, "utf-8")
        elif new != old:
            stale.append(name)
    if stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run `make docs`.")


if __name__ == "__main__":
    main()
