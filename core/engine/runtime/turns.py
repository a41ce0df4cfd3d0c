"""Models in different processes take turns on the same cores.

A step's threads wait for each other after every op, so two steps at once would each keep waiting
for a thread that has lost its core. The turn is a POSIX lock, which a process that dies gives up.
"""

import fcntl
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

_TURN, _NEXT = 0, 1  # Bytes of the file. Whoever waits holds the second, so no holder goes twice.
_SLICE_SECONDS = 0.05  # A turn ends with the first step that ends after this.
_PATIENCE_SECONDS = 0.5  # Then it runs beside the holder, whose step is long, or has hung.


class Turns:
    """One process's place among those that have the same file."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Without a file, the cores are its own."""
        self._descriptor = descriptor
        self._locker = ThreadPoolExecutor(1, "turns")  # A wait for a lock has no time limit.
        self._asked: Future[None] | None = None
        self._ends: float | None = None  # While it has the turn.

    def take(self) -> None:
        """Before each step."""
        if self._descriptor is None or (self._ends and time.monotonic() < self._ends):
            return
        if self._ends:
            self.leave()
        if self._asked is None:
            self._asked = self._locker.submit(_lock, self._descriptor)
            wait([self._asked], _PATIENCE_SECONDS)
        if self._asked.done():
            self._ends = time.monotonic() + _SLICE_SECONDS

    def leave(self) -> None:
        """When there is no step to run. A turn that has yet to come is passed on at once."""
        if self._descriptor is not None and self._asked:
            if not self._asked.cancel():
                self._locker.submit(fcntl.lockf, self._descriptor, fcntl.LOCK_UN, 2)
            self._asked = self._ends = None


def _lock(descriptor: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, _NEXT)
    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, _TURN)
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _NEXT)
