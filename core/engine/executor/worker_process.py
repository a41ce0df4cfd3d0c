"""A worker in a process of its own.

It is sent its `WorkerConfig`. It may then send numbers, and each time gets back the least that any
worker sent, until it sends its `Capacity`. After that it gets tuples of a method and its arguments.
One rank answers "submit", and "complete", which brings what an early plan lacked. Every rank
answers the other methods, but for "submit_early", with a list of the one result.
"""

import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from engine.discovery import Plugins, load_plugins
from engine.executor.checkpoints import find_checkpoints
from engine.executor.child_process import Channel, ChildProcess, HungUpError, as_loss
from engine.executor.executor import create_worker
from engine.executor.preflight import preflight
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.finding import awaits_download, locate_checkpoint
from engine.plugin import Config, EngineError, Pending, Placement, Platform, StepOutput, Worker


@dataclass(frozen=True)
class WorkerConfig:
    platform: str
    config: Config
    placement: Placement
    rank: int
    """Over all copies of the model."""
    hosts: tuple[str, ...]
    """Of each worker of its copy."""
    sharers: int
    """How many workers take their memory from its device, itself included."""
    store: str | tuple[str, int]
    """Where they meet: a file, or the first one's address and port."""
    listener: int | None = None
    """For the first one, the descriptor of the socket that listens there."""
    address: str = "127.0.0.1"
    """Where its peers reach it."""

    @property
    def rank_in_copy(self) -> int:
        return self.rank % len(self.hosts)


def start_worker(
    own: WorkerConfig, folder: str, environment: Mapping[str, str], shared: Sequence[int]
) -> ChildProcess:
    name, timeout = f"Worker {own.rank}", own.config.worker_timeout
    environment = {**environment, **own.placement.environment}
    return ChildProcess(name, __name__, timeout, folder, environment, shared)


def answering_rank(config: Config) -> int:
    """The rank of a copy that answers plans: the first of the last stage."""
    stage = config.tensor_parallel_size * config.decode_context_parallel_size
    return stage * (config.pipeline_parallel_size - 1)


def installed_platform(plugins: Plugins, name: str) -> Platform:
    """In a child process, the platform that its parent selected."""
    if name not in plugins.platforms:
        raise EngineError(f"The platform {name} is gone. Install its plugin again.")
    return plugins.platforms[name]


def serve(parent: Channel) -> None:
    if sys.platform == "linux":
        # Then a plan's arrival does not push the parent off this core before it has told the rest.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    own: WorkerConfig = parent.receive()
    worker = _create(own, parent)
    capacity = worker.start()
    gc.freeze()  # Or each full collection walks all of torch.
    parent.send(capacity)
    with suppress(HungUpError):
        _run_steps(worker, own, parent)
    worker.close()


def _run_steps(worker: Worker, own: WorkerConfig, parent: Channel) -> None:
    def answer(pending: Pending[StepOutput]) -> None:
        try:
            parent.send(pending.result())
        except Exception as error:
            parent.send(as_loss(error, f"Worker {own.rank}"))

    # The next plan must be read while a device computes this one, or a long output is on its way.
    outputs = ThreadPoolExecutor(1, "outputs")
    pending = early = None
    while True:
        match parent.receive():
            case "submit_early", early:
                worker.submit_early(early)
                continue
            case "submit", plan:
                pending = worker.submit(plan)
            case "complete", kept, edits, masks if early:
                pending = worker.submit(replace(early, kept_edits=kept, edits=edits, masks=masks))
            case method, *arguments:
                if pending:
                    pending.result()
                pending = None
                parent.send([getattr(worker, method)(*arguments)])
        if pending and own.rank_in_copy == answering_rank(own.config):
            outputs.submit(answer, pending)
            pending = None


def _create(own: WorkerConfig, parent: Channel) -> Worker:
    def least(number: int) -> int:
        parent.send(int(number))
        return int(parent.receive())

    plugins = load_plugins()
    platform = installed_platform(plugins, own.platform)
    checkpoints = _checkpoints(own, plugins, platform, least)

    from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

    from engine.worker.peers import Rendezvous

    store: Any
    if isinstance(own.store, str):
        store = FileStore(own.store)
    else:
        serves = own.listener is not None
        store = TCPStore(*own.store, is_master=serves, master_listen_fd=own.listener)
    rendezvous = Rendezvous(own.rank_in_copy, own.hosts, store, own.address, own.sharers, least)
    return create_worker(
        plugins, platform, own.config, own.placement, checkpoints, own.rank, rendezvous
    )


def _checkpoints(
    own: WorkerConfig, plugins: Plugins, platform: Platform, least: Callable[[int], int]
) -> list[Checkpoint]:
    """Weights are downloaded once every worker has accepted the model, by one on each host."""
    config, rank = own.config, own.rank_in_copy
    checkpoints = find_checkpoints(config, locate_checkpoint)
    if pending := any(map(awaits_download, checkpoints)):
        preflight(plugins, platform, config, own.placement, checkpoints, own.rank, own.sharers)
    least(0)
    if pending and rank == own.hosts.index(own.hosts[rank]):
        find_checkpoints(config)
    least(0)
    return find_checkpoints(config) if pending else checkpoints
