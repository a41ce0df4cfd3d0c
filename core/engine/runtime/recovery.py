"""Replacing lost processes, and finding the request that is to blame, if one is."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from engine.executor import NodesMissingError, WorkerLostError
from engine.plugin import EngineError
from engine.scheduler import Sequence

PAUSES = (0.0, 1.0, 2.0, 4.0)
"""Seconds before each attempt to start new workers."""

_CLUSTER_PAUSE = 1.0
_RUN_ALONE, _GIVE_UP = 2, 3  # losses in a row
_PROGRESS = 4  # Tokens that break a row. Some faults let one token through after each restart.

logger = logging.getLogger("engine")


class Recovery:
    def __init__(self, closing: threading.Event) -> None:
        self.restarts = 0
        self._closing = closing
        self._records: dict[Sequence, tuple[int, int]] = {}  # Losses in a row, length at the last.

    def blame(
        self, suspects: list[Sequence], lost: WorkerLostError
    ) -> tuple[list[Sequence], list[Sequence]]:
        """Those that must now run alone, and the one to drop, if any, which is given its error."""
        progress = 1 if lost.killed else _PROGRESS
        records = {seq: record for seq, record in self._records.items() if not seq.finish_reason}
        for seq in suspects:
            losses, length = records.get(seq, (0, 0))
            done = len(seq.tokens) + len(seq.prompt_logprobs)
            records[seq] = 1 if done - length >= progress else losses + 1, done
        self._records = records
        if len(suspects) == 1 and records[suspects[0]][0] >= _GIVE_UP:
            suspects[0].error = EngineError(
                f"The workers failed again and again while they ran this request, so it has been "
                f"dropped. The last time: {lost}"
            )
            return [], suspects
        return [seq for seq in suspects if records[seq][0] >= _RUN_ALONE], []

    def restart(
        self, start: Callable[[], None], lost: WorkerLostError, attempts: int = len(PAUSES)
    ) -> None:
        """Raises `EngineError` if `start` keeps failing, and `NodesMissingError` at once."""
        logger.warning("%s Starting new workers; requests will go on from where they are.", lost)
        self._attempt(start, lost, attempts)

    def restart_when_nodes_return(self, start: Callable[[], None], lost: WorkerLostError) -> None:
        while not self._closing.wait(_CLUSTER_PAUSE):
            with suppress(NodesMissingError):
                return self._attempt(start, lost, len(PAUSES))

    def _attempt(self, start: Callable[[], None], lost: WorkerLostError, attempts: int) -> None:
        for attempt, pause in enumerate(PAUSES[:attempts], 1):
            if self._closing.wait(pause):
                return
            try:
                start()
            except EngineError as error:
                if self._closing.is_set():
                    return
                if isinstance(error, NodesMissingError):
                    raise
                if attempt == attempts:
                    raise EngineError(f"The workers cannot be started again: {error}") from lost
                logger.warning("The new workers did not start: %s", error)
            else:
                self.restarts += 1
                logger.warning("The new workers are ready.")
                return
