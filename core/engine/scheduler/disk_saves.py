"""Which cached blocks go to disk, and when. It holds none: one that is evicted first is lost."""

import math
from collections import deque
from dataclasses import dataclass

from engine.plugin import Capacity, Page, Retention, StoreState
from engine.plugin.store import Listing, label
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.sequence import Sequence

_MOST_PREFIXES = 256
_BACKLOG_BYTES = 32 << 20  # Copied to the host, and not yet written.
_TURN_BYTES = 1 << 20  # Saved at once while requests run, or else one page.
_QUIET_SECONDS = 0.05  # Without a request, before saving goes at full speed.
_POLL_SECONDS = 0.002


def page_of(seq: Sequence, table: int, length: int, size: int) -> Page:
    return Page(
        table, length, seq.hash_at((length - 1) // size * size, size), seq.hash_at(length, size)
    )


@dataclass
class _Prefix:
    number: int
    hashes: list[bytes]
    """At the edges of its blocks."""
    snapshots: list[Page]
    """Of table 0."""
    pages: deque[Page] | None = None
    """Those that the disk lacks, once it has been searched."""


class DiskSaves:
    """Sealing and writing take cores from the steps. So they go at full speed only while no request
    runs, and otherwise at the pace that spreads an hour's writes over the hour."""

    def __init__(self, capacity: Capacity, bytes_per_hour: int) -> None:
        self._size, self._kinds = capacity.block_size, capacity.tables
        page_bytes = max(capacity.block_bytes, 1)
        self._backlog = min(max(_BACKLOG_BYTES // page_bytes, 2), 256)
        self._turn = min(max(_TURN_BYTES // page_bytes, 1), self._backlog)
        self._turn_seconds = 3600 * max(page_bytes, _TURN_BYTES) / bytes_per_hour
        self._waiting: deque[_Prefix] = deque(maxlen=_MOST_PREFIXES)
        self._current: _Prefix | None = None
        self.unwritten = 0
        self._last_busy = self._last_turn = self._last_progress = 0.0

    def __bool__(self) -> bool:
        return bool(self._current or self._waiting)

    def add(self, number: int, seq: Sequence, length: int, now: float) -> None:
        size = self._size
        if not self:
            self._last_turn = now
        self._last_busy = self._last_progress = now
        hashes = [seq.hash_at(edge, size) for edge in range(0, length + 1, size)]
        ends = sorted({end for end in (seq.mark, length) if 0 < end <= length and end % size})
        self._waiting.append(_Prefix(number, hashes, [page_of(seq, 0, end, size) for end in ends]))

    def clear(self) -> None:
        self._waiting.clear()
        self._current = None

    def hurry(self) -> None:
        """No request is about to come."""
        self._last_busy = -math.inf

    def idle_wait(self, now: float) -> float:
        """The seconds until it has more to do. It asks a disk that is stuck ever more seldom."""
        quiet = self._last_busy + _QUIET_SECONDS - now
        return max(quiet, _POLL_SECONDS, (now - self._last_progress) / 4)

    def allowance(self, now: float, busy: bool) -> int:
        """How many pages it may save now."""
        if busy:
            self._last_busy = self._last_progress = now
        if not self:
            return 0
        if now >= self._last_busy + _QUIET_SECONDS:
            return self._backlog
        if now < self._last_turn + self._turn_seconds:
            return 0
        self._last_turn = now
        return self._turn

    def searches(self, begin: bool) -> dict[int, list[bytes]]:
        """The newest goes first: it is the likeliest to be whole, and covers its earlier turns."""
        if begin and self._waiting and not self._current:
            self._current = self._waiting.pop()
        prefix = self._current
        return {prefix.number: prefix.hashes} if prefix and prefix.pages is None else {}

    def writes(self, pool: BlockPool, most: int, now: float) -> list[tuple[Page, int]]:
        if not self._current or (pages := self._current.pages) is None:
            return []
        writes: list[tuple[Page, int]] = []
        while pages and len(writes) < min(most, self._backlog - self.unwritten):
            page, self._last_progress = pages.popleft(), now
            if (block := pool.find((page.table, page.digest))) is not None:
                writes.append((page, block))
            elif self._kinds[page.table] == Retention() and page.length % self._size == 0:
                pages.clear()  # Nothing after it could be used.
        if not pages:
            self._current = None
        return writes

    def update(self, state: StoreState) -> None:
        self.unwritten = state.unwritten
        if state.refusing:
            self.clear()
        elif (prefix := self._current) and prefix.number in state.found:
            prefix.pages = self._lacking(prefix, state.found[prefix.number])

    def _lacking(self, prefix: _Prefix, found: Listing) -> deque[Page]:
        hashes, tables = prefix.hashes, range(len(self._kinds))
        pages = [Page(0, i * self._size, hashes[i - 1], hashes[i]) for i in range(1, len(hashes))]
        if any(kind.recurrent for kind in self._kinds):
            pages = sorted(pages + prefix.snapshots)
        labelled = ((page, label(page.digest)) for page in pages)
        return deque(
            page._replace(table=table)
            for page, name in labelled
            for table in tables
            if (table, page.length, name) not in found
        )
