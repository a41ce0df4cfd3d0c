"""The thread that drives the scheduler and the executor."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any, TypeVar

from engine.executor import Executor, WorkerLostError
from engine.executor.remote import RemoteExecutor
from engine.inputs.errors import EngineStoppedError, RequestError
from engine.plugin import EngineError
from engine.runtime.recovery import Recovery
from engine.runtime.request import Choice, Notify, Request
from engine.runtime.stats import EngineStats, Latencies
from engine.scheduler import FinishReason, Scheduler, Sequence

T = TypeVar("T")

# Waking a consumer takes a core from the step, so the middle of a stream is sent in batches.
_WAKE_INTERVAL = 0.02
_CLOSE_TIMEOUT = 60.0
_CHECK_INTERVAL = 1.0  # Seconds between looks at idle workers.
_ASLEEP = "The engine is asleep. Wake it with wake_up(), or POST /wake_up."

logger = logging.getLogger("engine")


class EngineThread:
    """Its methods may be called from any thread, but for `sleep`, `wake_up` and `call`, which are
    for `between_steps`. It never waits for a consumer, and closes the executor when it ends."""

    def __init__(self, scheduler: Scheduler, executor: Executor, latencies: Latencies) -> None:
        self.scheduler = scheduler
        self.asleep = False
        self._executor = executor
        workers = executor
        self._recovery = (
            Recovery(workers, scheduler) if isinstance(workers, RemoteExecutor) else None
        )
        # Shared. The condition's lock is re-entrant, which lets a finaliser abort at any moment.
        self._mail = threading.Condition()
        self._arrivals: dict[Request, Notify] = {}
        self._aborts: list[Request] = []
        self._actions: list[tuple[Callable[[EngineThread], Any], Future[Any]]] = []
        self._submitted = 0
        self.stopped: str | None = None
        # The thread's own.
        self._live: dict[Request, Notify] = {}
        self._owners: dict[Sequence, tuple[Request, Choice]] = {}
        self._news: dict[Request, Notify] = {}
        self._level = 1  # Of the last sleep.
        self._next_wake = 0.0
        self._step_began: float | None = None
        self._generated = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.latencies = latencies
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """Unfinished sequences."""
        return self._submitted - sum(self._finished.values())

    @property
    def ready(self) -> bool:
        recovering = self._recovery is not None and self._recovery.under_way
        return not (self.stopped or self.asleep or recovering)

    def submit(self, requests: list[Request], notify: Notify) -> None:
        """The engine thread calls `notify` with requests that have news. It must not wait."""
        with self._mail:
            if self.stopped is not None or self.asleep:
                raise EngineStoppedError(self.stopped or _ASLEEP)
            self._arrivals.update(dict.fromkeys(requests, notify))
            self._submitted += sum(len(request.choices) for request in requests)
            self._mail.notify()

    def abort(self, requests: list[Request]) -> None:
        with self._mail:
            if self.stopped is None and (live := [r for r in requests if r.unfinished]):
                self._aborts += live
                self._mail.notify()

    def between_steps(self, action: Callable[["EngineThread"], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._mail:
            if self.stopped is not None:
                raise EngineStoppedError(self.stopped)
            self._actions.append((action, future))
            self._mail.notify()
        return future

    def sleep(self, level: int) -> None:
        try:
            self._executor.call("sleep", level)
        except WorkerLostError as lost:
            logger.warning("%s New workers will start on waking.", lost)
        self.scheduler.reset()
        self.asleep, self._level = True, level

    def wake_up(self) -> None:
        if not self.asleep:
            return
        try:
            self._executor.call("wake")
        except WorkerLostError as lost:
            assert self._recovery is not None
            self._recovery.restart(lost, attempts=1)  # New workers are awake.
        except Exception as error:
            self._executor.call("sleep", self._level)  # Or it would keep what it had got so far.
            raise EngineError(f"The engine cannot wake, and sleeps on: {error}") from error
        self.asleep = False

    def call(self, method: str) -> list[Any]:
        return self._executor.call(method)

    def stop(self) -> None:
        with self._mail:
            self.stopped = self.stopped or "The engine has been closed."
            self._mail.notify()
        if self._recovery:
            self._recovery.workers.abandoned.set()

    def join(self) -> None:
        """After `stop`. A step in this process cannot be cut short, so it may take a while."""
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_TIMEOUT)

    def stats(self) -> EngineStats:
        scheduler, began = self.scheduler, self._step_began
        finished, running = self._finished.copy(), len(scheduler.running)
        return EngineStats(
            waiting=max(0, self._submitted - sum(finished.values()) - running),
            running=running,
            kv_blocks_used=scheduler.pool.used,
            kv_blocks_total=scheduler.pool.size,
            generated_tokens=self._generated,
            **asdict(scheduler.counts),
            worker_restarts=self._recovery.restarts if self._recovery else 0,
            finished=finished,
            stalled_seconds=0.0 if began is None else time.monotonic() - began,
            stopped=self.stopped,
        )

    def _run(self) -> None:
        cause = None
        try:
            while self.stopped is None:
                try:
                    if self._arrivals or self._aborts or self._actions or self._idle():
                        self._read_mail()
                    if not self._idle():
                        self._step()
                except WorkerLostError as lost:
                    if self.stopped is None:
                        self._recover(lost)
        except BaseException as error:  # The device's state is unknown, so nothing more may run.
            logger.exception("The engine has failed.")
            cause = error
            with self._mail:
                self.stopped = f"The engine has failed ({type(error).__name__}: {error})."
        self._step_began = None
        self._news |= self._live | self._arrivals
        for request in self._live | self._arrivals:
            request.error = EngineStoppedError(self.stopped)
            request.error.__cause__ = cause
        self._wake()
        for _, future in self._actions:
            future.set_exception(EngineStoppedError(self.stopped))
        self._executor.close()

    def _idle(self) -> bool:
        return self.asleep or not self.scheduler.busy

    def _recover(self, lost: WorkerLostError) -> None:
        assert self._recovery is not None
        self._step_began = None
        if seq := self._recovery.rewind(lost):
            request, _ = self._owners[seq]
            request.error = EngineError(
                f"The workers failed again and again while they ran this request, so it has been "
                f"dropped. The last time: {lost}"
            )
            self._finish_all(request, "error")
        self._wake()
        self._recovery.restart(lost)

    def _read_mail(self) -> None:
        watched = None if self.asleep else self._recovery
        with self._mail:
            while self._idle() and not (self._arrivals or self._aborts or self._actions):
                self._step_began = None
                if self.stopped or not self._mail.wait(_CHECK_INTERVAL if watched else None):
                    break
            arrivals, self._arrivals = self._arrivals, {}
            aborts, self._aborts = self._aborts, []
        self._live |= arrivals
        for request in arrivals:
            self._add(request)
        for request in aborts:
            if request in self._live:  # Ctrl-C can come before it was ever submitted.
                self._finish_all(request, "abort")
        if not self._next_wake or self._actions:
            self._wake()
        while self._actions:
            self._act(*self._actions[0])
            del self._actions[0]
        if watched and not (self.asleep or self.stopped or self.scheduler.busy):
            watched.workers.check()

    def _add(self, request: Request) -> None:
        for choice in request.choices:
            self._owners[choice.seq] = request, choice
        for choice in request.choices:
            try:
                self.scheduler.add(choice.seq)
            except EngineError as refusal:
                request.error = RequestError(str(refusal))
                choice.seq.finish_reason = "error"
            if choice.seq.finish_reason is not None:
                self._finish(request, choice, choice.seq.finish_reason)

    def _act(self, action: Callable[["EngineThread"], T], future: Future[T]) -> None:
        self._step_began = None
        try:
            future.set_result(action(self))
        except EngineError as error:  # If it has cost the workers, the next step finds that out.
            future.set_exception(error)

    def _step(self) -> None:
        self._step_began = time.monotonic()
        changed = self.scheduler.step()
        now = time.monotonic()
        for seq in changed:
            if seq not in self._owners:  # Another choice of its request has just failed.
                continue
            request, choice = self._owners[seq]
            if seq.error is not None:
                request.error = choice.explain(seq.error)
                self._finish_all(request, "error")
                continue
            generated = len(seq.tokens) > seq.prompt_len
            reason = self._take_tokens(request, choice, now) if generated else seq.finish_reason
            if reason is not None:
                self._finish(request, choice, reason)
        if self._news and now >= self._next_wake:
            self._wake()

    def _take_tokens(self, request: Request, choice: Choice, now: float) -> FinishReason | None:
        """Turn a sequence's new tokens into text, and say whether that is the end."""
        seq, first = choice.seq, not choice.pieces
        if first:
            choice.first_token_time = now
            self.latencies.time_to_first_token.observe(now - request.arrival)
        else:
            self.latencies.inter_token_latency.observe(now - choice.last_token_time)
        choice.last_token_time = now
        if request.streamed:
            self._news[request] = self._live[request]
            if first:
                self._next_wake = 0.0
        for _ in range(len(seq.tokens) - seq.prompt_len - len(choice.pieces)):
            self._generated += 1
            if (reason := choice.take_token()) is not None:
                return reason
        return seq.finish_reason

    def _finish_all(self, request: Request, reason: FinishReason) -> None:
        for choice in request.choices:
            if choice.finish_reason is None:
                self._finish(request, choice, reason)

    def _finish(self, request: Request, choice: Choice, reason: FinishReason) -> None:
        self.scheduler.finish(choice.seq, reason)
        del self._owners[choice.seq]
        self._finished[reason] += 1
        request.unfinished -= 1
        if not request.unfinished and reason in ("stop", "length"):
            self.latencies.request_latency.observe(time.monotonic() - request.arrival)
        choice.finish_reason = reason
        if request.streamed or not request.unfinished:
            self._news[request] = self._live[request]
            self._next_wake = 0.0
        if not request.unfinished:
            del self._live[request]

    def _wake(self) -> None:
        groups: defaultdict[Notify, list[Request]] = defaultdict(list)
        for request, notify in self._news.items():
            groups[notify].append(request)
        self._news.clear()
        self._next_wake = time.monotonic() + _WAKE_INTERVAL
        for notify, requests in groups.items():
            notify(requests)
