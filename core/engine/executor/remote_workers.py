"""The workers of one copy of the model, in processes of their own, as if they were one."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from engine.executor.revisions import LocalFiles
from engine.executor.transport import (
    Complete,
    Early,
    Launcher,
    Transport,
    WorkerLostError,
    answering_rank,
)
from engine.plugin import Capacity, Config, EngineError, Limits, Pending, StepOutput, StepPlan

_CLOSE_SECONDS = 3.0
_POLL_SECONDS = 0.5  # Between looks at `RemoteWorkers.abandoned`.
_LOAD_ALLOWANCE = 10  # Loading again may take this many times as long as it first did.


class RemoteWorkers:
    """Every rank gets every plan, and one answers. Any method may raise `WorkerLostError`; after
    that, only `restart` and `close` work."""

    capacity: Capacity
    block_bytes: int
    """The most that a block takes on any one of them."""

    def __init__(
        self,
        launcher: Launcher,
        config: Config,
        files: LocalFiles,
        index: int,
        open_copies: set["RemoteWorkers"],
    ) -> None:
        """The last of `open_copies` to close also closes the launcher."""
        size = config.workers // config.data_parallel_size
        self.abandoned = threading.Event()
        """Any thread may set it, to end a wait for the workers with `WorkerLostError`."""
        self._launcher = launcher
        self._files = files
        self._weights_dropped = False
        self._open_copies = open_copies
        self._first_rank = index * size  # Over all copies.
        self._ranks = range(size)
        self._answering_rank = answering_rank(config)
        self._step_seconds = config.worker_timeout
        self._load_seconds = math.inf
        self._agreed: list[int] = []  # What the workers settled among themselves at first.
        self._transport: Transport | None = None
        self._unanswered: deque[_Output] = deque()
        self._early: StepPlan | None = None
        open_copies.add(self)

    @classmethod
    def start_all(
        cls, launcher: Launcher, config: Config, files: LocalFiles
    ) -> list["RemoteWorkers"]:
        """All copies start together, so that they can share out a host's memory."""
        began, open_copies = time.monotonic(), set[RemoteWorkers]()
        copies = [
            cls(launcher, config, files, i, open_copies) for i in range(config.data_parallel_size)
        ]
        agreed = []
        try:
            for copy in copies:
                copy._launch(again=False)
            while True:
                replies = [copy._receive_all(copy._load_seconds) for copy in copies]
                if isinstance(replies[0][0], Capacity):
                    break
                agreed.append(min(map(min, replies)))
                for copy in copies:
                    copy._send(agreed[-1])
            seconds = config.worker_timeout + _LOAD_ALLOWANCE * (time.monotonic() - began)
            for copy, capacities in zip(copies, replies, strict=True):
                copy.capacity = _common_capacity(capacities)
                copy.block_bytes = max(each.block_bytes for each in capacities)
                copy._agreed, copy._load_seconds = agreed, seconds
        except BaseException:
            for copy in copies:
                copy._stop(0)
                copy.close()
            raise
        return copies

    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        early, self._early = self._early, None
        if early and early.token_ids is plan.token_ids:  # Sleep or a restart drops one.
            self._send(Complete(plan.kept_edits, plan.edits, plan.masks))
        else:
            self._send(plan)
        self._unanswered.append(output := _Output(self._read_output))
        return output

    def submit_early(self, plan: StepPlan) -> None:
        self._send(Early(plan))
        self._early = plan

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Have every worker run a method, once the steps in flight are done."""
        if method == "sleep":
            self._weights_dropped = arguments == (2,)
        elif method == "wake" and self._weights_dropped:
            self._files.accept()
        try:
            while self._unanswered:
                self._read_output()
            self._send((method, *arguments))
            return [result for (result,) in self._receive_all(self._load_seconds)]
        except WorkerLostError:
            self._stop(0)
            raise

    def check(self) -> None:
        """Raise if a worker has died. No step may be in flight but those that were given up."""
        while self._unanswered:
            self._read_output()
        self._running().receive(self._answering_rank, 0)

    def restart(self) -> None:
        """Replace all of the workers. The new ones have the same capacity, and an empty cache."""
        self._stop(0)
        try:
            self._files.check()
            self._launch(again=True)
            for answer in self._agreed:
                self._receive_all(self._load_seconds)
                self._send(answer)
            capacity = _common_capacity(self._receive_all(self._load_seconds))
            if replace(capacity, notes={}) != replace(self.capacity, notes={}):
                raise EngineError("The model or the devices are not what they were at start-up.")
            self._files.check()
        except BaseException:
            self._stop(0)
            raise

    def close(self) -> None:
        self._stop(_CLOSE_SECONDS)
        self._open_copies.discard(self)
        if not self._open_copies:
            self._launcher.close()

    def _launch(self, again: bool) -> None:
        ranks = range(self._first_rank, self._first_rank + len(self._ranks))
        transport = self._transport = self._launcher.launch(ranks)
        for rank, job in enumerate(transport.jobs):
            # Later, the other copies have taken their shares already.
            transport.send(replace(job, sharers=1) if again else job, [rank])

    def _stop(self, patience: float) -> None:
        transport, self._transport = self._transport, None
        self._unanswered.clear()
        if transport:
            transport.close(patience)

    def _running(self) -> Transport:
        if self._transport is None:
            raise WorkerLostError("The workers have been stopped.")
        return self._transport

    def _send(self, message: object) -> None:
        self._running().send(message, self._ranks)

    def _receive(self, rank: int, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while (message := self._running().receive(rank, min(seconds, _POLL_SECONDS))) is None:
            if self.abandoned.is_set():
                raise WorkerLostError("The engine has been closed.")
            if time.monotonic() >= deadline:
                raise WorkerLostError(
                    f"The workers gave no answer in {seconds:.0f} s. If they are only slow, raise "
                    "--worker-timeout."
                )
        return message

    def _receive_all(self, seconds: float) -> list[Any]:
        return [self._receive(rank, seconds) for rank in self._ranks]

    def _read_output(self) -> None:
        value = self._receive(self._answering_rank, self._step_seconds)
        self._unanswered.popleft().value = value


class _Output:
    __slots__ = ("_read_next", "value")

    def __init__(self, read_next: Callable[[], None]) -> None:
        self._read_next = read_next
        self.value: StepOutput | None = None

    def result(self) -> StepOutput:
        while self.value is None:
            self._read_next()
        return self.value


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
        weight_bytes=sum(each.weight_bytes for each in capacities),
        block_bytes=sum(each.block_bytes for each in capacities),
    )
