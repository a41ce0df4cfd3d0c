"""The loop that drives one copy of the model."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Any

import numpy as np

from engine.executor import Executor, NodesMissingError, WorkerLostError
from engine.inputs.errors import EngineStoppedError, RequestError
from engine.plugin import EngineError
from engine.runtime.mailbox import Mailbox, OnOutput, SequenceGroup
from engine.runtime.recovery import Recovery
from engine.runtime.stats import LoopStats
from engine.runtime.turns import Turns
from engine.scheduler import FinishReason, Scheduler, Sequence

_CHECK_INTERVAL = 1.0  # Seconds between looks at idle workers.
_SAVE_SECONDS = 2.0  # That closing or sleep waits for the disk cache.


class Loop(Mailbox):
    """It never waits for a consumer, and closes the executor when it ends."""

    def __init__(
        self, scheduler: Scheduler, executor: Executor, on_output: OnOutput, turns: Turns
    ) -> None:
        super().__init__(on_output, executor.abandoned)
        self.scheduler = scheduler
        self._executor = executor
        self._turns = turns
        self._recovery = Recovery(executor.abandoned)
        self._count_names = [field.name for field in fields(scheduler.counts)]
        self._sleep_level = 0  # 0: awake.
        self._paused = False
        self._busy_since: float | None = None
        self._thread.start()

    def _run(self) -> None:
        while not self.stopped:
            try:
                if not self._busy:
                    self._turns.leave()
                self._read_mail(0 if self._busy else self.scheduler.idle_wait(_CHECK_INTERVAL))
                if self._busy:
                    self._turns.take()
                    self._publish(self.scheduler.step())  # Schedule, submit, update.
                elif self.ready:
                    self._executor.check()
                    self.scheduler.idle()
            except WorkerLostError as lost:
                if not self.stopped:
                    self._recover(lost)

    @property
    def ready(self) -> bool:
        return not (self.stopped or self._sleep_level or self._paused)

    @property
    def _busy(self) -> bool:
        return self.ready and self.scheduler.busy

    def stats(self) -> LoopStats:
        scheduler = self.scheduler
        counts = {name: getattr(scheduler.counts, name) for name in self._count_names} | {
            "running": len(scheduler.running),
            "kv_blocks_used": scheduler.pool.used,
            "kv_blocks_total": scheduler.pool.size,
            "worker_restarts": self._recovery.restarts,
        }
        busy_since = None if self.stopped else self._busy_since
        refusal = self.stopped or self.unavailable
        return LoopStats(counts, busy_since, self.ready, bool(self._sleep_level), refusal)

    def _publish(self, changed: list[Sequence]) -> None:
        self._busy_since = time.monotonic() if self._busy else None
        for seq in changed:
            if seq.error is not None and _only_stops_are_allowed(seq):
                seq.error = RequestError(
                    "Only a stop token is allowed here, and `min_tokens` forbids one. Lower it.",
                    "min_tokens",
                )
        super()._publish(changed)

    def _add(self, groups: list[SequenceGroup]) -> None:
        seqs = [seq for group in groups for seq in group.seqs]
        for seq in seqs:
            try:
                self.scheduler.add(seq)
            except EngineError as refusal:
                seq.error, seq.finish_reason = RequestError(str(refusal)), "error"
        if suspects := [seq for group in groups for seq in group.suspects]:
            self.scheduler.reset(suspects)
        self._publish([seq for seq in seqs if seq.finish_reason is not None])

    def _finish(self, seqs: list[Sequence], reason: FinishReason) -> None:
        for seq in seqs:
            self.scheduler.finish(seq, reason)
        self._publish(seqs)

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        with self._pause():
            if method == "sleep":
                self._sleep(*arguments)
            elif method == "wake":
                self._wake()
            else:
                return self._executor.call(method, *arguments)
        return []

    def _close(self) -> None:
        try:
            if self._cause is None:
                with suppress(WorkerLostError):
                    self.scheduler.flush(_SAVE_SECONDS)
        finally:
            self._executor.close()

    def _sleep(self, level: int) -> None:
        try:
            self.scheduler.flush(_SAVE_SECONDS)
            self._executor.call("sleep", level)
        except WorkerLostError as lost:
            logging.getLogger("engine").warning("%s New workers will start on waking.", lost)
        self.scheduler.reset()
        self._sleep_level = level

    def _wake(self) -> None:
        if not self._sleep_level:
            return
        try:
            self._executor.call("wake")
        except WorkerLostError as lost:
            self._recovery.restart(self._executor.restart, lost, attempts=1)  # They start awake.
        except Exception as error:
            self._executor.call("sleep", self._sleep_level)  # Or it would keep what it has got.
            raise EngineError(f"The engine cannot wake, and sleeps on: {error}") from error
        self._sleep_level = 0

    def _recover(self, lost: WorkerLostError) -> None:
        with self._pause():
            alone, guilty = self._recovery.blame(self.scheduler.in_flight, lost)
            self.scheduler.reset(alone)
            self._finish(guilty, "error")
            try:
                self._recovery.restart(self._executor.restart, lost)
            except NodesMissingError as missing:
                self._wait_for_nodes(missing)

    def _wait_for_nodes(self, missing: NodesMissingError) -> None:
        """That may take hours, so meanwhile every request is refused."""
        with self._posting:
            self.unavailable = why = f"{missing} The engine will serve again once it is back."
        logging.getLogger("engine").error(why)
        self._read_mail()
        for seq in (waiting := list(self._live)):
            seq.error = EngineStoppedError(why)
        self._finish(waiting, "error")
        self._recovery.restart_when_nodes_return(self._executor.restart, missing)
        self.unavailable = None

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """Work between steps, whose time does not count as a stall."""
        self._paused = True
        self._turns.leave()
        self._publish([])
        try:
            yield
        finally:
            self._paused = False
            self._publish([])


def _only_stops_are_allowed(seq: Sequence) -> bool:
    """Whether it was the request's own settings that left no token to draw."""
    if seq.constraint is None or len(seq.output_ids) >= seq.sampling.min_tokens:
        return False
    bits = np.unpackbits(seq.constraint.mask.view(np.uint8), bitorder="little")
    return seq.sampling.stop_token_ids.issuperset(np.flatnonzero(bits).tolist())
