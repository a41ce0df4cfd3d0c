"""Names that plugins, scripts and installers rely on: hooks, backends, variables, extras."""

import ast
import inspect
import re
import tomllib
from collections.abc import Iterable, Iterator

from engine.discovery import Plugins
from engine.plugin import hookspecs
from tools.checkout import ROOT
from tools.surface.facts import Fact

_SOURCES = ("core", "kits", "attention_backends", "plugins")
# These count wherever they are spelt, since a table or a function may stand before the look-up.
_KNOWN_VARIABLE = re.compile(r"ENGINE_[A-Z0-9_]+|[A-Z]+_VISIBLE_DEVICES")
_LOOK_UP = re.compile(r"(?:environ(?:\.get\(|\.setdefault\(|\[)|getenv\()\s*([\w.]+|\"\w+\")")
_PLUMBING = {"PYTHONPATH"}  # It is only handed on to our own child processes.


def plugin_facts(plugins: Plugins) -> Iterator[Fact]:
    yield f"entry-points {hookspecs.ENTRY_POINT_GROUP}", []
    for name, hook in vars(hookspecs).items():
        if options := getattr(hook, "engine_spec", None):
            yield f"hook {name}", ["first result" if options["firstresult"] else "every result"]
            # pluggy passes only those that an implementation names, so none is required.
            yield from ((f"hook {name} {each}", []) for each in inspect.signature(hook).parameters)
    yield from ((f"platform {name}", []) for name in plugins.platforms)
    for name, backend in plugins.attention_backends.items():
        yield f"backend {name}", []
        yield from ((f"feature {feature}", []) for feature in backend.features)


def package_facts() -> Iterator[Fact]:
    for file in (ROOT / "pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml")):
        project = tomllib.loads(file.read_text("utf-8"))["project"]
        yield f"package {project['name']}", [f"script {n}" for n in project.get("scripts", ())]
        for extra in project.get("optional-dependencies", ()):
            yield f"extra {project['name']}[{extra}]", []


def variable_facts() -> Iterator[Fact]:
    def texts(*patterns: str) -> list[str]:
        files = (file for top in _SOURCES for each in patterns for file in (ROOT / top).rglob(each))
        return [
            file.read_text("utf-8")
            for file in files
            if "build" not in file.parts[len(ROOT.parts) :]
        ]

    for name in variables(texts("*.py"), texts("*.cpp", "*.h")) - _PLUMBING:
        yield f"variable {name}", []


def variables(python: list[str], native: Iterable[str] = ()) -> set[str]:
    """The environment variables that these sources look up, by name or through a constant."""
    found: set[str] = set()
    constants: dict[str, set[str]] = {}
    for node in (node for text in python for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Constant) and _KNOWN_VARIABLE.fullmatch(str(node.value)):
            found.add(str(node.value))
        elif isinstance(node, ast.Assign):
            names, values = (
                getattr(side, "elts", [side]) for side in (node.targets[0], node.value)
            )
            for name, value in zip(names, values, strict=False):
                if isinstance(name, ast.Name) and isinstance(value, ast.Constant):
                    constants.setdefault(name.id, set()).add(str(value.value))
    for word in (word for text in (*python, *native) for word in _LOOK_UP.findall(text)):
        found |= {word[1:-1]} if word[0] == '"' else constants.get(word.rpartition(".")[2], set())
    return {name for name in found if name.isupper()}
