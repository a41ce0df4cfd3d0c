"""A benchmark's child processes. They print to a log, and end with the block that started them."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from engine.plugin import EngineError

T = TypeVar("T")

_STOP_SECONDS = 3


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def failure(self, what: str) -> EngineError:
        self.log.seek(0)
        said = self.log.read()[-2000:].decode(errors="replace").strip()
        return EngineError(f"{what}. It said:\n{said}")


@contextmanager
def running(
    command: Sequence[str | Path], environment: Mapping[str, str] | None = None
) -> Iterator[Child]:
    env = {**os.environ, **(environment or {})}
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield Child(child, log)
        finally:
            child.terminate()
            try:
                child.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()


def call_in_child(function: Callable[..., T], *arguments: object) -> T:
    """For work that opens a device, which a server's client must not hold."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, arguments)))
        with running([sys.executable, "-P", "-m", __name__, file]) as child:
            if status := child.process.wait():
                raise child.failure(f"The process that measures ended with status {status}")
        result: T | EngineError = pickle.loads(file.read_bytes())
    if isinstance(result, EngineError):
        raise result
    return result


def _answer(file: Path) -> None:
    # Interrupted once, by the parent, so that it can clean up.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    function, arguments = pickle.loads(file.read_bytes())
    try:
        result = function(*arguments)
    except EngineError as error:
        result = EngineError(str(error))
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
