"""Replacing lost workers, and finding the request that is to blame, if one is."""

import logging

from engine.executor import Executor, WorkerLostError
from engine.plugin import EngineError
from engine.scheduler import Scheduler, Sequence

PAUSES = (0.0, 1.0, 2.0, 4.0)
"""Seconds before each attempt to start new workers."""

_RUN_ALONE, _GIVE_UP = 2, 3  # losses in a row
_PROGRESS = 4  # Tokens that break a row. Some faults let one token through after each restart.

logger = logging.getLogger("engine")


class Recovery:
    def __init__(self, workers: Executor, scheduler: Scheduler) -> None:
        self.workers = workers
        self.restarts = 0
        self.under_way = False
        self._scheduler = scheduler
        self._records: dict[Sequence, tuple[int, int]] = {}  # Losses in a row, length at the last.

    def rewind(self, lost: WorkerLostError) -> Sequence | None:
        """Have the scheduler start everything again. Returns the sequence to fail, if any."""
        suspects, progress = self._scheduler.in_flight, 1 if lost.killed else _PROGRESS
        records = {seq: record for seq, record in self._records.items() if not seq.finish_reason}
        for seq in suspects:
            losses, length = records.get(seq, (0, 0))
            done = len(seq.tokens) + len(seq.prompt_logprobs)
            records[seq] = 1 if done - length >= progress else losses + 1, done
        self._records = records
        self._scheduler.reset(alone=[seq for seq in suspects if records[seq][0] >= _RUN_ALONE])
        guilty = len(suspects) == 1 and records[suspects[0]][0] >= _GIVE_UP
        return suspects[0] if guilty else None

    def restart(self, lost: WorkerLostError, attempts: int = len(PAUSES)) -> None:
        """Raises `EngineError` if the workers cannot come back."""
        logger.warning("%s Starting new workers; requests will go on from where they are.", lost)
        self.under_way = True
        try:
            for attempt, pause in enumerate(PAUSES[:attempts], 1):
                if self.workers.abandoned.wait(pause):
                    return
                try:
                    self.workers.restart()
                except EngineError as error:
                    if self.workers.abandoned.is_set():
                        return
                    if attempt == attempts:
                        raise EngineError(f"The workers cannot be started again: {error}") from lost
                    logger.warning("The new workers did not start: %s", error)
                else:
                    self.restarts += 1
                    logger.warning("The new workers are ready.")
                    return
        finally:
            self.under_way = False
