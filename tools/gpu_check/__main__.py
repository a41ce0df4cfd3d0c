"""Check and time a GPU, with no network, no model and nothing installed from this checkout."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from platform import python_version
from tempfile import TemporaryDirectory
from typing import Any

from tools.checkout import ROOT, link_checkout
from tools.gpu_check import wheels
from tools.gpu_check.report import VERSION, Stages, figures, markdown, write_json, write_text
from tools.gpu_check.shapes import SHAPES

_NEEDED = ("torch", "numpy", "pluggy", "pydantic")
_OPTIONAL = ("triton", "safetensors", "transformers", "flash-attn", "flashinfer-python", "vllm")
_SECONDS = 470
_LEAST_SECONDS = 15  # With less left, a stage would only import torch.
_REPORT_SECONDS = 2
_WORKER_BYTES = 5 * 2**30  # Of the device's memory, for one process of a correctness stage.
_MOST_WORKERS = 16


class Session:
    """Runs stages in child processes, inside one time limit."""

    def __init__(
        self, scratch: Path, logs: Path, seconds: float, on_change: Callable[[Stages], object]
    ) -> None:
        paths = link_checkout(scratch, ".", "plugins/cuda", "plugins/rocm", "plugins/xpu")
        path = [*map(str, [ROOT, *paths]), *filter(None, [os.environ.get("PYTHONPATH")])]
        (scratch / "tmp").mkdir()
        self._environment = os.environ | {
            "ENGINE_DISK_CACHE": "false",
            "PYTHONPATH": os.pathsep.join(path),
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(scratch / "tmp"),  # A stage that is killed cannot tidy up.
        }
        self._environment.pop("TRITON_INTERPRET", None)
        self._scratch, self._logs, self._on_change = scratch, logs, on_change
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self.stages: Stages = {}

    def skip(self, name: str, reason: str) -> dict[str, Any]:
        return self._record(name, {"status": "not run", "seconds": 0, "error": reason})

    def run(self, name: str, share: float, **arguments: object) -> dict[str, Any]:
        """Give the stage that `name` begins with at most `share` of the whole time."""
        start = time.monotonic()
        if self.stages and self._deadline - start < _LEAST_SECONDS:
            return self._record(name, {"status": "out of time", "seconds": 0})
        end = min(start + share * self._seconds, self._deadline)
        output, log = self._scratch / f"{name}.json", self._logs / f"{name.replace(' ', '-')}.log"
        command = [sys.executable, "-m", "tools.gpu_check.stages", name.split()[0]]

        def so_far(status: str) -> dict[str, Any]:
            found = json.loads(output.read_text()) if output.exists() else {}
            return {"status": status, "seconds": time.monotonic() - start, **found}

        with log.open("w") as sink:
            child = subprocess.Popen(
                [*command, json.dumps(arguments), output],
                env=self._environment,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        try:
            while child.poll() is None and (left := end - time.monotonic()) > 0:
                self._on_change(self.stages | {name: so_far("running")})
                with suppress(subprocess.TimeoutExpired):
                    child.wait(min(left, _REPORT_SECONDS))
            code = child.poll()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With its compilers and probes.
        with suppress(subprocess.TimeoutExpired):
            child.wait(5)  # Until it has gone, its memory is not free for the next.
        stage = so_far("out of time" if code is None else "failed" if code else "passed")
        if any(result["status"] == "failed" for result in stage.get("results", ())):
            stage["status"] = "failed"
        elif code:
            ending = log.read_text(errors="replace").splitlines()[-20:]
            stage.setdefault("error", "\n".join([*ending, f"Exit status {code}."]))
        return self._record(name, stage)

    def _record(self, name: str, stage: dict[str, Any]) -> dict[str, Any]:
        print(f"{name}: {stage['status']} ({stage['seconds']:.0f} s)", file=sys.stderr, flush=True)
        self.stages[name] = stage
        self._on_change(self.stages)
        return stage


def check(
    session: Session, platform: str | None, shapes: list[str], quick: bool, profile: bool = False
) -> bool:
    """Run every stage, the most telling first. True if none that matters failed or overran."""
    machine = session.run("machine", 0.15, platform=platform)
    if machine["status"] != "passed":
        return False
    platform, dtype, free = machine["platform"], machine["dtype"], machine["free_bytes"]
    workers = max(min(len(os.sched_getaffinity(0)), free // _WORKER_BYTES, _MOST_WORKERS), 1)

    def kit(name: str, share: float, dtypes: list[str], quick: bool) -> dict[str, Any]:
        return session.run(
            name, share, platform=platform, dtypes=dtypes, quick=quick, workers=workers
        )

    def timing(stage: str, shape: str, share: float, **arguments: object) -> None:
        name, needed = f"{stage} {shape}", SHAPES[shape].memory_bytes(dtype)
        if needed > free:
            session.skip(name, f"It needs {needed / 2**30:.0f} GiB of free memory.")
        elif stage != "engine" and not find_spec(stage):
            session.skip(name, f"{stage} is not installed.")
        else:
            session.run(name, share, platform=platform, dtype=dtype, shape=shape, **arguments)

    kit("conformance", 0.3, [dtype], quick=True)
    for shape in shapes:  # With the KV cache that a user would get.
        timing("engine", shape, 0.25, settings={"kv_cache_memory_bytes": None}, profile=profile)
    if not quick and (missing := [n for n in ("pytest", "transformers") if not find_spec(n)]):
        session.skip("tests", f"It needs {' and '.join(missing)}.")
    elif not quick:
        session.run("tests", 0.4, platform=platform, workers=workers)
    ok = all(stage["status"] in ("passed", "not run") for stage in session.stages.values())

    # The rest get whatever time is left. A peer's failure is not the engine's.
    for shape in shapes:
        if SHAPES[shape].format is None:
            timing("transformers", shape, 0.15)
    for shape in shapes:
        if SHAPES[shape].format != "int4":
            timing("vllm", shape, 0.4)
    if not quick:
        ok &= session.run("layers", 0.3, platform=platform, dtype=dtype)["status"] != "failed"
        ok &= kit("conformance full", 1, [dtype], quick=False)["status"] != "failed"
    if not quick and (others := [other for other in machine["dtypes"] if other != dtype]):
        ok &= kit("conformance other", 1, others, quick=True)["status"] != "failed"
    return ok


def _versions() -> dict[str, str]:
    found = {"Python": python_version()}
    for name in (*_NEEDED, *_OPTIONAL):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    add = parser.add_argument
    add("--platform", help="default: the best usable GPU")
    add("--shapes", nargs="+", choices=SHAPES, default=["8b", "moe", "8b-fp8"])
    add("--quick", action="store_true", help="only the kit's quick cases, and the timings")
    add("--profile", action="store_true", help="list the kernels of each kind of step")
    add("--seconds", type=int, default=_SECONDS, help=f"the time limit (default: {_SECONDS})")
    add("--output", type=Path, default=Path("build/gpu-check"), help="a folder")
    add("--wheels", type=Path, default=wheels.FOLDER, help="where `make gpu-wheels` put them")
    return parser


def main(scratch: Path) -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if not (brought := wheels.unpack(options.wheels, scratch)) and options.wheels != wheels.FOLDER:
        parser.error(
            f"{options.wheels} has no wheels for Python {python_version()}. Run make gpu-wheels."
        )
    sys.path.insert(0, str(scratch))
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        parser.error(
            f"{sys.executable} lacks {', '.join(missing)}. Install them, set PYTHON, or run "
            "make gpu-wheels on a machine with a network."
        )
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {options.output}: {error.strerror}. Give another --output.")
    shapes = list(dict.fromkeys(options.shapes))
    constants = {"version": VERSION, "versions": _versions(), "wheels": brought}

    def write(stages: Stages, passed: bool | None = None) -> dict[str, Any]:
        rows = figures(stages, shapes)
        ok = bool(passed) and not any(row["met"] is False for row in rows)
        report = constants | {"ok": ok, "finished": passed is not None}
        report |= {"figures": rows, "stages": stages}
        write_json(options.output / "report.json", report)
        write_text(options.output / "report.md", markdown(report))
        return report

    session = Session(scratch, options.output, options.seconds, write)
    passed = check(session, options.platform, shapes, options.quick, options.profile)
    report = write(session.stages, passed)
    print(f"{markdown(report)}\nThe report and the logs are in {options.output}.")
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the stage is ended too.
    try:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            sys.exit(main(Path(folder)))
    except KeyboardInterrupt:
        sys.exit(130)
