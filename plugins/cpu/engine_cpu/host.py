"""The cores that this process may really use: its affinity mask and its cgroups."""

import os
import platform
from pathlib import Path

from engine.plugin import host_resources

_ROOT = Path("/")


def cpu_name(root: Path = _ROOT) -> str:
    for line in read(root / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def core_count(cpus: set[int], root: Path = _ROOT) -> int:
    """The physical cores among `cpus`."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({read(root / topology.format(cpu)) or cpu for cpu in cpus})


def thread_count(cpus: set[int], root: Path = _ROOT) -> int:
    """One thread for each physical core among `cpus`, within the cgroups' quota."""
    threads = core_count(cpus, root)
    return min(threads, host_resources(root=root).cpu_quota or threads)


def read(path: Path) -> str:
    """Empty where the kernel does not offer the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
