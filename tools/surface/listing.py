"""The whole list."""

import tempfile
from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path

from docs.generate import repository_plugins
from tools.surface.commands import command_facts, setting_facts
from tools.surface.facts import Fact, Facts, gather
from tools.surface.names import package_facts, plugin_facts, variable_facts
from tools.surface.outputs import file_facts, printed_facts
from tools.surface.python import PythonSurface
from tools.surface.routes import pooling_facts, server_facts

SLOW = ("file ", "pooled ")
"""How the subjects of `list_files` begin."""

_FOR_PLUGINS = ("engine.plugin", "engine_triton", "engine_attention")
_MADE_BY_THE_ENGINE = (
    *("RequestOutput", "CompletionOutput", "Logprob", "PoolingRequestOutput", "EmbeddingOutput"),
    *("ClassificationOutput", "ScoringOutput", "EngineStats", "OutputStream", "Tokenizer"),
    *("RequestError", "EngineStoppedError", "RequestMetrics"),
)


def python_facts() -> Iterator[Fact]:
    extended = list(map(import_module, _FOR_PLUGINS))
    modules = [import_module("engine"), *extended]
    return PythonSurface(modules, extended=extended, given=_MADE_BY_THE_ENGINE).facts()


def list_interfaces() -> Facts:
    """Everything but the facts of the `SLOW` kinds."""
    plugins = repository_plugins()
    with tempfile.TemporaryDirectory() as folder:
        parts = (
            python_facts(),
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
