"""An executor runs plans on the workers of one copy of a model."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

from engine.discovery import Plugins, Selection
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.finding import awaits_download, locate_checkpoint
from engine.models.lora.peft_files import Adapter
from engine.plugin import (
    Capacity,
    Config,
    EngineError,
    Pending,
    Placement,
    Platform,
    StepOutput,
    StepPlan,
    StoreState,
    Transfers,
    Worker,
    hookimpl,
)

if TYPE_CHECKING:
    from engine.worker.peers import Rendezvous

_WAYS = ("tensor", "decode_context", "pipeline", "data")


@dataclass(frozen=True)
class ResolvedModel:
    """What is known of a model before a device is opened, or a weight downloaded."""

    config: Config
    """With the platform's defaults filled in, and names on the hub tied to their commits."""
    plugins: Plugins
    selection: Selection
    checkpoints: Sequence[Checkpoint]
    """The model's, and then its draft model's."""
    adapters: Sequence[Adapter]

    @cached_property
    def awaits_download(self) -> bool:
        """As it was before the workers started."""
        return any(map(awaits_download, self.checkpoints))

    def downloaded_checkpoint(self) -> Checkpoint:
        """The model's, for when the workers have started."""
        return locate_checkpoint(self.config) if self.awaits_download else self.checkpoints[0]


class Executor(ABC):
    capacity: Capacity
    block_bytes: int
    """The most that a block takes on any one worker."""

    def __init__(self, model: ResolvedModel) -> None:
        self.model = model
        self.checkpoint = model.checkpoints[0]
        self.abandoned = threading.Event()
        """Any thread may set it, to end a wait for other processes with `WorkerLostError`."""

    @property
    def config(self) -> Config:
        return replace(self.model.config, max_model_len=self.capacity.limits.max_model_len)

    @property
    def notes(self) -> dict[str, str]:
        """What was chosen, by topic, for the start-up lines."""
        selection, config = self.model.selection, self.model.config
        notes = {"platform": f"{selection.platform.name} ({selection.reason})"}
        if hints := selection.detection.hints:
            notes["hint"] = " ".join(hints)
        if not isinstance(self, LocalExecutor):
            where = "on Ray" if config.distributed_executor_backend == "ray" else "on this host"
            notes["workers"] = f"{config.workers} {where}"
            sizes = {way: getattr(config, f"{way}_parallel_size") for way in _WAYS}
            if ways := [f"{way.replace('_', ' ')} {n}" for way, n in sizes.items() if n > 1]:
                if config.enable_expert_parallel and sizes["tensor"] > 1:
                    ways[0] += " with whole experts"
                notes["workers"] += f" ({', '.join(ways)}); the lines below are the first one's"
        return notes | dict(self.capacity.notes) | self.checkpoint.notes

    @abstractmethod
    def submit(self, plan: StepPlan) -> Pending[StepOutput]: ...

    @abstractmethod
    def submit_early(self, plan: StepPlan) -> None: ...

    @abstractmethod
    def call(self, method: str, *arguments: object) -> list[Any]:
        """Run a method of every `Worker`, once the steps in flight are done."""

    def transfer(self, transfers: Transfers) -> StoreState:
        """What all of the workers have done."""
        states: list[StoreState] = self.call("transfer", transfers)
        return reduce(StoreState.__and__, states)

    @abstractmethod
    def check(self) -> None:
        """Wait for the steps in flight, and raise if a worker is lost."""

    def restart(self) -> None:
        """Replace all of the workers. The new ones have the same capacity, and an empty cache."""
        raise EngineError("A worker in the loop's own process cannot be replaced.")

    @abstractmethod
    def close(self) -> None: ...


class LocalExecutor(Executor):
    """One worker, in this process."""

    def __init__(self, model: ResolvedModel, placement: Placement) -> None:
        super().__init__(model)
        self._last: Pending[StepOutput] | None = None
        self.worker = create_worker(
            model.plugins, model.selection.platform, model.config, placement, model.checkpoints
        )
        try:
            self.capacity = self.worker.start()
        except BaseException:
            self.worker.close()
            raise
        self.block_bytes = self.capacity.block_bytes

    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        self._last = self.worker.submit(plan)
        return self._last

    def submit_early(self, plan: StepPlan) -> None:
        self.worker.submit_early(plan)

    def call(self, method: str, *arguments: object) -> list[Any]:
        self.check()
        return [getattr(self.worker, method)(*arguments)]

    def check(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def close(self) -> None:
        self._last = None
        self.worker.close()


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
