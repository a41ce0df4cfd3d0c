"""Started copies of a model, wherever their workers run."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from engine.discovery import Plugins, Selection, load_plugins
from engine.executor.checkpoints import find_checkpoints
from engine.executor.device_choice import place, select
from engine.executor.in_process import InProcessWorker, create_worker
from engine.executor.preflight import preflight
from engine.executor.processes import ProcessLauncher
from engine.executor.remote_workers import RemoteWorkers
from engine.executor.revisions import LocalFiles, pinned
from engine.executor.transport import Launcher
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.finding import awaits_download, locate_checkpoint
from engine.models.lora.peft_files import find_adapters
from engine.models.registry import model_spec
from engine.plugin import Capacity, Config, EngineError, Pending, StepOutput, StepPlan

logger = logging.getLogger("engine")

_WAYS = ("tensor", "decode_context", "pipeline", "data")


@dataclass(frozen=True)
class Executor:
    """One copy of the model."""

    config: Config
    checkpoint: Checkpoint
    selection: Selection
    workers: InProcessWorker | RemoteWorkers
    longest: int
    """The most that --max-model-len could be."""

    @property
    def capacity(self) -> Capacity:
        return self.workers.capacity

    @property
    def notes(self) -> dict[str, str]:
        """What was chosen, by topic, for the start-up lines."""
        selection, config = self.selection, self.config
        notes = {"platform": f"{selection.platform.name} ({selection.reason})"}
        if hints := selection.detection.hints:
            notes["hint"] = " ".join(hints)
        if isinstance(self.workers, RemoteWorkers):
            where = "on Ray" if config.distributed_executor_backend == "ray" else "on this host"
            notes["workers"] = f"{config.workers} {where}"
            sizes = {way: getattr(config, f"{way}_parallel_size") for way in _WAYS}
            if ways := [f"{way.replace('_', ' ')} {n}" for way, n in sizes.items() if n > 1]:
                if config.enable_expert_parallel and sizes["tensor"] > 1:
                    ways[0] += " with whole experts"
                notes["workers"] += f" ({', '.join(ways)}); the lines below are the first one's"
        return notes | dict(self.capacity.notes) | self.checkpoint.notes

    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        return self.workers.submit(plan)

    def submit_early(self, plan: StepPlan) -> None:
        self.workers.submit_early(plan)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Run a method of every `Worker`, once the steps in flight are done."""
        return self.workers.call(method, *arguments)

    def close(self) -> None:
        self.workers.close()


def start_executor(config: Config) -> Executor:
    """One copy, whatever --data-parallel-size is."""
    return start_executors(replace(config, data_parallel_size=1))[0]


def start_executors(
    config: Config,
    plugins: Plugins | None = None,
    before_download: Callable[[Checkpoint], None] | None = None,
) -> list[Executor]:
    """`before_download` may refuse a model whose weights are not on disk yet."""
    backend = config.distributed_executor_backend or ("mp" if config.workers > 1 else "uni")
    if backend == "uni" and config.workers > 1:
        raise EngineError(
            f"--distributed-executor-backend uni runs one worker, but the parallel sizes multiply "
            f"to {config.workers}. Leave the flag out."
        )
    if backend == "ray" and not find_spec("ray"):
        raise EngineError(
            "Ray is not installed. Run `pip install ray`, or install engine's `ray` extra."
        )
    if config.enable_expert_parallel and config.tensor_parallel_size == 1:
        logger.warning(
            "--enable-expert-parallel has no effect without --tensor-parallel-size: each copy of "
            "the model holds every expert."
        )
    plugins = plugins or load_plugins()
    selection, config = select(plugins, config)
    # What cannot be served is refused before torch is imported.
    checkpoints, adapters = find_checkpoints(config, locate_checkpoint), find_adapters(config)
    config, pending = pinned(config, checkpoints, adapters), any(map(awaits_download, checkpoints))
    if pending and not config.skip_tokenizer_init:
        checkpoints[0].tokenizer()
    if pending and before_download:
        before_download(checkpoints[0])

    copies: list[InProcessWorker] | list[RemoteWorkers]
    if backend == "uni":
        placement = place(selection, config, 1)[0]
        os.environ.update(placement.environment)
        if pending:
            preflight(plugins, selection.platform, config, placement, checkpoints)
            checkpoints = find_checkpoints(config)
        worker = create_worker(plugins, selection.platform, config, placement, checkpoints)
        copies = [InProcessWorker(worker)]
    else:
        files = LocalFiles(checkpoints, adapters)
        copies = RemoteWorkers.start_all(_launcher(backend, selection, config), config, files)
    longest = min(model_spec(checkpoint).context for checkpoint in checkpoints)
    served = replace(config, max_model_len=copies[0].capacity.limits.max_model_len)
    return [Executor(served, checkpoints[0], selection, each, longest) for each in copies]


def _launcher(backend: str, selection: Selection, config: Config) -> Launcher:
    if backend == "mp":
        return ProcessLauncher(selection, config)
    from engine.executor.ray_cluster import RayLauncher

    return RayLauncher(selection, config)
