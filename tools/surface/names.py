"""Names that plugins, scripts and installers rely on: hooks, backends, variables, extras."""

import inspect
import re
import tomllib
from collections.abc import Iterator

from engine.discovery import Plugins
from engine.plugin import hookspecs
from tools.checkout import ROOT
from tools.surface.facts import Fact

_SOURCES = ("core", "kits", "attention_backends", "plugins")
_VARIABLE = re.compile(
    r'"(ENGINE_[A-Z0-9_]+|ZE_[A-Z_]+|[A-Z]+_VISIBLE_DEVICES|[A-Z]+_SOCKET_IFNAME|CC|ROCM_HOME'
    r'|ROCM_PATH|CUDA_DEVICE_ORDER|JAX_PLATFORMS|TPU_LIBRARY_PATH|XDG_CACHE_HOME)"'
)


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
    for file in (file for top in _SOURCES for file in (ROOT / top).rglob("*.py")):
        source = file.read_text("utf-8")
        yield from ((f"variable {name}", []) for name in _VARIABLE.findall(source))
