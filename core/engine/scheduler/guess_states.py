"""A recurrent state cannot be taken back, so the state after each guess goes to a spare block."""

import numpy as np

from engine.plugin import Retention
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.sequence import Sequence


class GuessStates:
    """The sequence's own block gets the state after its last sure token. Once the step has shown
    how many guesses were right, the last of those gives its blocks in exchange."""

    def __init__(self, pool: BlockPool, kinds: tuple[Retention, ...], block_size: int) -> None:
        self._pool = pool
        self._size = block_size
        self._width = len(kinds)
        self._tables = [table for table, kind in enumerate(kinds) if kind.recurrent]
        self._spares: dict[Sequence, list[dict[int, int]]] = {}  # For each guess, by table.

    def reserve(self, seq: Sequence, count: int) -> int:
        """For how many of so many guesses it has room. They stay inside the current block."""
        if not self._tables:
            return count
        left = -(seq.computed + 1) % self._size
        if count := min(count, left, self._pool.free // len(self._tables)):
            spares = [
                {table: self._pool.allocate() for table in self._tables} for _ in range(count)
            ]
            self._spares[seq] = spares
        return count

    def for_plan(self, firsts: list[tuple[Sequence, int]]) -> np.ndarray | None:
        """`StepPlan.guess_states`, given where each sequence's guesses begin in the step."""
        rows = [
            [first + i, *(blocks.get(table, -1) for table in range(self._width))]
            for seq, first in firsts
            for i, blocks in enumerate(self._spares.get(seq, ()))
        ]
        return np.array(rows, np.int32) if rows else None

    def take(self, seq: Sequence, kept: int) -> dict[int, int]:
        """The blocks, by table, with the state after so many guesses. The others are released."""
        spares = self._spares.pop(seq, [])
        right = spares.pop(kept - 1) if spares and kept else {}
        self._pool.release(block for blocks in spares for block in blocks.values())
        return right
