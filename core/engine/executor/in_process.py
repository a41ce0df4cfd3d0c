"""A worker in the caller's process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.discovery import Plugins
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.plugin import (
    Config,
    Pending,
    Placement,
    Platform,
    StepOutput,
    StepPlan,
    Worker,
    hookimpl,
)

if TYPE_CHECKING:
    from engine.worker.peers import Rendezvous


def create_worker(
    plugins: Plugins,
    platform: Platform,
    config: Config,
    placement: Placement,
    checkpoints: Sequence[Checkpoint],
    rank: int = 0,
    rendezvous: Rendezvous | None = None,
) -> Worker:
    """Core's worker, inside whatever the plugins wrap around it."""

    class Core:
        @hookimpl(trylast=True)
        def engine_create_worker(self) -> Worker:
            from engine.worker.worker import ModelWorker

            backends = plugins.attention_backends
            return ModelWorker(platform, config, placement, checkpoints, backends, rank, rendezvous)

    plugins.register(Core())
    worker: Worker = plugins.hook.engine_create_worker(
        platform=platform, config=config, placement=placement, rank=rank
    )
    return worker


class InProcessWorker:
    """Nothing can replace it: a crash takes the caller along."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._last: Pending[StepOutput] | None = None
        try:
            self.capacity = worker.start()
        except BaseException:
            worker.close()
            raise
        self.block_bytes = self.capacity.block_bytes

    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        self._last = self._worker.submit(plan)
        return self._last

    def submit_early(self, plan: StepPlan) -> None:
        self._worker.submit_early(plan)

    def call(self, method: str, *arguments: object) -> list[Any]:
        last, self._last = self._last, None
        if last is not None:
            last.result()
        return [getattr(self._worker, method)(*arguments)]

    def close(self) -> None:
        self._last = None
        self._worker.close()
