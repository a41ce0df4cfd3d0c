import json

import pytest

from benchmarks import __main__ as everything
from benchmarks.harness import options
from engine import EngineError


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Two pages, and stand-ins for benchmarks: `sampling` fails, and `lora` saves a result."""
    monkeypatch.setattr(options, "ROOT", tmp_path)
    monkeypatch.setattr(options, "RESULTS", tmp_path / "results")
    for folder in ("docs", "results", "benchmarks"):
        (tmp_path / folder).mkdir()
    for page in ("README.md", "docs/performance.md"):
        (tmp_path / page).write_text("<!-- results: checks -->\nOld figures\n<!-- end -->\n")
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/sampling.py").write_text("raise SystemExit(1)")
    (tmp_path / "benchmarks/lora.py").write_text(
        f"open('results/lora-m.json', 'w').write({result('Fresh')!r})"
    )
    return tmp_path


def result(what):
    check = {"what": what, "width": "int8", "measured": "1x", "target": "1x", "met": True}
    return json.dumps({"version": 1, "benchmark": "any", "model": "m", "checks": [check]})


def test_a_failure_loses_no_other_benchmark_and_leaves_no_old_figure(checkout):
    (checkout / "results/sampling-m.json").write_text(result("Stale"))
    (checkout / "results/startup-m.json").write_text(result("Not asked for"))
    with pytest.raises(EngineError, match=r"ARGS=sampling$"):
        everything.rerun(["sampling", "lora"])
    page = (checkout / "docs/performance.md").read_text()
    assert "Fresh" in page
    assert "Not asked for" in page
    assert "Stale" not in page


def test_every_benchmark_is_run_and_every_saved_file_belongs_to_one_run():
    modules = {file.stem for file in options.RESULTS.parent.glob("[a-z]*.py")} - {"report"}
    assert {module for module, *_ in everything.RUNS.values()} == modules
    owned = [file for name in everything.RUNS for file in everything.saved_files(name)]
    assert sorted(owned) == sorted(options.RESULTS.iterdir())
