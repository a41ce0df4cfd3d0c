"""The way in to the loop, wherever it runs, and the way from its tokens to each request's text."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from engine.executor import ResolvedModel
from engine.inputs.errors import EngineStoppedError, RequestError
from engine.outputs.request import Choice, Request
from engine.plugin import EngineError
from engine.runtime.loop_process import LoopProcess, Sharing
from engine.runtime.mailbox import Mailbox, SequenceGroup
from engine.runtime.router import ReplicaRouter, start_loops
from engine.runtime.stats import EngineStats, Latencies
from engine.runtime.trace import write_traces
from engine.scheduler import FinishReason, Sequence

Notify = Callable[[list[Request]], None]
"""Takes the requests that have news, on the engine's thread. It must not wait."""

# Waking a consumer takes a core from the step, so the middle of a stream is sent in batches.
_WAKE_INTERVAL = 0.02
_ASLEEP = "The engine is asleep. Wake it with wake_up(), or POST /wake_up."


class EngineClient:
    """Its methods may be called from any thread."""

    def __init__(self, model: ResolvedModel, own_process: Sharing | None) -> None:
        """With `own_process`, the loop runs in one."""
        self.latencies = Latencies()
        self._profile_dir = model.config.profile_dir
        self._profiling = False
        self._operating = threading.Lock()  # Held to sleep, wake, and start or stop a profile.
        self._lock = threading.RLock()  # Over what follows: each copy of the model has a thread.
        self._owners: dict[Sequence, tuple[Request, Choice, Notify]] = {}
        self._news: dict[Request, Notify] = {}
        self._next_wake = 0.0
        self._generated = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._loop: Mailbox | ReplicaRouter
        if own_process:
            self._loop = LoopProcess(model, self._on_output, own_process)
            self.report = self._loop.report
        else:
            self._loop, self.report = start_loops(model, self._on_output)

    def submit(self, requests: list[Request], notify: Notify, group: object = None) -> None:
        """Together they get one request's share of the engine, which they share with any others
        that are submitted with the same `group`."""
        if self._loop.stopped or self.asleep:
            raise EngineStoppedError(self._loop.stopped or _ASLEEP)
        group = object() if group is None else group
        owners = {c.seq: (request, c, notify) for request in requests for c in request.choices}
        for seq in owners:
            seq.group = group
        try:
            self._owners |= owners
            self._loop.add([SequenceGroup(r.seqs, r.constraint) for r in requests])
        except BaseException:  # Ctrl-C.
            for seq in owners:
                self._owners.pop(seq, None)
            raise

    def abort(self, requests: list[Request]) -> None:
        if seqs := [seq for request in requests if request.unfinished for seq in request.seqs]:
            self._loop.finish(seqs, "abort")

    def _on_output(self, changed: list[Sequence]) -> None:
        with self._lock:
            now = time.monotonic()
            for seq in changed:
                if owner := self._owners.get(seq):
                    self._update(*owner, now)
            if self._news and (now >= self._next_wake or not changed):
                self._wake()

    def _update(self, request: Request, choice: Choice, notify: Notify, now: float) -> None:
        seq, urgent = choice.seq, not choice.pieces or choice.seq.finish_reason is not None
        if choice.stopped:
            pass  # A stop string has ended it, and the loop has yet to hear.
        elif seq.error is None:
            self._take_tokens(request, choice, now)
        elif request.error is None:
            request.error = seq.error
            self._loop.finish(request.seqs, "error")
        if seq.finish_reason is not None:
            self._finish(request, choice, "stop" if choice.stopped else seq.finish_reason, now)
        if request.streamed or request.error or not request.unfinished:
            self._news[request] = notify
            if urgent:
                self._next_wake = 0.0

    def _take_tokens(self, request: Request, choice: Choice, now: float) -> None:
        before = len(choice.pieces)
        choice.detokenize()
        if not (count := len(choice.pieces) - before):
            return
        self._generated += count
        if before:
            for _ in range(count):  # A step that speculates may give several.
                self.latencies.inter_token_latency.observe((now - choice.last_token_time) / count)
        else:
            choice.first_token_time = now
            self.latencies.time_to_first_token.observe(now - request.arrival)
        choice.last_token_time = now
        if choice.stopped:
            self._loop.finish([choice.seq], "stop")

    def _finish(self, request: Request, choice: Choice, reason: FinishReason, now: float) -> None:
        self._owners.pop(choice.seq, None)
        self._finished[reason] += 1
        request.unfinished -= 1
        if not request.unfinished and reason in ("stop", "length"):
            self.latencies.request_latency.observe(now - request.arrival)
        choice.finish_reason = reason

    def _wake(self) -> None:
        groups: defaultdict[Notify, list[Request]] = defaultdict(list)
        for request, notify in self._news.items():
            groups[notify].append(request)
        self._news.clear()
        self._next_wake = time.monotonic() + _WAKE_INTERVAL
        for notify, requests in groups.items():
            notify(requests)

    def stats(self) -> EngineStats:
        loop = self._loop.stats()
        return EngineStats(
            **loop.counts,
            waiting=max(0, len(self._owners) - loop.counts["running"]),
            generated_tokens=self._generated,
            finished=self._finished.copy(),
            stalled_seconds=time.monotonic() - loop.busy_since if loop.busy_since else 0.0,
            stopped=loop.stopped,
        )

    @property
    def asleep(self) -> bool:
        return self._loop.stats().asleep

    def sleep(self, level: int) -> None:
        if level not in (1, 2) or isinstance(level, bool):
            raise RequestError(f"`level` must be 1 or 2, not {level!r}.", "level")
        with self._operating:
            self._loop.call("sleep", int(level))

    def wake_up(self) -> None:
        with self._operating:
            self._loop.call("wake")

    def start_profile(self) -> None:
        if self._profile_dir is None:
            raise EngineError("A profile needs a folder to go to. Start with --profile-dir.")
        with self._operating:
            if self._profiling:
                raise EngineError("A profile is being taken already. Stop it first.")
            try:
                self._loop.call("start_profile")
            except EngineError:
                with suppress(EngineError):  # Other copies have begun, and would never end.
                    self._loop.call("stop_profile")
                raise
            self._profiling = True

    def stop_profile(self) -> str:
        with self._operating:
            if not self._profiling or self._profile_dir is None:
                raise EngineError("No profile is being taken. Start one first.")
            self._profiling = False
            spans = self._loop.call("stop_profile")
        return write_traces(self._profile_dir, spans)

    def close(self) -> None:
        self._loop.stop()
        self._loop.join()
