"""No file of ours imports itself through others, even in a function or for type checking."""

import tomllib
from graphlib import CycleError, TopologicalSorter

import grimp

from tools.checkout import ROOT


def circles(*packages):
    """One import is cut from each circle found, so that those behind it show too."""
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    for name, imported in imports.items():
        # grimp sees no compiled module, and takes an import of one for an import of its package.
        lines = graph.get_import_details(importer=name, imported="engine_cpu")
        if all("import _native" in line["line_contents"] for line in lines):
            imported.discard("engine_cpu")
    found = []
    while True:
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]  # Each imports the next, and the last is the first.
            found.append(" -> ".join(circle))
            imports[circle[0]].remove(circle[1])
        else:
            return found


def test_no_files_import_each_other_in_a_circle():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    packages = {name.partition(".")[0] for name in settings["tool"]["mypy"]["packages"]}
    parents = ("attention_backends", "kits", "plugins/*")
    shipped = {path.name for parent in parents for path in ROOT.glob(f"{parent}/engine_*")}
    assert {"engine", *shipped} <= packages
    found = circles(*packages - {"examples"})  # Those are scripts, and no package.
    assert not found, "\n".join(found)


def test_a_circle_is_found_through_a_function_and_a_type_check(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "a": "from looped import b",
        "b": "def f():\n    from looped.c import g",
        "c": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from . import a",
        "d": "from looped import a, b",
    }
    (tmp_path / "looped").mkdir()
    for name, source in sources.items():
        (tmp_path / "looped" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    (circle,) = circles("looped")
    assert set(circle.split(" -> ")) == {"looped.a", "looped.b", "looped.c"}
