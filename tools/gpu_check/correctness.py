"""The conformance kit and tests/on_gpu, each over several processes: compiling takes most of the
time, and is done on one core."""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from engine.plugin import EngineError
from engine_conformance.kit import kit_cases
from engine_conformance.report import Result
from tools.checkout import ROOT
from tools.gpu_check.report import write_json

Emit = Callable[[dict[str, Any]], None]
TESTS = ROOT / "tests" / "on_gpu"
_THREADS = "2"  # For the references, which run on the host.


def run_kit(emit: Emit, platform: str, settings: dict[str, object], workers: int) -> None:
    """A case that has begun and not ended is "unfinished", so a hang or a crash has a name."""
    os.environ.setdefault("OMP_NUM_THREADS", _THREADS)
    spawn = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as name:
        folder, running = Path(name), True
        children = [
            spawn.Process(target=take_cases, args=(platform, settings, folder))
            for _ in range(workers)
        ]
        for child in children:
            child.start()
        while running:
            time.sleep(0.25)
            running = any(child.is_alive() for child in children)
            results = [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
            emit({"results": results})
    crashes = [f"A process ended with status {c.exitcode}." for c in children if c.exitcode]
    _conclude(results, crashes)


def take_cases(platform: str, settings: dict[str, object], folder: Path) -> None:
    """Go through the kit, and run each case that no other process has claimed in `folder`."""
    mine = set()
    for index, (check, case) in enumerate(kit_cases(platform, dict(settings))):
        # The model check's scenarios share the worker that the first of them starts.
        claim = quote(f"{check} {case.variant} {'' if check == 'model' else case.name}", safe="")
        if claim not in mine:
            try:
                (folder / f"{claim}.claim").touch(exist_ok=False)
            except FileExistsError:
                continue
            mine.add(claim)
        file = folder / f"{index:05}-{os.getpid()}.json"
        begun = asdict(Result(check, case.name, case.variant, "not run"))
        write_json(file, begun | {"status": "unfinished"})
        write_json(file, asdict(case.run(check)))


def run_tests(emit: Emit, platform: str, workers: int, paths: Sequence[Path] = (TESTS,)) -> None:
    import pytest

    os.environ.setdefault("OMP_NUM_THREADS", _THREADS)
    flags = ["-q", "-rP", "--tb=short", "-p", "no:cacheprovider", "--platform", platform]
    if workers > 1 and find_spec("xdist"):
        flags += ["-n", str(workers), "--dist", "worksteal"]
    elif workers > 1:
        emit({"notes": {"processes": "one, since pytest-xdist is not installed"}})
    recorder = _Recorder(emit)
    status = pytest.main([*flags, f"--confcutdir={TESTS}", *map(str, paths)], [recorder])
    _conclude([*recorder.results.values()], [f"pytest ended with {status!r}."] if status else [])


class _Recorder:
    """A pytest plugin that emits results in the kit's form."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.results: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            self._note(report.nodeid, "not run", str(report.longrepr)[-200:])
        elif report.failed:
            self._note(report.nodeid, "failed", report.longreprtext[-1500:])
        elif report.when == "call":
            self._note(report.nodeid, "passed", seconds=report.duration)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def _note(self, nodeid: str, status: str, detail: str = "", seconds: float = 0) -> None:
        file, _, name = nodeid.partition("::")
        found = {"check": Path(file).stem, "name": name, "variant": "", "status": status}
        self.results[nodeid] = found | {"detail": detail, "seconds": round(seconds, 3)}
        self._emit({"results": [*self.results.values()]})


def _conclude(results: list[dict[str, Any]], faults: list[str]) -> None:
    if failed := sum(result["status"] in ("failed", "unfinished") for result in results):
        faults = [f"{failed} of {len(results)} failed.", *faults]
    elif not any(result["status"] == "passed" for result in results):
        faults = ["Nothing was checked.", *faults]
    if faults:
        raise EngineError(" ".join(faults))
