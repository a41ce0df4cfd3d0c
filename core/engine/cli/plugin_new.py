"""`engine plugin new`."""

import re
import shlex
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from engine.cli.signals import uninterrupted
from engine.discovery import Plugins
from engine.plugin import EngineError
from engine.plugin.hookspecs import ENTRY_POINT_GROUP

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_MAX_NAME = 40
# The files that both variants have. Each comes from the template in scaffold/ that has its name.
_SHARED = ("pyproject.toml", "README.md", "tests/test_platform.py")


def plugin_new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The platform's name, such as acme.")],
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="The folder to make. Default: engine-NAME."),
    ] = None,
    own_memory: Annotated[
        bool,
        typer.Option("--own-memory", help="For a device whose memory torch cannot see."),
    ] = False,
    *,
    plugins: Plugins,
) -> None:
    """Write the package engine-NAME, whose platform NAME already serves models."""
    name = _checked(name, plugins)
    package, distribution = f"engine_{name}", f"engine-{name}".replace("_", "-")
    try:
        folder = (folder or Path(distribution)).expanduser()
    except RuntimeError:
        raise EngineError(f"{folder} starts with an unknown user's home. Change --dir.") from None
    words = {
        "name": name,
        "title": name.title().replace("_", ""),
        "package": package,
        "distribution": distribution,
        "group": ENTRY_POINT_GROUP,
    }
    try:
        if folder.is_dir() and any(entry.name != ".git" for entry in folder.iterdir()):
            raise EngineError(f"{folder} is not empty. Give --dir a new or empty folder.")
        with uninterrupted():
            _write(folder, "own_memory" if own_memory else "torch", words)
    except OSError as error:
        raise EngineError(f"Cannot write to {folder}: {error.strerror}. Change --dir.") from None
    print(
        f"Wrote {distribution} to {folder}. Next:\n"
        f"  pip install -e {shlex.quote(str(folder.absolute()))}\n"
        f"  engine plugin check {name}\n"
        f"  engine serve HuggingFaceTB/SmolLM2-135M-Instruct --platform {name}"
    )


def _write(folder: Path, variant: str, words: dict[str, str]) -> None:
    scaffold = files("engine.cli") / "scaffold"
    templates = {folder / file: scaffold / f"{Path(file).name}.tmpl" for file in _SHARED}
    for template in (scaffold / variant).iterdir():
        templates[folder / words["package"] / template.name.removesuffix(".tmpl")] = template
    for path, template in templates.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(template.read_text("utf-8")).substitute(words), "utf-8")


def _checked(typed: str, plugins: Plugins) -> str:
    name = typed.strip().lower().replace("-", "_").removeprefix("engine_")
    if not _NAME.fullmatch(name) or len(name) > _MAX_NAME:
        raise EngineError(
            f"{typed!r} cannot name a platform. Use up to {_MAX_NAME} letters and digits, starting "
            "with a letter, with underscores between words."
        )
    taken = {"auto", *plugins.platforms, *(plugin.name for plugin in plugins.installed)}
    module = find_spec(f"engine_{name}")
    if name in taken or (module and module.origin):
        raise EngineError(f"The name {name!r} is taken by what is installed. Choose another.")
    return name
