"""Which cores and which memory each rank gets."""

import platform
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from engine.plugin import EngineError, host_resources
from engine_cpu import host

_MOST_CPUS = 1 << 16
_RESERVE_FROM = 16  # cores. With fewer, one is too large a share to leave to the front end.


@dataclass(frozen=True)
class Binding:
    cpus: tuple[int, ...]
    nodes: tuple[int, ...]
    """Empty where there is no memory to choose between."""


@dataclass(frozen=True)
class Topology:
    """The part of a machine that this process may use."""

    cores: dict[int, list[tuple[int, ...]]]
    """For each NUMA node, each physical core's CPUs."""
    memory_nodes: frozenset[int]
    """The nodes whose memory may be used."""
    quota: int | None
    """How many CPUs' worth of time the cgroups allow."""
    architecture: str

    @classmethod
    def read(
        cls, allowed: Collection[int], root: Path = Path("/"), architecture: str | None = None
    ) -> "Topology":
        system = root / "sys/devices/system"
        node_of = {
            cpu: int(path.parent.name.removeprefix("node"))
            for path in system.glob("node/node[0-9]*/cpulist")
            for cpu in parse_cpus(host.read(path))
        }
        siblings: dict[str | int, list[int]] = defaultdict(list)
        for cpu in sorted(allowed):
            path = system / f"cpu/cpu{cpu}/topology/thread_siblings_list"
            siblings[host.read(path) or cpu].append(cpu)
        cores = defaultdict(list)
        for cpus in siblings.values():
            cores[node_of.get(cpus[0], 0)].append(tuple(cpus))
        listed = re.search(r"Mems_allowed_list:\s*(\S+)", host.read(root / "proc/self/status"))
        memory = frozenset(parse_cpus(listed[1]) if listed else node_of.values())
        return cls(
            dict(sorted(cores.items())),
            memory,
            host_resources(root=root).cpu_quota,
            architecture or platform.machine(),
        )

    def share_out(self, ranks: int, reserve: int | None) -> list[Binding]:
        """A node for each rank; where ranks outnumber nodes, equal parts of one."""
        if reserve is None:
            reserve = int(sum(map(len, self.cores.values())) >= _RESERVE_FROM)
        nodes = sorted(sorted(self.cores, key=lambda node: -len(self.cores[node]))[:ranks])
        cores = {node: list(self.cores[node]) for node in nodes}
        for _ in range(reserve - sum(len(own) for n, own in self.cores.items() if n not in nodes)):
            roomiest = max(reversed(cores.values()), key=len)
            if len(roomiest) == 1:
                raise EngineError(
                    f"--cpu-reserve {reserve} would leave a worker no core of the "
                    f"{sum(map(len, self.cores.values()))} that may be used. Lower it."
                )
            roomiest.pop()
        teams = dict.fromkeys(nodes, 1)
        for _ in range(ranks - len(nodes)):
            teams[max(nodes, key=lambda node: len(cores[node]) / (teams[node] + 1))] += 1
        bindings = []
        for node, size in teams.items():
            for place in range(size):
                start, stop = (len(cores[node]) * at // size for at in (place, place + 1))
                own = cores[node][start : max(stop, start + 1)]  # Ranks may outnumber cores too.
                bindings.append(self._binding(cpu for core in own for cpu in self._threads(core)))
        return bindings

    def follow(self, lists: str, ranks: int) -> list[Binding]:
        """The user's own lists, one for each rank."""
        try:
            wanted = [parse_cpus(part) for part in lists.split("|")]
        except ValueError:
            wanted = [[]]
        if not all(wanted):
            raise EngineError(
                f"--cpu-bind is {lists!r:.80}, but must be auto, none, or a list of CPUs for each "
                "worker, such as 0-3|4-7."
            )
        if len(wanted) != ranks:
            raise EngineError(
                f"--cpu-bind has {len(wanted)} list{'s' * (len(wanted) > 1)} of CPUs for {ranks} "
                f"worker{'s' * (ranks > 1)}. Give one for each, with | between them."
            )
        allowed = {cpu for cores in self.cores.values() for core in cores for cpu in core}
        if outside := {cpu for cpus in wanted for cpu in cpus} - allowed:
            raise EngineError(
                f"--cpu-bind names CPUs {format_cpus(outside)}, but this process may use only "
                f"{format_cpus(allowed)}. Choose among those, or widen its affinity mask."
            )
        return [self._binding(cpus) for cpus in wanted]

    def _threads(self, core: tuple[int, ...]) -> tuple[int, ...]:
        """Those of a core's hardware threads that add to its speed at matmuls."""
        if self.architecture.startswith(("ppc", "s390")):
            return core[:4]
        return core if self.architecture.startswith(("aarch64", "arm")) else core[:1]

    def _binding(self, cpus: Iterable[int]) -> Binding:
        own = set(cpus)
        nodes = {n for n, cores in self.cores.items() if any(own.intersection(c) for c in cores)}
        near = nodes & self.memory_nodes if len(self.memory_nodes) > 1 else ()
        return Binding(tuple(sorted(own)), tuple(sorted(near)))


def parse_cpus(text: str) -> list[int]:
    """Linux's list format: 0-3,8. Raises ValueError."""
    cpus: list[int] = []
    for part in text.split(",") if text.strip() else ():
        first, dash, last = part.partition("-")
        start, stop = int(first), int(last if dash else first)
        if not 0 <= start <= stop < _MOST_CPUS:
            raise ValueError(part)
        cpus += range(start, stop + 1)
    return cpus


def format_cpus(cpus: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(cpus)), key=lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans)
