"""Rerun and save the benchmarks, then write their figures into the docs.

Each has a process of its own, so one that fails loses no other. Its old results stay until it has
written new ones, so a failure or Ctrl-C loses none.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report
from benchmarks.harness import options
from benchmarks.harness.cache import model_label
from engine import EngineError

_CHECKS = (
    *("sampling", "serving_costs", "busy_neighbour", "shared_prefix", "startup", "footprint"),
    *("host_time", "long_queue", "gguf_quality", "speculation", "lora", "parallel", "pooling"),
    *("images", "compile", "large_model", "loop_modes", "several_models", "disk_cache", "traced"),
)
_LARGER = ("--model", options.LARGER_MODEL)
# Each run's module and flags. Those that matter most come first.
RUNS: dict[str, tuple[str, ...]] = {
    "real_sizes": ("real_sizes", "--rounds", "3"),
    **{name: (name,) for name in ("compare", "quality", *_CHECKS)},
    "compare-larger": ("compare", *_LARGER, "--rounds", "1"),
    "quality-larger": ("quality", *_LARGER),
}


def saved_files(name: str) -> list[Path]:
    module, *flags = RUNS[name]
    larger = f"{module}-{model_label(options.LARGER_MODEL)}.json"
    files = options.RESULTS.glob(f"{module}-*.json")
    return [file for file in files if (file.name == larger) == (options.LARGER_MODEL in flags)]


def succeeds(name: str, output: Path) -> bool:
    module, *flags = RUNS[name]
    command = [sys.executable, "-m", f"benchmarks.{module}", *flags, "--output-dir", str(output)]
    process = subprocess.Popen(command, cwd=options.ROOT)
    try:
        return process.wait() == 0
    finally:
        process.terminate()  # Not a kill: it has servers to end.
        process.wait()


def replace_results(name: str) -> bool:
    """Run one benchmark. Only if it succeeds do its results take the place of the saved ones."""
    build = options.ROOT / "build"
    build.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=build) as scratch:
        output = Path(scratch)
        if not (succeeds(name, output) and (written := list(output.glob("*.json")))):
            return False
        saved = {Path(shutil.move(file, options.RESULTS / file.name)) for file in written}
    for file in set(saved_files(name)) - saved:  # Those of a model that it no longer measures.
        file.unlink()
    return True


def rerun(names: list[str]) -> None:
    failed, start = [], time.monotonic()
    try:
        for name in names:
            print(f"{name}, after {(time.monotonic() - start) / 60:.1f} minutes", file=sys.stderr)
            if not replace_results(name):
                failed.append(name)
    finally:
        report.write_pages()
    if failed:
        raise EngineError(
            "Some failed, and keep their earlier figures. "
            f"Try again: make bench-all ARGS={','.join(failed)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="?",
        type=options.some_of(list(RUNS)),
        default=",".join(RUNS),
        help=f"with commas between; default: all of {', '.join(RUNS)}",
    )
    rerun(parser.parse_args().names)


if __name__ == "__main__":
    options.run_main(main)
