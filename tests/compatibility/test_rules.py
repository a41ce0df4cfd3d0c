"""Each kind of change, made to a small API, is listed and then judged."""

import importlib.util
import sys
from itertools import count
from typing import Annotated

import pytest
import typer

from tools.surface.commands import parameter_facts
from tools.surface.facts import breaks, gather, read, write
from tools.surface.names import variables
from tools.surface.outputs import key_facts
from tools.surface.python import PythonSurface
from tools.surface.routes import route_facts

SOURCE = """
from __future__ import annotations
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

__all__ = ["Device", "Error", "OPS", "Spec", "run"]
OPS = ("add", "mul")

class Error(ValueError): pass

class Result:
    def __init__(self, secret):
        self.text = secret
        self._hidden = 0

@dataclass
class Spec:
    heads: int
    size: int
    kind: Literal["dense", "sparse"] = "dense"

class Device(ABC):
    name: str
    priority: int = 100
    @abstractmethod
    def memory(self): pass
    def fetch(self, tensor): pass

def run(model, prompt, *, seed=0) -> list[Result]: pass
"""


def judged(old, new):
    return list(breaks(*(read(write(gather(facts))) for facts in (old, new))))


@pytest.fixture
def python(tmp_path, monkeypatch):
    names = (f"{tmp_path.name}_{number}" for number in count())

    def facts(source):
        name = next(names)
        (file := tmp_path / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, file)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        found = PythonSurface([module], extended=[module]).facts()
        return [(subject.replace(name, "api"), traits) for subject, traits in found]

    return facts


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("seed=0", "seed=0, limit=None", None),
        ("prompt, *", "prompt=None, *", None),
        ("*, seed", "seed", None),
        ('= "dense"', '= "dense"\n    window: int = 0', None),
        ('"sparse"]', '"sparse", "mixed"]', None),
        ('"mul")', '"mul", "div")', None),
        ("    def fetch", "    def close(self, wait): pass\n    def fetch", None),
        ("    priority", "    quiet: bool = False\n    priority", None),
        ("    @abstractmethod\n", "", None),
        ("(self, secret)", "(self, secret, more)", None),
        ("_hidden", "_other", None),
        (', "run"]', "]", "export api run is gone"),
        ("fetch", "download", "python Device fetch is gone"),
        ("prompt", "text", "python run prompt is gone"),
        ("self.text", "self.words", "python Result text is gone"),
        ("model, prompt", "prompt, model", "python run model has lost position=1"),
        ("prompt, *,", "*, prompt,", "python run prompt has lost position=2"),
        ("prompt, *", "prompt, /, *", "python run prompt has lost keyword"),
        ("    size", "    layers: int\n    size", "python Spec () size has lost position=2"),
        ("seed=0", "seed=0, limit", "python run limit is new and required"),
        ("seed=0", "seed", "python run seed is now required"),
        ("seed=0", "seed=1", "python run seed has lost default=0"),
        ("= 100", "= 50", "python Device priority has lost default=100"),
        ("def run", "async def run", "python run has lost function"),
        ("list[Result]", "str", "python run has lost of Result"),
        (', "sparse"]', "]", "python Spec kind has lost 'sparse'"),
        ('"add", ', '"sub", ', "python OPS has lost 'add'"),
        ("(ValueError)", "(Exception)", "python Error has lost is ValueError"),
        ("@dataclass", "@dataclass(frozen=True)", "python Spec is now frozen"),
        (
            "    name: str",
            "    name: str\n    vendor: str",
            "python Device vendor is new and required",
        ),
        (
            "    def fetch",
            "    @abstractmethod\n    def fetch",
            "python Device fetch is now abstract",
        ),
        (
            "    def fetch",
            "    @abstractmethod\n    def close(self): pass\n    def fetch",
            "python Device close is new and abstract",
        ),
        (
            "tensor)",
            "tensor, stream=None)",
            "python Device fetch stream is new, and a plugin's override would not take it",
        ),
    ],
)
def test_a_change_to_python(python, old, new, expected):
    assert SOURCE.count(old) == 1
    found = judged(python(SOURCE), python(SOURCE.replace(old, new)))
    assert expected in found if expected else found == []


def flags(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return parameter_facts("command", typer.main.get_command(app).params, {"--shared"})


def test_changes_to_a_command():
    def old(
        model: str, mode: Annotated[str, typer.Option("--mode", "-m", metavar="a|b")] = "a"
    ): ...

    def grown(
        model: str,
        mode: Annotated[str, typer.Option("--mode", "-m", metavar="a|b|c")] = "a",
        quiet: bool = False,
    ): ...

    def broken(
        model: str, prompt: str, mode: Annotated[str, typer.Option("--mode", metavar="a|c")]
    ): ...

    assert judged(flags(old), flags(grown)) == []
    assert judged(flags(old), flags(broken)) == [
        "command --mode has lost 'b'",
        "command --mode is now required",
        "command -m is gone",
        "command <2> is new and required",
    ]


def route(*shapes):
    content = {"application/json": {"schema": {"anyOf": list(shapes)}}}
    paths = {"/run": {"post": {"requestBody": {"content": content}}}}
    return route_facts({"paths": paths, "components": {"schemas": {}}})


def shape(kind, required=(), **types):
    fields = {"type": {"const": kind}} | {name: {"type": each} for name, each in types.items()}
    return {"type": "object", "properties": fields, "required": list(required)}


def test_changes_to_a_route():
    old = shape("text", text="string", n="integer")
    grown = shape("text", text="string", n="integer", seed="integer")
    assert judged(route(old), route(grown, shape("image", ["url"], url="string"))) == []
    assert judged(route(old), route(shape("text", ["user"], text="array", user="string"))) == [
        "route POST /run n is gone",
        "route POST /run text has lost string",
        "route POST /run user is new and required",
    ]


def test_changes_to_a_json_output():
    def change(new):
        old = {"version": 2, "runs": [{"seconds": 1}], "settings": {"dtype": "float32"}}
        return judged(key_facts("json", old), key_facts("json", new))

    assert change({"version": 3, "runs": [{"seconds": 2, "tokens": 3}], "settings": {}}) == []
    assert change({"version": 1, "runs": [{"time": 2}], "settings": {}}) == [
        "json runs [] seconds is gone",
        "json version has lost version=2",
    ]


def test_a_variable_is_found_however_it_is_read():
    python = [
        'MASK, OTHER = "ACME_MASK", "NOT_READ"\nNAMES = ["ENGINE_NEW"]',
        'os.environ.get(masks.MASK); os.getenv("ONE"); os.environ["TWO"]',
    ]
    found = variables(python, ['std::getenv("THREE")'])
    assert found == {"ACME_MASK", "ENGINE_NEW", "ONE", "TWO", "THREE"}
