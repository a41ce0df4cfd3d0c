"""Capturing a step on the CPU: record it once, and replay it in one native call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from engine.plugin import Bucket, GraphWrapper, Limits, Ops, Step, record
from engine_cpu.arena import Arena
from engine_cpu.coverage import has_kernel
from engine_cpu.fusion import rewrite
from engine_cpu.kernels import Kernels
from engine_cpu.pages import Slabs
from engine_cpu.replay import Replay


class NativeReplay(GraphWrapper):
    several_outputs = True

    def __init__(self, kernels: Kernels, ops: Ops) -> None:
        self._kernels = kernels
        self._ops = ops
        self._in_python: set[str] = set()

    def buckets(self, limits: Limits) -> list[Bucket]:
        """One is enough: the kernels read the live counts, so padding costs nothing."""
        return [Bucket.largest(limits)]

    def capture(self, step: Step, bucket: Bucket) -> Callable[[], Tensor]:
        recording = rewrite(record(step, self._ops, has_kernel))
        arena = Arena(Slabs().take, step.counts)
        replay = Replay(self._kernels, self._ops, recording, step.inputs, arena)
        self._in_python |= replay.in_python

        def run() -> Any:
            replay.run()
            return replay.outputs if len(replay.outputs) > 1 else replay.outputs[0]

        return run

    def describe(self) -> str:
        if self._in_python:
            return f"replayed in parts, with {', '.join(sorted(self._in_python))} run from Python"
        return "each step replayed in one native call"
