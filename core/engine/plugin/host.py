"""What this process may use of the host, within its own limits and those of its cgroups."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class HostResources:
    """The host as a container sees it."""

    memory_bytes: int
    free_bytes: int
    """What this process can still allocate. Cached files count as free."""
    cpu_quota: int | None
    """How many whole CPUs' worth of time it may use, at least 1. None: there is no limit."""


def host_resources(*, root: Path = Path("/")) -> HostResources:
    """Read them now. `root` is where the cgroups' /proc and /sys are found."""
    return HostResources(*_memory(root), _cpu_quota(root))


def _memory(root: Path) -> tuple[int, int]:
    import psutil

    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    versions = (
        ("memory.max", "memory.current", ""),
        ("memory.high", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for group in _cgroups("memory", root):
        for limit_file, usage_file, prefix in versions:
            if (limit := _read(group / limit_file)).isdigit():
                stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                cached = sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                used = max(int(_read(group / usage_file) or 0) - cached, 0)
                total, free = min(total, int(limit)), min(free, max(int(limit) - used, 0))
    return total, min([free, *_mappable(root)])


def _mappable(root: Path) -> Iterator[int]:
    """What is left under each limit that counts memory when it is mapped, touched or not."""
    mapped = _sizes(root / "proc/self/status")
    for kind, name in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY and name in mapped:
            yield max(limit - mapped[name], 0)
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        machine = _sizes(root / "proc/meminfo")
        yield max(machine["CommitLimit"] - machine["Committed_AS"], 0)


def _sizes(path: Path) -> dict[str, int]:
    """In bytes, from lines such as "VmSize:  1024 kB"."""
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].removesuffix(":"): int(row[1]) << 10 for row in rows if row[2:] == ["kB"]}


def _cpu_quota(root: Path) -> int | None:
    limits = []
    for group in _cgroups("cpu", root):
        v1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        time, _, period = (_read(group / "cpu.max") or v1).partition(" ")
        if time.isdigit():  # No limit reads "max" or "-1".
            # Rounded down: threads that outrun the quota are all stopped until the period ends.
            limits.append(max(int(time) // int(period), 1))
    return min(limits, default=None)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in v1 and in v2."""
    paths = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            # A container may have only its own subtree mounted.
            inside = paths[kind].is_relative_to(mount[3])
            below = paths[kind].relative_to(mount[3]) if inside else PurePosixPath()
            yield from (root / mount[4].lstrip("/") / part for part in (below, *below.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
