"""The thread behind a loop, and how other threads reach it."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from engine.grammar.constraints import ConstraintSpec
from engine.inputs.errors import EngineStoppedError
from engine.plugin import EngineError
from engine.runtime.stats import LoopStats
from engine.scheduler import FinishReason, Sequence

OnOutput = Callable[[list[Sequence]], None]
"""Takes the sequences that have gained tokens or finished, on a loop's thread. It must not wait."""

_CLOSE_TIMEOUT = 60.0


class SequenceGroup(NamedTuple):
    """The choices of one request. They run on one copy of the model."""

    seqs: list[Sequence]
    constraint: ConstraintSpec | None
    """What their constraints were made from."""
    suspects: tuple[Sequence, ...] = ()
    """Those that may have caused a crash. Each first runs alone, until it has gained a token."""


class Mailbox(ABC):
    """Any thread may call the public methods. They post work, which this one's does in order."""

    def __init__(self, on_output: OnOutput, closing: threading.Event) -> None:
        self.stopped: str | None = None
        self.unavailable: str | None = None
        """Why it takes no work for now."""
        self._on_output = on_output
        self._closing = closing
        self._mail: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._posting = threading.RLock()  # A finaliser may stop it at any moment.
        self._live: dict[Sequence, None] = {}
        self._caller: Future[Any] | None = None
        self._cause: BaseException | None = None
        self._thread = threading.Thread(target=self._main, name="engine", daemon=True)

    @property
    def load(self) -> int:
        """About how many unfinished sequences it has."""
        return len(self._live) + self._mail.qsize()

    def add(self, groups: list[SequenceGroup]) -> None:
        if refusal := self._post(partial(self._accept, groups)):
            self._fail((seq for group in groups for seq in group.seqs), refusal)

    def finish(self, seqs: list[Sequence], reason: FinishReason) -> None:
        """End those of them that run here, before the next step."""
        self._post(partial(self._end, seqs, reason))

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Run a method of every `Worker` between two steps, and wait for the results."""
        future: Future[list[Any]] = Future()
        if refusal := self._post(partial(self._answer, future, method, *arguments)):
            raise EngineStoppedError(refusal)
        return future.result()

    def stop(self, why: str = "The engine has been closed.") -> None:
        with self._posting:
            self.stopped = self.stopped or why
            self._closing.set()
            self._put(lambda: None)

    def join(self) -> None:
        """After `stop`. A step in this process cannot be cut short, so it may take a while."""
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_TIMEOUT)

    @abstractmethod
    def stats(self) -> LoopStats: ...

    # What follows runs on its own thread.

    @abstractmethod
    def _run(self) -> None:
        """Read the mail and do the work, until `stopped`."""

    @abstractmethod
    def _add(self, groups: list[SequenceGroup]) -> None: ...

    @abstractmethod
    def _finish(self, seqs: list[Sequence], reason: FinishReason) -> None: ...

    @abstractmethod
    def _call(self, method: str, *arguments: object) -> list[Any]: ...

    @abstractmethod
    def _close(self) -> None: ...

    def _main(self) -> None:
        try:
            self._run()
        except BaseException as error:  # The device's state is unknown, so nothing more may run.
            logging.getLogger("engine").exception("The engine has failed.")
            self._cause = error
            self.stop(f"The engine has failed ({type(error).__name__}: {error}).")
        if self._caller:
            self._caller.set_exception(EngineStoppedError(self.stopped))
        self._read_mail()
        self._fail(self._live, self.stopped)
        self._close()

    def _read_mail(self, seconds: float = 0) -> None:
        """Do all that has been posted. If there is nothing, wait so long for something."""
        with suppress(Empty):
            if seconds:
                self._mail.get(timeout=seconds)()
        for _ in range(self._mail.qsize()):
            self._mail.get()()

    def _publish(self, changed: list[Sequence]) -> None:
        for seq in changed:
            if seq.finish_reason is not None:
                self._live.pop(seq, None)
        try:
            self._on_output(changed)
        except BaseException:  # The engine fails, and their consumers have yet to hear anything.
            self._live |= dict.fromkeys(changed)
            raise

    def _post(self, work: Callable[[], None]) -> str | None:
        """Returns why not, if it is refused."""
        with self._posting:
            if not (refusal := self.stopped or self.unavailable):
                self._put(work)
            return refusal

    def _put(self, work: Callable[[], None]) -> None:
        self._mail.put(work)

    def _accept(self, groups: list[SequenceGroup]) -> None:
        self._live |= {seq: None for group in groups for seq in group.seqs}
        if not self.stopped:
            self._add(groups)

    def _end(self, seqs: list[Sequence], reason: FinishReason) -> None:
        if not self.stopped and (live := [seq for seq in seqs if seq in self._live]):
            self._finish(live, reason)

    def _answer(self, future: Future[list[Any]], method: str, *arguments: object) -> None:
        self._caller = future
        try:
            if self.stopped:
                raise EngineStoppedError(self.stopped)
            future.set_result(self._call(method, *arguments))
        except EngineError as error:  # If it has cost the workers, the next step finds that out.
            future.set_exception(error)
        self._caller = None

    def _fail(self, seqs: Iterable[Sequence], why: str | None) -> None:
        failed = list(seqs)
        for seq in failed:
            seq.error, seq.finish_reason = EngineStoppedError(why), "error"
            seq.error.__cause__ = self._cause
        self._on_output(failed)
