"""The keys of the JSON that commands print and store, found by running them on a tiny model."""

import io
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from engine.cli import app
from tools.surface.facts import RELEASED, Fact

MODEL = RELEASED / "0.1/model"
STORED = RELEASED / "0.1/stored"
_TINY = (str(MODEL), "--load-format=dummy", "--platform=cpu", "--kv-cache-memory-bytes=4M")
# The keys in these are data, such as the names of what is installed.
_OPEN = {
    *("body", "details", "environment", "errors", "factors", "incomplete_details"),
    *("priorities", "refusals", "settings", "traceEvents", "varied", "versions"),
}


def key_facts(subject: str, value: object) -> Iterator[Fact]:
    is_version = subject.endswith(" version") and isinstance(value, int)
    yield subject, [f"version={value}"] if is_version else []
    if subject.rpartition(" ")[2] in _OPEN or subject.endswith("[] logprobs top_logprobs"):
        return  # A completion's alternatives have tokens for keys.
    if isinstance(value, dict):
        for key, item in value.items():
            yield from key_facts(f"{subject} {key}", item)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict):
                yield from key_facts(f"{subject} []", item)


def printed_facts() -> Iterator[Fact]:
    commands = {
        "backends": (),
        "cache list": (),
        "doctor": _TINY,
        "plugin check": ("cpu", "--only=detection"),
    }
    for command, arguments in commands.items():
        with (
            patch.dict(os.environ, ENGINE_CACHE_DIR=str(STORED / "cache")),
            redirect_stdout(io.StringIO()) as printed,
            suppress(SystemExit),
        ):
            app.run([*command.split(), *arguments, "--json"])
        yield from key_facts(f"json {command.replace(' ', '-')}", json.loads(printed.getvalue()))


def file_facts(folder: Path) -> Iterator[Fact]:
    """These take half a minute."""

    def run(*arguments: str, status: int = 0) -> None:
        environment = os.environ | {"ENGINE_CACHE_DIR": str(folder)}
        command = [sys.executable, "-m", "engine", *arguments, *_TINY]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode != status:
            raise RuntimeError(f"`engine {' '.join(arguments)}` failed:\n{done.stderr}")

    lengths = "--input-len=8 --output-len=240"  # A reply in one chunk would have no gaps.
    for arguments in (
        f"latency {lengths} --num-iters=1 --compile --compile-backend=eager",
        f"sweep {lengths} --num-prompts=2 --max-concurrency=1 --goodput=ttft:500",
        "startup --num-iters-cold=0 --num-iters-warm=1",
    ):
        run("bench", *arguments.split(), "--output-json=bench.json")
        yield from key_facts("file bench", json.loads((folder / "bench.json").read_text()))
    for entry in folder.glob("compile/*/entry.json"):
        yield from key_facts("file compile-cache", json.loads(entry.read_text()))
    files = ("-i", str(STORED / "batch.jsonl"), "-o", "out")
    run("run-batch", "--served-model-name=tiny", *files, status=1)  # Its last line is bad.
    for line in (folder / "out").read_text().splitlines():
        yield from key_facts("file batch-output", json.loads(line))
