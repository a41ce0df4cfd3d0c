"""What is slow to make is made once, in the user's cache folder."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from engine.graph.compile.store import cache_folder
from engine.models.hub.finding import find_checkpoint
from engine.plugin import Config, EngineError


def peers_folder() -> Path:
    folder = cache_folder().with_name("peers")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def model_folder(model: str) -> Path:
    """A model's files, downloaded if need be."""
    return find_checkpoint(Config(model)).folder


def model_label(model: str) -> str:
    return Path(model).name


@contextmanager
def making(target: Path, what: str) -> Iterator[Path]:
    """Give a path to fill, which becomes `target` only if the block succeeds."""
    print(f"Once only: {what}", file=sys.stderr)
    partial = target.with_name(f"partial-{os.getpid()}-{target.name}")
    try:
        yield partial
        partial.rename(target)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
    """Run a set-up command and return its output, which is shown only if it fails."""
    done = subprocess.run(
        command,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode:
        line = " ".join(map(str, command))
        raise EngineError(f"`{line}` failed:\n{done.stdout[-3000:]}")
    return done.stdout
