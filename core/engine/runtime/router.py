"""Starting a loop for each copy of a model, and sharing requests out among them."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from engine.executor import ResolvedModel, start_executors
from engine.models.registry import model_spec
from engine.plugin import Capacity
from engine.runtime.loop import Loop
from engine.runtime.mailbox import OnOutput, SequenceGroup
from engine.runtime.stats import LoopStats
from engine.runtime.turns import Turns
from engine.scheduler import FinishReason, Scheduler, Sequence, choose_speculation

# For the sake of a cached prefix, a copy may be this much busier than the idlest.
_EXTRA_SEQUENCES = 2
_EXTRA_SHARE = 0.25


class StartReport(NamedTuple):
    """What is known only once the workers have started."""

    capacity: Capacity
    block_bytes: int
    max_model_len: int
    notes: dict[str, str]


class ReplicaRouter:
    """Several loops, with the methods of one. Each has its own scheduler and cache."""

    def __init__(self, loops: list[Loop]) -> None:
        self.loops = loops
        self._choosing = threading.Lock()

    @property
    def stopped(self) -> str | None:
        reasons = [loop.stopped for loop in self.loops]
        return reasons[-1] if all(reasons) else None

    def add(self, groups: list[SequenceGroup]) -> None:
        with self._choosing:
            alive = self._serving() or self.loops
            loops = [loop for loop in alive if loop.ready] or alive
            loads = {loop: loop.load for loop in loops}
            shares: dict[Loop, list[SequenceGroup]] = {}
            for group in groups:
                loop = _choose(group.seqs[0], loads)
                loads[loop] += len(group.seqs)
                shares.setdefault(loop, []).append(group)
            for loop, share in shares.items():
                loop.add(share)

    def finish(self, seqs: list[Sequence], reason: FinishReason) -> None:
        for loop in self.loops:
            loop.finish(seqs, reason)

    def call(self, method: str, *arguments: object) -> list[Any]:
        with ThreadPoolExecutor(len(self.loops)) as pool:
            futures = [pool.submit(loop.call, method, *arguments) for loop in self.loops]
        return [result for future in futures for result in future.result()]

    def stats(self) -> LoopStats:
        """If any copy is stalled, asleep or stopped, so is the whole. One that waits for a
        cluster's node stops it only if no other serves."""
        each, counts = [loop.stats() for loop in self.loops], Counter[str]()
        for stats in each:
            counts.update(stats.counts)
        reasons = [loop.stopped for loop in self.loops]
        if not self._serving():
            reasons += [stats.stopped for stats in each]
        return LoopStats(
            counts,
            busy_since=min(filter(None, (stats.busy_since for stats in each)), default=None),
            ready=all(stats.ready for stats in each),
            asleep=any(stats.asleep for stats in each),
            stopped=next(filter(None, reasons), None),
        )

    def stop(self) -> None:
        for loop in self.loops:
            loop.stop()

    def join(self) -> None:
        for loop in self.loops:
            loop.join()

    def _serving(self) -> list[Loop]:
        return [loop for loop in self.loops if not (loop.stopped or loop.unavailable)]


def _choose(seq: Sequence, loads: dict[Loop, int]) -> Loop:
    """Of the copies that are not much busier than any other, the one with most of the prompt."""
    least = min(loads.values())
    most = least + max(_EXTRA_SEQUENCES, least * _EXTRA_SHARE)
    free = [loop for loop, load in loads.items() if load <= most]
    return max(free, key=lambda loop: (loop.scheduler.cached_length(seq), -loads[loop]))


def start_loops(
    model: ResolvedModel, on_output: OnOutput, turns: int | None = None
) -> tuple[Loop | ReplicaRouter, StartReport]:
    """They run on threads of this process. `turns` is the file of `Turns`."""
    first, *_ = executors = start_executors(model)
    try:
        schedulers = [
            Scheduler.from_config(e.config, e.capacity, e.submit, e.submit_early, e.transfer)
            for e in executors
        ]
        longest = min(scheduler.max_model_len for scheduler in schedulers)
        report = StartReport(first.capacity, first.block_bytes, longest, first.notes)
        if model_spec(first.checkpoint).task == "generate":
            report.notes["speculation"] = choose_speculation(first.config, first.capacity)[1]
    except BaseException:
        for executor in executors:
            executor.close()
        raise
    loops = [
        Loop(*copy, on_output, Turns(turns)) for copy in zip(schedulers, executors, strict=True)
    ]
    return loops[0] if len(loops) == 1 else ReplicaRouter(loops), report
