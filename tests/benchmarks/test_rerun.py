import json
import re

import pytest

from benchmarks import __main__ as everything
from benchmarks.harness import options
from engine import EngineError


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Two pages, and stand-ins for benchmarks: `lora` saves a result, `sampling` fails after it
    has begun to, and `parallel` ends without one."""
    monkeypatch.setattr(options, "ROOT", tmp_path)
    monkeypatch.setattr(options, "RESULTS", tmp_path / "results")
    for folder in ("docs", "results", "benchmarks"):
        (tmp_path / folder).mkdir()
    for page in ("README.md", "docs/performance.md"):
        (tmp_path / page).write_text("<!-- results: checks -->\nOld figures\n<!-- end -->\n")
    (tmp_path / "benchmarks/__init__.py").touch()
    write = "import sys; open(sys.argv[-1] + '/{}-m.json', 'w').write({!r})".format
    (tmp_path / "benchmarks/lora.py").write_text(write("lora", result("Fresh")))
    (tmp_path / "benchmarks/sampling.py").write_text(write("sampling", "{") + "; sys.exit(1)")
    (tmp_path / "benchmarks/parallel.py").touch()
    return tmp_path


def result(what):
    check = {"what": what, "width": "int8", "measured": "1x", "target": "1x", "met": True}
    return json.dumps({"version": 1, "benchmark": "any", "model": "m", "checks": [check]})


def figures(checkout):
    return set(re.findall(r"^\| (\w+) +\| int8", (checkout / "README.md").read_text(), re.M))


def test_old_results_go_only_when_there_are_new_ones(checkout):
    old = {"sampling-m": "Failed", "parallel-m": "Silent", "startup-m": "Unasked"}
    for name, what in (old | {"lora-m": "Stale", "lora-other": "Dropped"}).items():
        (checkout / f"results/{name}.json").write_text(result(what))
    with pytest.raises(EngineError, match=r"earlier figures.*ARGS=sampling,parallel$"):
        everything.rerun(["sampling", "parallel", "lora"])
    assert figures(checkout) == {"Failed", "Silent", "Unasked", "Fresh"}


def test_ctrl_c_keeps_the_new_results_and_the_old_ones_of_the_rest(checkout, monkeypatch):
    def interrupted(name, output, succeeds=everything.succeeds):
        if name == "startup":
            raise KeyboardInterrupt
        return succeeds(name, output)

    monkeypatch.setattr(everything, "succeeds", interrupted)
    for name, what in {"lora": "Stale", "startup": "Interrupted", "images": "Unreached"}.items():
        (checkout / f"results/{name}-m.json").write_text(result(what))
    with pytest.raises(KeyboardInterrupt):
        everything.rerun(["lora", "startup", "images"])
    assert figures(checkout) == {"Fresh", "Interrupted", "Unreached"}
    assert not list((checkout / "build").iterdir())


def test_every_benchmark_is_run_and_every_saved_file_belongs_to_one_run():
    modules = {file.stem for file in options.RESULTS.parent.glob("[a-z]*.py")} - {"report"}
    assert {module for module, *_ in everything.RUNS.values()} == modules
    owned = [file for name in everything.RUNS for file in everything.saved_files(name)]
    assert sorted(owned) == sorted(options.RESULTS.iterdir())
