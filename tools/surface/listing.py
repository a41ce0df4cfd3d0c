"""All that is public today, and what of each release it breaks."""

import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from docs.generate import repository_plugins
from tools.checkout import ROOT
from tools.surface.commands import command_facts, setting_facts
from tools.surface.facts import RELEASED, Break, Facts, breaks, gather, read
from tools.surface.names import package_facts, plugin_facts, variable_facts
from tools.surface.outputs import file_facts, printed_facts
from tools.surface.python import MODULES, python_breaks, stubs
from tools.surface.routes import pooling_facts, server_facts

STUBS = ROOT / "tests/compatibility/python"
MEANT = ROOT / "tests/compatibility/breaks.txt"
"""The breaks that are meant, each as it is reported."""
SLOW = ("file ", "pooled ")
"""How the subjects of `list_files` begin."""


def list_python(root: Path = ROOT) -> dict[str, str]:
    settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
    packages = settings["tool"]["scikit-build"]["wheel"]["packages"]
    return stubs(MODULES, [(root / package).parent for package in packages])


def list_interfaces() -> Facts:
    """Everything but the facts of the `SLOW` kinds."""
    plugins = repository_plugins()
    with tempfile.TemporaryDirectory() as folder:
        parts = (
            plugin_facts(plugins),
            package_facts(),
            variable_facts(),
            setting_facts(plugins),
            command_facts(),
            printed_facts(),
            server_facts(Path(folder)),
        )
        return gather(chain(*parts))


def list_files() -> Facts:
    with tempfile.TemporaryDirectory() as folder:
        return gather(chain(file_facts(Path(folder)), pooling_facts(Path(folder))))


def releases() -> list[str]:
    return sorted(file.parent.name for file in RELEASED.glob("*/surface.txt"))


def broken_python(current: Mapping[str, str]) -> Iterator[str]:
    for version in releases():
        for module, subclassed in MODULES.items():
            old = (STUBS / version / f"{module}.pyi").read_text("utf-8")
            yield from _unannounced(version, python_breaks(old, current[module], subclassed))


def broken_facts(current: Facts, wanted: Callable[[str], bool] = bool) -> Iterator[str]:
    """`wanted` picks the subjects that `current` is a list of."""
    for version in releases():
        old = read((RELEASED / version / "surface.txt").read_text("utf-8"))
        # The list of 0.1 also has its Python names, which its stubs hold.
        old = {s: t for s, t in old.items() if wanted(s) and not re.match("python |export ", s)}
        yield from _unannounced(version, breaks(old, current))


def _unannounced(version: str, found: Iterable[Break]) -> Iterator[str]:
    since = (ROOT / "CHANGELOG.md").read_text("utf-8").partition(f"\n## {version}\n")[0]
    meant = MEANT.read_text("utf-8").splitlines()
    for each in sorted(found):
        # A changelog mentions much that it does not break, so that alone excuses nothing.
        if (line := f"{each} (since {version})") not in meant or not each.is_named(since):
            yield line
