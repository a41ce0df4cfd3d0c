"""Ending a command on Ctrl-C, SIGTERM or SIGHUP: in silence, soon, and with nothing left behind.

The command is unwound by one `KeyboardInterrupt`, so that its `with` blocks clean up. Then the
children that it started are killed, and it ends by the signal, which stops a shell's loop too.
"""

import atexit
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLEAN_UP_SECONDS = 5.0
_LOOP_SECONDS = 1.0  # An event loop that takes longer is blocked.
_RETRY_SECONDS = 0.02


def end_cleanly_on_signals() -> None:
    """For the rest of this process's life. A signal that it was started to ignore stays so."""
    ending = _Ending()
    atexit.register(ending.finish)  # The first to be registered runs last.
    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, ending.begin)


@contextmanager
def own_handlers(numbers: Iterable[int] = _ENDING) -> Iterator[None]:
    """A block that sets handlers of its own. The earlier ones come back after it."""
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A short block that writes files. Signals wait for its end."""
    held: list[int] = []
    try:
        with own_handlers(numbers := (*_ENDING, signal.SIGALRM)):
            for number in numbers:
                signal.signal(number, lambda received, _: held.append(received))
            yield
    finally:
        for received in held:
            signal.raise_signal(received)


class _Ending:
    def __init__(self) -> None:
        self._signal = 0
        self._unwinding = False
        self._since = 0.0  # The time of the signal, and then of the exception.
        self._children: list[Process] = []
        self._inherited = _inherited_children()

    def begin(self, number: int, frame: FrameType | None) -> None:
        importing = _being_imported(frame)
        if self._unwinding or (self._signal and not importing):
            return  # Signals often come in pairs, and the second must spare the cleaning up.
        impatient, self._signal = bool(self._signal), number
        if impatient or "torch" in importing:  # It is slow, and precedes all work.
            self.finish()
        self._since = time.monotonic()
        signal.signal(signal.SIGALRM, self._unwind)
        self._unwind(number, frame)

    def _unwind(self, _: int, frame: FrameType | None) -> None:
        waited = time.monotonic() - self._since
        if self._unwinding:
            if waited >= _CLEAN_UP_SECONDS:
                self.finish()
            signal.setitimer(signal.ITIMER_REAL, _CLEAN_UP_SECONDS - waited)
        elif _being_imported(frame):  # A native module may swallow the exception, or abort.
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        elif _in_event_loop(frame) and waited < _LOOP_SECONDS:
            # Raised inside a callback, it can hang the loop, or pass for one request's failure.
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
            with suppress(RuntimeError):  # The loop is starting or stopping.
                sys.modules["asyncio"].get_running_loop().call_soon_threadsafe(self._interrupt)
        else:
            self._interrupt()

    def _interrupt(self) -> None:
        if self._unwinding:
            return
        self._since, self._unwinding = time.monotonic(), True
        signal.setitimer(signal.ITIMER_REAL, _CLEAN_UP_SECONDS)
        _silence()
        sys.unraisablehook = self._lost
        self._children = self._descendants()  # Now, while a dying child's can be found.
        raise KeyboardInterrupt

    def _lost(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finaliser, so try again."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._unwinding = False
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)

    def finish(self) -> None:
        """End the process, if a signal has asked for that."""
        if not self._signal:
            return
        try:
            for child in (*self._children, *self._descendants()):
                with suppress(Exception):
                    child.kill()
            sys.stdout.flush()
        finally:
            signal.signal(self._signal, signal.SIG_DFL)
            signal.raise_signal(self._signal)
            os._exit(128 + self._signal)  # A container's first process outlives its own signal.

    def _descendants(self) -> "list[Process]":
        import psutil

        found = []
        for child in set(psutil.Process().children()) - self._inherited:
            with suppress(psutil.Error):
                found += [child, *child.children(recursive=True)]
        return found


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _being_imported(frame: FrameType | None) -> set[str]:
    return {
        str(each.f_locals.get("name"))
        for each in _stack(frame)
        if each.f_code.co_filename.startswith("<frozen importlib")
    }


def _in_event_loop(frame: FrameType | None) -> bool:
    return any(each.f_globals.get("__name__") == "asyncio.runners" for each in _stack(frame))


def _inherited_children() -> "set[Process]":
    """A shell may have started some before it became us, as for `engine serve > >(tee log)`."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return set()  # As is usual, and without the time of an import.
    import psutil

    return set(psutil.Process().children())


def _silence() -> None:
    """Whatever fails from here on does so because it was interrupted."""
    import logging
    import threading
    import warnings

    def ignore(*_: object) -> None: ...

    sys.excepthook = threading.excepthook = ignore
    logging.disable()
    warnings.simplefilter("ignore")
