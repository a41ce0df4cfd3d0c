"""The program of a worker process. Its arguments are its socket and its parent's process id."""

import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

from engine.discovery import Plugins, load_plugins
from engine.executor.checkpoints import find_checkpoints
from engine.executor.in_process import create_worker
from engine.executor.preflight import preflight
from engine.executor.transport import (
    HEADER,
    Complete,
    Early,
    Job,
    WorkerLostError,
    answering_rank,
    frame,
)
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.finding import awaits_download, locate_checkpoint
from engine.plugin import EngineError, Pending, StepOutput, StepPlan, Worker

_PR_SET_PDEATHSIG = 1


class _Parent:
    """The other end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._reader = self._socket.makefile("rb")

    def receive(self) -> Any:
        """None once it has hung up."""
        with suppress(ConnectionError):
            if size := int.from_bytes(self._reader.read(HEADER)):
                return pickle.loads(self._reader.read(size))
        return None

    def send(self, message: object) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(frame(message))

    def least(self, number: int) -> int:
        self.send(int(number))
        answer: int | None = self.receive()
        return _exit() if answer is None else answer

    def report(self, error: BaseException, rank: int) -> None:
        text = str(error)
        if not isinstance(error, EngineError):
            traceback.print_exception(error)
            text = f"Worker {rank} failed ({type(error).__name__}: {error})."
        self.send(WorkerLostError(text))


def _checkpoints(job: Job, parent: _Parent, plugins: Plugins) -> list[Checkpoint]:
    """Weights are downloaded once every worker has accepted the model, by one on each host."""
    config, place = job.config, job.rank % len(job.hosts)
    checkpoints = find_checkpoints(config, locate_checkpoint)
    if pending := any(map(awaits_download, checkpoints)):
        platform = plugins.platforms[job.platform]
        preflight(plugins, platform, config, job.placement, checkpoints, job.rank, job.sharers)
    parent.least(0)
    if pending and place == job.hosts.index(job.hosts[place]):
        find_checkpoints(config)
    parent.least(0)
    return find_checkpoints(config) if pending else checkpoints


def _create(job: Job, parent: _Parent) -> Worker:
    plugins = load_plugins()
    if job.platform not in plugins.platforms:
        raise EngineError(f"The platform {job.platform} is gone. Install its plugin again.")
    checkpoints = _checkpoints(job, parent, plugins)

    from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

    from engine.worker.peers import Rendezvous

    store: Any
    if isinstance(job.store, str):
        store = FileStore(job.store)
    else:
        serves, listener = job.listener is not None, job.listener
        store = TCPStore(*job.store, is_master=serves, master_listen_fd=listener)
    place = job.rank % len(job.hosts)
    rendezvous = Rendezvous(place, job.hosts, store, job.address, job.sharers, parent.least)
    platform = plugins.platforms[job.platform]
    return create_worker(
        plugins, platform, job.config, job.placement, checkpoints, job.rank, rendezvous
    )


def _serve(job: Job, parent: _Parent) -> None:
    worker = _create(job, parent)
    capacity = worker.start()
    gc.freeze()  # Or each full collection walks all of torch.
    parent.send(capacity)
    answers = job.rank % len(job.hosts) == answering_rank(job.config)

    def answer(pending: Pending[StepOutput]) -> None:
        try:
            parent.send(pending.result())
        except Exception as error:
            parent.report(error, job.rank)

    # While a device computes one step, the next must be read and launched.
    later = ThreadPoolExecutor(1, "outputs") if capacity.steps_in_flight > 1 else None
    pending = early = None
    while (message := parent.receive()) is not None:
        if isinstance(message, Early):
            worker.submit_early(early := message.plan)
            continue
        if isinstance(message, Complete):
            assert early is not None
            message = message.of(early)
        if isinstance(message, StepPlan):
            pending = worker.submit(message)
            if answers and later:
                later.submit(answer, pending)
            elif answers:
                answer(pending)
            continue
        if pending and not answers:
            pending.result()
        pending, (method, *arguments) = None, message
        parent.send([getattr(worker, method)(*arguments)])
    worker.close()


def _exit() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # A library's own exit handlers might wait for peers that have gone.


def main(descriptor: int, parent_id: int) -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Then a plan's arrival does not push the parent off this core before it has told the rest.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    parent = _Parent(descriptor)
    if os.getppid() == parent_id and (job := parent.receive()):
        try:
            _serve(job, parent)
        except BaseException as error:
            parent.report(error, job.rank)
            while parent.receive() is not None:  # Leaving now would make its peers complain too.
                pass
    _exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
