"""Start a server on a free local port, and stop it afterwards."""

import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from engine_bench.child import running
from engine_bench.connection import Address

HOST = "127.0.0.1"
_MOST_SECONDS = 3600  # It may have a model to download.


@dataclass(frozen=True)
class Server:
    address: Address
    pid: int
    launched: float
    """By `time.perf_counter`."""

    def peak_memory(self) -> int | None:
        """The most bytes that it has had resident, where the system says."""
        with suppress(OSError):
            for line in Path(f"/proc/{self.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    return int(line.split()[1]) * 1024
        return None


@contextmanager
def launch(
    command: Callable[[int], Sequence[str | Path]], environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Run `command(port)`, and wait until its /health answers."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    launched = time.perf_counter()
    with running(command(port), environment) as child:
        while not _is_healthy(port):
            if child.process.poll() is not None or time.perf_counter() > launched + _MOST_SECONDS:
                raise child.failure("The server did not start")
            time.sleep(0.01)
        yield Server(Address(f"{HOST}:{port}"), child.process.pid, launched)


def _is_healthy(port: int) -> bool:
    try:
        with closing(HTTPConnection(HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False


@contextmanager
def launch_engine(
    settings: Mapping[str, object], environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Run `engine serve` with these settings."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        json.dump(dict(settings), file, default=str, ensure_ascii=False)  # JSON is YAML.
        file.flush()
        serve = [sys.executable, "-P", "-m", "engine", "serve", "--config", file.name]
        env = {"ENGINE_API_KEY": "", "ENGINE_DISK_CACHE": "false", **(environment or {})}
        with launch(lambda port: [*serve, f"--host={HOST}", f"--port={port}"], env) as up:
            yield up
