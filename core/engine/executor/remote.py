"""An executor whose workers have processes of their own, on this host or on a cluster."""

import math
import os
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, Protocol

from numpy import ndarray

from engine.executor.child_process import WorkerLostError
from engine.executor.device_choice import count_sharers, place
from engine.executor.executor import Executor, ResolvedModel
from engine.executor.revisions import LocalFiles
from engine.executor.worker_process import WorkerConfig, answering_rank, start_worker
from engine.plugin import Capacity, EngineError, Limits, Pending, StepOutput, StepPlan

CLOSE_SECONDS = 3.0
POLL_SECONDS = 0.25  # Between looks at `abandoned`, and at the other ranks.
_LOAD_ALLOWANCE = 10  # Loading again may take this many times as long as it first did.
_TILE_PIXELS = 1_000_000  # A step gets one more --worker-timeout for so many.


class WorkerHandle(Protocol):
    """A `ChildProcess`, or a stand-in for one on another host."""

    def send(self, message: object) -> None: ...
    def receive(self, seconds: float) -> Any: ...
    def failure(self) -> WorkerLostError | None: ...
    def hang_up(self) -> None: ...
    def close(self, patience: float) -> None: ...


class Launcher(Protocol):
    def launch(
        self, ranks: range, workers: list[WorkerHandle], abandoned: threading.Event
    ) -> list[WorkerConfig]:
        """Start a process for each rank. They go into `workers`, whose owner closes them. Once
        `abandoned` is set, nothing waits for another host."""

    def close(self) -> None: ...


class ProcessLauncher:
    """Launches workers here, in the folder and environment that the engine started in."""

    def __init__(self, model: ResolvedModel) -> None:
        self._model = model
        self._placements = place(model.selection, model.config, model.config.workers)
        self._surroundings = os.getcwd(), dict(os.environ)
        self._folders = ExitStack()

    def launch(
        self, ranks: range, workers: list[WorkerHandle], abandoned: threading.Event
    ) -> list[WorkerConfig]:
        with ExitStack() as stack:
            if sys.platform == "linux":  # A file with no name cannot be left behind.
                shared = [os.memfd_create("store")]
                stack.callback(os.close, *shared)
                store = f"/proc/self/fd/{shared[0]}"
            else:
                folder = self._folders.enter_context(tempfile.TemporaryDirectory())
                store, shared = os.path.join(folder, "store"), []
            configs = [self._config(rank, len(ranks), store) for rank in ranks]
            workers.extend(start_worker(each, *self._surroundings, shared) for each in configs)
            return configs

    def close(self) -> None:
        self._folders.close()

    def _config(self, rank: int, size: int, store: str) -> WorkerConfig:
        platform, places = self._model.selection.platform.name, self._placements
        hosts, sharers = ("",) * size, count_sharers(places, rank)
        return WorkerConfig(platform, self._model.config, places[rank], rank, hosts, sharers, store)


class RemoteExecutor(Executor):
    """Every rank gets every plan, and one answers. Any method may raise `WorkerLostError`; after
    that, only `restart` and `close` work."""

    def __init__(
        self, model: ResolvedModel, launcher: Launcher, index: int, copies: set["RemoteExecutor"]
    ) -> None:
        """The last of `copies` to close also closes the launcher."""
        super().__init__(model)
        size = model.config.workers // model.config.data_parallel_size
        self._ranks = range(index * size, (index + 1) * size)  # Over all copies.
        self._answering_rank = answering_rank(model.config)
        self._launcher = launcher
        self._files = LocalFiles(model.checkpoints, model.adapters)
        self._copies = copies
        self._load_seconds = math.inf
        self._agreed: list[int] = []  # The numbers that the workers agreed on at first.
        self._workers: list[WorkerHandle] = []
        self._unanswered: deque[_RemoteOutput] = deque()
        self._early: StepPlan | None = None
        copies.add(self)

    @classmethod
    def start_all(cls, model: ResolvedModel, launcher: Launcher) -> list[Executor]:
        """All copies start together, so that they can share out a host's memory."""
        began, agreed, still_open = time.monotonic(), list[int](), set[RemoteExecutor]()
        count = model.config.data_parallel_size
        copies = [cls(model, launcher, index, still_open) for index in range(count)]
        try:
            for copy in copies:
                copy._launch(again=False)
            while isinstance((replies := [copy._receive_all() for copy in copies])[0][0], int):
                agreed.append(min(map(min, replies)))
                for copy in copies:
                    copy._send(agreed[-1])
            for copy, capacities in zip(copies, replies, strict=True):
                copy.capacity = _common_capacity(capacities)
                copy.block_bytes = max(each.block_bytes for each in capacities)
                copy._agreed, copy._load_seconds = agreed, reload_seconds(model, began)
        except BaseException:
            for copy in copies:
                copy.close(patience=0)
            raise
        return [*copies]

    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        early, self._early = self._early, None
        if early and early.token_ids is plan.token_ids:  # Sleep or a restart drops one.
            self._send(("complete", plan.kept_edits, plan.edits, plan.masks))
        else:
            self._send(("submit", plan))
        seconds = self.model.config.worker_timeout * patience_for(i.pixels for i in plan.images)
        self._unanswered.append(output := _RemoteOutput(self._read_output, seconds))
        return output

    def submit_early(self, plan: StepPlan) -> None:
        self._send(("submit_early", plan))
        self._early = plan

    def call(self, method: str, *arguments: object) -> list[Any]:
        self._files.before_call(method, arguments)
        try:
            self.check()
            self._send((method, *arguments))
            return [result for (result,) in self._receive_all()]
        except WorkerLostError:
            self._stop(0)
            raise

    def check(self) -> None:
        while self._unanswered:
            self._read_output()
        self._raise_failure()

    def restart(self) -> None:
        self._stop(0)
        try:
            self._files.check()
            self._launch(again=True)
            for answer in self._agreed:
                self._receive_all()
                self._send(answer)
            capacity = _common_capacity(self._receive_all())
            if replace(capacity, notes={}) != replace(self.capacity, notes={}):
                raise EngineError("The model or the devices are not what they were at start-up.")
            self._files.check()
        except BaseException:
            self._stop(0)
            raise

    def close(self, patience: float = CLOSE_SECONDS) -> None:
        self._stop(patience)
        self._copies.discard(self)
        if not self._copies:
            self._launcher.close()

    def _launch(self, again: bool) -> None:
        configs = self._launcher.launch(self._ranks, self._workers, self.abandoned)
        for worker, config in zip(self._workers, configs, strict=True):
            # Later, the other copies have taken their shares already.
            worker.send(replace(config, sharers=1) if again else config)

    def _stop(self, patience: float) -> None:
        workers, self._workers, deadline = self._workers, [], time.monotonic() + patience
        self._unanswered.clear()
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            worker.close(max(deadline - time.monotonic(), 0))

    def _running(self) -> list[WorkerHandle]:
        if not self._workers:
            raise WorkerLostError("The workers have been stopped.")
        return self._workers

    def _send(self, message: object) -> None:
        for worker in self._running():
            worker.send(message)

    def _receive(self, rank: int, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while (message := self._running()[rank].receive(POLL_SECONDS)) is None:
            self._raise_failure()
            if self.abandoned.is_set():
                raise WorkerLostError("The engine has been closed.")
            if time.monotonic() >= deadline:
                raise too_slow(seconds)
        if isinstance(message, WorkerLostError):
            self._raise_failure(message)
        return message

    def _raise_failure(self, reported: WorkerLostError | None = None) -> None:
        """A death is raised first, since it makes its peers fail too."""
        for failure in [reported, *(worker.failure() for worker in self._running())]:
            if failure:
                raise failure

    def _receive_all(self) -> list[Any]:
        return [self._receive(rank, self._load_seconds) for rank in range(len(self._workers))]

    def _read_output(self) -> None:
        value = self._receive(self._answering_rank, self._unanswered[0].seconds)
        self._unanswered.popleft().value = value


class _RemoteOutput:
    def __init__(self, read_next: Callable[[], None], seconds: float) -> None:
        self._read_next = read_next
        self.seconds = seconds
        self.value: StepOutput | None = None

    def result(self) -> StepOutput:
        while self.value is None:
            self._read_next()
        return self.value


def patience_for(tiles: Iterable[ndarray]) -> float:
    """A factor for --worker-timeout. A tile is encoded in one step, however large it is."""
    return 1 + max((math.prod(tile.shape[:2]) for tile in tiles), default=0) / _TILE_PIXELS


def reload_seconds(model: ResolvedModel, began: float) -> float:
    """How long a model that has just loaded may take to load again."""
    return model.config.worker_timeout + _LOAD_ALLOWANCE * (time.monotonic() - began)


def too_slow(seconds: float) -> WorkerLostError:
    return WorkerLostError(
        f"The workers gave no answer in {seconds:.0f} s. If they are only slow, raise "
        "--worker-timeout."
    )


def _common_capacity(capacities: Sequence[Capacity]) -> Capacity:
    """What all of them can do."""
    first = capacities[0]
    if len({(each.block_size, each.tables) for each in capacities}) > 1:
        sizes = sorted({each.block_size for each in capacities})
        raise EngineError(
            f"The workers' KV caches differ (blocks of {sizes} tokens). Set --block-size and "
            "--attention-backend, and use devices of one kind."
        )
    everyones = [asdict(each.limits) for each in capacities]
    limits = Limits(**{name: min(each[name] for each in everyones) for name in everyones[0]})
    return replace(
        first,
        limits=limits,
        num_blocks=min(each.num_blocks for each in capacities),
        host_blocks=min(each.host_blocks for each in capacities),
        steps_in_flight=min(each.steps_in_flight for each in capacities),
        kept_edits=min(each.kept_edits for each in capacities),
        batch_invariant=all(each.batch_invariant for each in capacities),
        disk_cache=all(each.disk_cache for each in capacities),
        weight_bytes=sum(each.weight_bytes for each in capacities),
        block_bytes=sum(each.block_bytes for each in capacities),
    )
