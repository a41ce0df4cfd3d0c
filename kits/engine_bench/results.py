"""The JSON file that a benchmark writes."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import psutil

FORMAT_VERSION = 1


def write_results(file: Path, benchmark: str, body: Mapping[str, object]) -> None:
    document = {
        "version": FORMAT_VERSION,
        "benchmark": benchmark,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "engine": version("engine"),
        "host": describe_host(),
        **body,
    }
    file.write_text(json.dumps(document, indent=1, default=str) + "\n", encoding="utf-8")


def describe_host() -> dict[str, object]:
    """The machine that ran the benchmark's client."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        processor = next(names, processor)
    return {
        "processor": processor,
        "logical_cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
