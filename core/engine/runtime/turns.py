"""Models in different processes take turns on the same cores.

A step's threads wait for each other after every op, so two steps at once would each keep waiting
for a thread that has lost its core. The turn is a POSIX lock, which a process that dies gives up.
"""

import fcntl
import time

_TURN, _NEXT = 0, 1  # Bytes of the file. Whoever waits holds the second, so no holder goes twice.
_SLICE_SECONDS = 0.05  # A turn ends with the first step that ends after this.
_PATIENCE_SECONDS = 0.5  # Then it runs beside the holder, whose step is long, or has hung.
_POLL_SECONDS = 0.001


class Turns:
    """One process's place among those that have the same file."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Without a file, the cores are its own."""
        self._descriptor = descriptor
        self._ends: float | None = None  # While it has the turn.
        self._deadline: float | None = None  # While it wants it.

    def take(self) -> None:
        """Before each step."""
        if self._descriptor is None or (self._ends and time.monotonic() < self._ends):
            return
        if self._ends:
            self.leave()
        self._deadline = self._deadline or time.monotonic() + _PATIENCE_SECONDS
        while not (self._lock(_NEXT) and self._lock(_TURN)):
            if time.monotonic() >= self._deadline:
                return
            time.sleep(_POLL_SECONDS)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _NEXT)
        self._ends, self._deadline = time.monotonic() + _SLICE_SECONDS, None

    def leave(self) -> None:
        """When there is no step to run."""
        if self._descriptor is not None and (self._ends or self._deadline):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 2)
            self._ends = self._deadline = None

    def _lock(self, byte: int) -> bool:
        assert self._descriptor is not None
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
