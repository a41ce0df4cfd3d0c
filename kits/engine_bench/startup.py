"""`startup`: from launching `engine serve` to its first token."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from engine.discovery import given_settings
from engine.models.hub.finding import find_checkpoint
from engine.plugin import Config
from engine_bench.child import running
from engine_bench.client import Client
from engine_bench.launch import launch_engine
from engine_bench.metrics import completed
from engine_bench.options import Launches
from engine_bench.timing import run_load
from engine_bench.workloads import BenchRequest


@dataclass(frozen=True)
class Launch:
    kind: str
    ready_seconds: float
    first_token_seconds: float
    import_torch_seconds: float
    """The floor, timed just before: no launch can be quicker than `python -c "import torch"`."""
    peak_memory_bytes: int | None


def measure_startup(config: Config, launches: Launches) -> Iterator[Launch]:
    """A cold launch has an empty ENGINE_CACHE_DIR, and reads the model from the disk."""
    folder = find_checkpoint(config).folder  # Any download comes before the clock starts.
    settings = given_settings(config)
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(max(launches.num_iters_cold, 1)):
            environment = {"ENGINE_CACHE_DIR": str(Path(scratch, str(index)))}
            if launches.num_iters_cold:
                _evict(folder)
                yield time_launch("cold", settings, environment)
            else:
                time_launch("unmeasured", settings, environment)
        for _ in range(launches.num_iters_warm):
            yield time_launch("warm", settings, environment)


def time_launch(
    kind: str, settings: Mapping[str, object], environment: Mapping[str, str] | None = None
) -> Launch:
    start = time.perf_counter()
    with running([sys.executable, "-P", "-c", "import torch"]) as child:
        if child.process.wait():
            raise child.failure("Importing torch failed")
    floor = time.perf_counter() - start
    with launch_engine({**settings, "served_model_name": "model"}, environment) as server:
        ready = time.perf_counter() - server.launched
        client = Client(server.address, "model", stream=False)
        [timing] = completed(run_load(client.send, [BenchRequest([1], max_tokens=1)]))
        return Launch(kind, ready, timing.end - server.launched, floor, server.peak_memory())


def _evict(folder: Path) -> None:
    """Ask the system to drop these files from its page cache, where it has the call."""
    if sys.platform == "linux":
        for file in filter(Path.is_file, [folder, *folder.glob("*")]):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
