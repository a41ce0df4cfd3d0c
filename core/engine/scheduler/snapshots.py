"""Snapshots: recurrent states that are cached where a turn ends, and not only at a block's edge.

A snapshot is a partly filled block of every table, under the hash of the tokens up to its end. Like
any cached block it is never written again, so a sequence goes on from it in copies.
"""

from collections import OrderedDict

import numpy as np

from engine.scheduler.block_pool import BlockPool
from engine.scheduler.sequence import Sequence

# A prompt ends in the opening of a reply, which many templates write otherwise once that reply is
# history. So a prompt's snapshot is taken this many tokens before its end.
_REPLY_OPENING = 16
_LEAST_GAIN = 32  # Tokens that a snapshot must save, to pay for the step that it adds.


def choose_mark(seq: Sequence, size: int) -> int:
    """Where a step of a prompt that has just been admitted should end. -1: anywhere."""
    mark = seq.cut(seq.prompt_len - _REPLY_OPENING)
    if mark % size < _LEAST_GAIN:
        mark = seq.cut(mark - mark % size)
    last_edge = (seq.prompt_len - 1) // size * size  # That state is kept anyway.
    return -1 if seq.pooling or mark == last_edge or mark - seq.computed < _LEAST_GAIN else mark


class SnapshotIndex:
    """At which lengths to look for one. It may list some that are gone. Any thread may read it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: OrderedDict[bytes, tuple[bytes, int]] = OrderedDict()  # Oldest first.
        self._lengths: dict[bytes, tuple[int, ...]] = {}  # By the hash of the full blocks before.

    def after(self, parent: bytes) -> tuple[int, ...]:
        return self._lengths.get(parent, ())

    def add(self, seq: Sequence, length: int, size: int) -> None:
        parent, digest = seq.hash_at(length - length % size, size), seq.hash_at(length, size)
        if self._known.pop(digest, None) is None:
            self._lengths[parent] = *self.after(parent), length
        self._known[digest] = parent, length
        if len(self._known) > self._most:
            _, (parent, length) = self._known.popitem(last=False)
            (left := list(self._lengths.pop(parent))).remove(length)
            if left:
                self._lengths[parent] = tuple(left)


class PendingCopies:
    """The `copies` of the next plan. Until then it holds their sources."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._copies: dict[Sequence, list[tuple[int, int]]] = {}

    def add(self, seq: Sequence, source: int, target: int) -> None:
        self._copies.setdefault(seq, []).append((source, target))

    def pop(self, seq: Sequence) -> list[tuple[int, int]]:
        copies = self._copies.pop(seq, [])
        self._pool.release(source for source, _ in copies if source >= 0)
        return copies

    def take(self) -> np.ndarray | None:
        if not self._copies:
            return None
        return np.array([copy for seq in list(self._copies) for copy in self.pop(seq)], np.int32)
