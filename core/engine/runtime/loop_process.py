"""The loop in a process of its own, where nothing competes with it for the GIL.

The child runs copies of the sequences. What they gain is written back into those here, so if the
child is lost, these are all that a new one needs.
"""

import itertools
import logging
import math
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any

from engine.executor import ResolvedModel, WorkerLostError
from engine.executor.child_process import ChildProcess
from engine.executor.remote import CLOSE_SECONDS, patience_for, reload_seconds, too_slow
from engine.executor.revisions import LocalFiles
from engine.runtime import loop_child
from engine.runtime.loop_child import FINAL, GROWING, CallReply, LoopOutput, SentGroup
from engine.runtime.mailbox import Mailbox, OnOutput, SequenceGroup
from engine.runtime.recovery import Recovery
from engine.runtime.router import StartReport
from engine.runtime.stats import LoopStats
from engine.scheduler import FinishReason, Sequence

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 5.0  # If the child has workers of its own, it notices a hung one first.


@dataclass(frozen=True)
class Sharing:
    """What a model gets from a server that has others."""

    turns: int | None = None
    """The file of `Turns`, if they use the same cores."""
    abandoned: threading.Event = field(default_factory=threading.Event)
    """Another thread may set it, to end the loading."""


class LoopProcess(Mailbox):
    def __init__(self, model: ResolvedModel, on_output: OnOutput, sharing: Sharing) -> None:
        super().__init__(on_output, sharing.abandoned)
        self._turns = sharing.turns
        self._model, self._config = model, model.config
        self._surroundings = os.getcwd(), dict(os.environ)
        self._files = LocalFiles(model.checkpoints, model.adapters)
        self._recovery = Recovery(self._closing)
        self._child: ChildProcess | None = None
        self._lost = WorkerLostError("The loop's process has not started.")
        self._numbers = itertools.count()
        self._seqs: dict[int, Sequence] = {}  # Those that the child has.
        self._groups: dict[Sequence, tuple[int, SequenceGroup]] = {}
        self._alone: list[Sequence] = []
        self._stats = LoopStats({})
        self._earlier: dict[str, int] = {}  # What lost processes had counted.
        self._heard = began = time.monotonic()
        self._load_seconds = math.inf
        self.report = self._start()
        self._load_seconds = reload_seconds(model, began)
        context = self.report.capacity.limits.max_model_len  # A new child must serve as much.
        self._config = replace(self._config, max_model_len=context)
        self._bell, self._ringer = socket.socketpair()  # It ends a wait for the child.
        self._ringer.setblocking(False)
        self._thread.start()

    def stats(self) -> LoopStats:
        if self.stopped:
            return self._stats._replace(busy_since=None, stopped=self.stopped)
        return self._stats

    def _put(self, work: Callable[[], None]) -> None:
        super()._put(work)
        with suppress(OSError):
            self._ringer.send(b".")

    def _run(self) -> None:
        while not self.stopped:
            try:
                self._read_mail()
                self._listen()
            except WorkerLostError as lost:
                if not self.stopped:
                    self._recover(lost)

    def _listen(self) -> None:
        """Take in what the child has sent, or else wait for that or for mail."""
        child = None if self._stats.asleep and not self._child else self._running()
        if child and (messages := child.receive_all()):
            for message in messages:
                self._take(message)
            return
        limit = self._config.worker_timeout
        if self._config.distributed_executor_backend == "ray":
            limit *= 2  # The child's wait for a node may begin at the end of a long step.
        silence = time.monotonic() - self._heard - _GRACE_SECONDS
        if self._stats.busy_since and silence > limit:
            limit *= patience_for(i.pixels for seq in self._seqs.values() for i in seq.images)
            if silence > limit:
                raise too_slow(limit)
        ends = [self._bell, child.socket] if child else [self._bell]
        if self._bell in wait(ends, _POLL_SECONDS):
            self._bell.recv(4096)

    def _take(self, message: object) -> None:
        if isinstance(message, WorkerLostError):
            raise message
        if isinstance(message, logging.LogRecord):
            if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                logger.handle(message)
        elif isinstance(message, LoopOutput):
            stats, earlier = message.stats, self._earlier
            counts = {name: n + earlier.get(name, 0) for name, n in stats.counts.items()}
            self._stats, self._heard = stats._replace(counts=counts), time.monotonic()
            self._alone = [self._seqs[n] for n in message.alone if n in self._seqs]
            self._publish([self._apply(*each) for each in message.updates if each[0] in self._seqs])

    def _apply(self, number: int, *values: Any) -> Sequence:
        seq = self._seqs[number]
        for name, items in zip(GROWING, values, strict=False):
            getattr(seq, name).extend(items)
        for name, value in zip(FINAL, values[len(GROWING) :], strict=True):
            setattr(seq, name, value)
        return seq

    def _publish(self, changed: list[Sequence]) -> None:
        for seq in changed:
            if seq.finish_reason is not None:
                del self._seqs[self._groups.pop(seq)[0]]
        super()._publish(changed)

    def _add(self, groups: list[SequenceGroup]) -> None:
        for group in groups:
            for seq, number in zip(group.seqs, self._numbers, strict=False):
                self._seqs[number], self._groups[seq] = seq, (number, group)
        if self._child:
            if self._stats.ready and not self._stats.busy_since:  # It may have hung while idle.
                self._heard = time.monotonic()
                self._stats = self._stats._replace(busy_since=self._heard)
            self._child.send(("add", self._pack(groups), set()))

    def _pack(self, groups: list[SequenceGroup]) -> list[SentGroup]:
        """A constraint cannot be pickled, so the child makes its own."""
        packed = []
        for group in groups:
            seqs = {self._groups[s][0]: copy(s) for s in group.seqs if s.finish_reason is None}
            for seq in seqs.values():
                seq.constraint, seq.group = None, id(seq.group)
            try:
                packed.append((seqs, group.constraint and pickle.dumps(group.constraint)))
            except Exception as error:
                group.seqs[0].error = loop_child.unsendable(error)
                self._finish(group.seqs, "error")
        return packed

    def _finish(self, seqs: list[Sequence], reason: FinishReason) -> None:
        if self._child:
            self._child.send(("finish", [self._groups[seq][0] for seq in seqs], reason))
        for seq in seqs:
            seq.finish_reason = reason
        self._publish(seqs)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        self._files.before_call(method, arguments)
        try:
            return list(self._ask(("call", method, *arguments)))
        except WorkerLostError as lost:
            asleep = self._stats.asleep or method == "sleep"
            self._stats = self._stats._replace(asleep=asleep)
            self._recover(lost)
            if asleep and method == "wake":
                self._recovery.restart(self._resume, lost, attempts=1)  # It starts awake.
            elif method not in ("sleep", "wake"):
                raise
            return []

    def _ask(self, message: object) -> Any:
        child, deadline = self._running(), time.monotonic() + self._load_seconds
        child.send(message)
        while not isinstance(reply := child.receive(_POLL_SECONDS), CallReply):
            self._take(reply)
            if self._closing.is_set():
                raise WorkerLostError("The engine has been closed.")
            if time.monotonic() >= deadline:
                raise too_slow(self._load_seconds)
        if reply.error:
            raise reply.error
        return reply.value

    def _start(self) -> StartReport:
        config, selection, turns = self._config, self._model.selection, self._turns
        self._child = ChildProcess(
            "The loop's process",
            loop_child.__name__,
            config.worker_timeout,
            *self._surroundings,
            shared=[] if turns is None else [turns],
        )
        try:
            report: StartReport = self._ask(
                (config, selection.platform.name, selection.detection, selection.reason, turns)
            )
            self._files.check()
        except BaseException:
            self._end_child(0)
            raise
        return report

    def _resume(self) -> None:
        """Start a new child, and give it the unfinished sequences."""
        self._files.check()
        alone = {self._groups[seq][0] for seq in self._alone if seq in self._groups}
        self._start()
        groups = {id(group): group for _, group in self._groups.values()}
        self._running().send(("add", self._pack(list(groups.values())), alone))

    def _recover(self, lost: WorkerLostError) -> None:
        """While it sleeps, the memory is not ours to take, so waking starts the new child."""
        self._end_child(0)
        self._lost, stats = lost, self._stats
        self._earlier = stats.totals() | {"worker_restarts": stats.counts["worker_restarts"] + 1}
        counts = stats.counts | {"running": 0, "kv_blocks_used": 0}
        self._stats = LoopStats(counts, asleep=stats.asleep)
        if not stats.asleep:
            suspects = [seq for seq in self._alone[-1:] or self._live if seq in self._live]
            alone, guilty = self._recovery.blame(suspects, lost)
            self._alone += alone
            self._finish(guilty, "error")
            self._recovery.restart(self._resume, lost)

    def _running(self) -> ChildProcess:
        if self._child is None:
            raise self._lost
        return self._child

    def _end_child(self, patience: float) -> None:
        child, self._child = self._child, None
        if child:
            child.close(patience)

    def _close(self) -> None:
        self._end_child(CLOSE_SECONDS)
        self._bell.close()
        self._ringer.close()
