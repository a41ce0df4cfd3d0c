"""Each kind of change, made to a small API, is listed and then judged."""

from typing import Annotated

import pytest
import typer

from tools.surface.commands import parameter_facts
from tools.surface.facts import Break, breaks, gather, read, write
from tools.surface.outputs import key_facts
from tools.surface.python import python_breaks, stubs
from tools.surface.routes import route_facts

SOURCE = """
from __future__ import annotations
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

__all__ = ["Device", "Error", "OPS", "RequestOutput", "Spec", "run"]
OPS = ("add", "mul")

class Error(ValueError): pass

class RequestOutput:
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

def run(model, prompt, *, seed=0) -> list[RequestOutput]: pass
"""


def judged(old, new):
    return list(map(str, breaks(*(read(write(gather(facts))) for facts in (old, new)))))


@pytest.fixture
def python(tmp_path):
    def stub(source):
        (tmp_path / "api.py").write_text(source)
        return stubs(["api"], [tmp_path])["api"]

    return stub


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
        (', "run"]', "]", "python run: public object was removed"),
        ("fetch", "download", "python Device fetch: public object was removed"),
        ("prompt", "text", "python run prompt: parameter was removed"),
        ("self.text", "self.words", "python RequestOutput text: public object was removed"),
        ("model, prompt", "prompt, model", "python run model: positional parameter was moved"),
        ("prompt, *,", "*, prompt,", "python run prompt: parameter kind was changed"),
        ("prompt, *", "prompt, /, *", "python run prompt: parameter kind was changed"),
        (
            "    size",
            "    layers: int\n    size",
            "python Spec size: positional parameter was moved",
        ),
        ("seed=0", "seed=0, limit", "python run limit: parameter was added as required"),
        ("seed=0", "seed", "python run seed: parameter is now required"),
        ("seed=0", "seed=1", "python run seed: parameter default was changed"),
        ("= 100", "= 50", "python Device priority: has lost default=100"),
        ("def run", "async def run", "python run: has lost sync"),
        ("list[RequestOutput]", "str", "python run: has lost RequestOutput"),
        (', "sparse"]', "]", "python Spec kind: has lost 'sparse'"),
        ('"add", ', '"sub", ', "python OPS: has lost 'add'"),
        ("(ValueError)", "(Exception)", "python Error: base class was removed"),
        ("@dataclass", "@dataclass(frozen=True)", "python Spec: is now frozen"),
        (
            "    name: str",
            "    name: str\n    vendor: str",
            "python Device vendor: is new and required",
        ),
        (
            "    def fetch",
            "    @abstractmethod\n    def fetch",
            "python Device fetch: is now abstract",
        ),
        (
            "    def fetch",
            "    @abstractmethod\n    def close(self): pass\n    def fetch",
            "python Device close: is new and abstract",
        ),
        (
            "tensor)",
            "tensor, stream=None)",
            "python Device fetch stream: is new, and a plugin's override would not take it",
        ),
    ],
)
def test_a_change_to_python(python, old, new, expected):
    assert SOURCE.count(old) == 1
    found = [*map(str, python_breaks(python(SOURCE), python(SOURCE.replace(old, new)), True))]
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
        "command --mode: has lost 'b'",
        "command --mode: is now required",
        "command -m: is gone",
        "command <2>: is new and required",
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
        "route POST /run n: is gone",
        "route POST /run text: has lost string",
        "route POST /run user: is new and required",
    ]


def test_changes_to_a_json_output():
    def change(new):
        old = {"version": 2, "runs": [{"seconds": 1}], "settings": {"dtype": "float32"}}
        return judged(key_facts("json", old), key_facts("json", new))

    assert change({"version": 3, "runs": [{"seconds": 2, "tokens": 3}], "settings": {}}) == []
    assert change({"version": 1, "runs": [{"time": 2}], "settings": {}}) == [
        "json runs [] seconds: is gone",
        "json version: has lost version=2",
    ]


@pytest.mark.parametrize(
    ("subject", "changelog", "named"),
    [
        ("python Attention forward_with", "| `Attention.forward_with` is gone | |", True),
        ("python LLM chat use_tqdm", "| `LLM` shows a bar | Pass `use_tqdm=False` |", True),
        ("python LLM chat use_tqdm", "| `LLM` is faster |\n| Pass `use_tqdm=False` |", False),
        ("python LLM chat", "An LLM has no `chat`.", False),
        ("python record", "`record` is gone.", True),
        ("python record", "`recorder` is gone.", False),
        ("command engine chat --system", "`--system TEXT` is gone.", True),
        ("command engine chat --system", "`--system-prompt` is new.", False),
        ("route POST /v1/score text_1", "`/v1/score` has no `text_1`.", True),
        ("route POST /v1/score text_1", "`/score` has no `text_1`.", False),
    ],
)
def test_a_break_is_excused_only_where_the_changelog_names_it(subject, changelog, named):
    assert Break(subject, "is gone").is_named(changelog) == named
