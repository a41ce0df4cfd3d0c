"""The prefix cache on disk, as the scheduler sees it. No step waits for the disk.

A prompt is looked up when it arrives. When its turn comes, its pages are put into the pool between
steps, as if a request had just left them there, and it is admitted like any other.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, islice

from engine.plugin import Capacity, Page, StoreState, Transfers
from engine.plugin.store import Listing, label
from engine.scheduler.counts import Counts
from engine.scheduler.disk_saves import DiskSaves, page_of
from engine.scheduler.kv_manager import KvManager
from engine.scheduler.sequence import Sequence

_LEAST_TOKENS = 256  # Fewer are not worth a look.
_MOST_SEARCHES = 64
_READ_AHEAD_BYTES = 64 << 20
# A prompt waits for a disk that does not answer so long, and for this share of its computing time.
_PATIENCE_SECONDS, _PATIENCE_SHARE = 0.1, 0.05
_FORCED_PATIENCE_SECONDS = 10.0
# Until a prompt has been timed. It errs on the slow side: what is on disk has been found to pay.
_ASSUMED_TOKEN_SECONDS = 0.01
_TIMED_TOKENS = 64  # A shorter step says little about the speed of prompts.
_LEARNING = 0.2
_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Disk:
    """How to reach the workers' stores, and what the user asked of them."""

    transfer: Callable[[Transfers], StoreState]
    bytes_per_hour: int
    forced: bool = False
    """Use it even where computing is faster."""


@dataclass
class _Lookup:
    number: int
    hashes: list[bytes] | None = None
    deadline: float = 0.0
    found: Listing | None = None


@dataclass
class _Restore:
    seq: Sequence
    length: int
    pages: deque[Page]
    tokens_per_page: float
    deadline: float = math.inf  # Until its reads are asked for, which may be a long step later.


class DiskTier:
    def __init__(
        self,
        disk: Disk,
        capacity: Capacity,
        kv: KvManager,
        counts: Counts,
        clock: Callable[[], float],
    ) -> None:
        self._disk, self._kv, self._counts, self._clock = disk, kv, counts, clock
        self._size = capacity.block_size
        self._least = 1 if disk.forced else _LEAST_TOKENS
        self._window = min(max(_READ_AHEAD_BYTES // max(capacity.block_bytes, 1), 2), 256)
        self._token_seconds = _ASSUMED_TOKEN_SECONDS
        self._timed, self._last_end = False, 0.0
        self._numbers = count()
        self._saves = DiskSaves(capacity, disk.bytes_per_hour)
        self._lookups: dict[Sequence, _Lookup] = {}
        self._unanswered: OrderedDict[Sequence, _Lookup] = OrderedDict()
        self._restore: _Restore | None = None
        self._state = StoreState()

    @property
    def awaited(self) -> bool:
        """Whether a prompt may be waiting for it."""
        return bool(self._unanswered or self._restore)

    def idle_wait(self) -> float:
        return self._saves.idle_wait(self._clock()) if self._saves else math.inf

    def observe(self, began: float, prompt_tokens: int) -> None:
        """Call it as each step ends."""
        began, self._last_end = max(began, self._last_end), self._clock()
        if prompt_tokens >= _TIMED_TOKENS:
            error = (self._last_end - began) / prompt_tokens - self._token_seconds
            self._token_seconds += error * (_LEARNING if self._timed else 1)
            self._timed = True

    def look_up(self, seq: Sequence) -> None:
        if seq.first_row >= self._least and not seq.pooling:
            self._lookups[seq] = self._unanswered[seq] = _Lookup(next(self._numbers))

    def forget(self, seq: Sequence) -> None:
        """It has been admitted or has ended, or is to be computed after all."""
        self._lookups.pop(seq, None)
        self._unanswered.pop(seq, None)
        if self._restore and self._restore.seq is seq:
            self._restore = None

    def save(self, seq: Sequence) -> None:
        """Store, by and by, what is cached of a sequence."""
        length = min(seq.computed, len(seq.tokens))
        if length < self._least or seq.pooling:
            return
        if self._pays(length / self._kv.most_blocks(length)):
            self._saves.add(next(self._numbers), seq, length, self._clock())

    def clear(self) -> None:
        """The workers have lost what they were doing."""
        self._forget_all()
        self._saves.clear()
        self._saves.unwritten = 0
        self._state = StoreState()

    def holds_back(self, seq: Sequence, prefilling: Iterable[Sequence]) -> bool:
        """Whether a sequence whose turn has come should wait for the disk."""
        if (lookup := self._lookups.get(seq)) is None:
            return False
        if lookup.found is None:
            self._unanswered.move_to_end(seq, last=False)
        elif lookup.found and not self._restore and self._kv.can_admit(seq, prefilling):
            self._restore = self._plan_restore(seq, lookup.found)
        return lookup.found is None or bool(lookup.found and self._restore)

    def exchange(self, busy: bool) -> None:
        """Say what is wanted, and learn what is done. Every planned step must be submitted."""
        now, kv, saves = self._clock(), self._kv, self._saves
        allowance = saves.allowance(now, busy)
        searches = self._searches(now) if self._unanswered else {}
        if not (searches or self._restore or allowance):
            return
        writes, restores = saves.writes(kv.pool, allowance, now), self._place(now)
        self._counts.disk_saved_blocks += len(writes)
        self._counts.disk_restored_blocks += len(restores)
        transfers = Transfers(
            **(kv.take_copies() if writes or restores else {}),  # They may involve those blocks.
            writes=writes,
            restores=restores,
            searches=searches | saves.searches(begin=allowance > 0),
            reads=list(islice(self._restore.pages, self._window)) if self._restore else (),
        )
        self._update(self._disk.transfer(transfers))

    def flush(self, seconds: float) -> None:
        """Save what waits, for so long at most."""
        deadline = time.monotonic() + seconds
        self._forget_all()
        self._saves.hurry()
        while (self._saves or self._saves.unwritten) and time.monotonic() < deadline:
            if self._saves:
                self.exchange(busy=False)
            else:
                self._update(self._disk.transfer(Transfers()))
            time.sleep(_POLL_SECONDS)

    def _forget_all(self) -> None:
        self._lookups, self._unanswered, self._restore = {}, OrderedDict(), None

    def _pays(self, tokens_per_page: float) -> bool:
        return self._disk.forced or self._state.page_seconds < tokens_per_page * self._token_seconds

    def _patience(self, tokens: float) -> float:
        least = _FORCED_PATIENCE_SECONDS if self._disk.forced else _PATIENCE_SECONDS
        return least + _PATIENCE_SHARE * tokens * self._token_seconds

    def _searches(self, now: float) -> dict[int, list[bytes]]:
        searches, size = {}, self._size
        for seq, lookup in list(islice(self._unanswered.items(), _MOST_SEARCHES)):
            if lookup.hashes is None:
                cached = self._kv.cached_length(seq)
                if seq.first_row - cached < self._least:
                    self.forget(seq)
                    continue
                edges = range(cached - cached % size, seq.first_row + 1, size)
                lookup.hashes = [seq.hash_at(edge, size) for edge in edges]
                lookup.deadline = now + self._patience(seq.first_row - cached)
            searches[lookup.number] = lookup.hashes
        return searches

    def _update(self, state: StoreState) -> None:
        self._state, now = state, self._clock()
        self._saves.update(state)
        for seq, lookup in list(islice(self._unanswered.items(), _MOST_SEARCHES)):
            if lookup.number in state.found:
                lookup.found = state.found[lookup.number]
                del self._unanswered[seq]
            elif lookup.hashes is not None and now > lookup.deadline:
                self.forget(seq)
        if restore := self._restore:
            late = now > restore.deadline and restore.pages[0] not in state.read
            if late or not self._pays(restore.tokens_per_page):
                self.forget(restore.seq)

    def _plan_restore(self, seq: Sequence, found: Listing) -> _Restore | None:
        kv, size = self._kv, self._size
        stored = {
            (table, digest): length
            for table, length, name in found
            if length <= seq.first_row and label(digest := seq.hash_at(length, size)) == name
        }
        cached, length = kv.cached_length(seq), kv.cached_length(seq, stored, stored.values())
        keys = [key for _, key in kv.missing(seq, length)]
        if not keys or not self._pays(gain := (length - cached) / len(keys)):
            return None
        kv.touch(seq, length)
        pages = deque(page_of(seq, key[0], stored[key], size) for key in keys)
        return _Restore(seq, length, pages, gain)

    def _place(self, now: float) -> list[tuple[Page, int]]:
        """Give blocks to the pages that have been read."""
        if (restore := self._restore) is None:
            return []
        seq, pages, pool, placed = restore.seq, restore.pages, self._kv.pool, []
        before = len(pages)
        while pages and self._state.read.get(page := pages[0]) and pool.free:
            if (key := (page.table, page.digest)) not in pool:
                pool.cache(block := pool.allocate(), key)
                placed.append((page, block))
            pages.popleft()
        if len(pages) < before or restore.deadline == math.inf:
            restore.deadline = now + self._patience(restore.tokens_per_page * len(pages))
        pool.release(block for _, block in reversed(placed))
        if pages and self._state.read.get(page := pages[0]) is False:  # Try a shorter prefix.
            lookup, self._restore = self._lookups[seq], None
            assert lookup.found is not None
            lookup.found -= {(page.table, page.length, label(page.digest))}
        elif not (pages and pool.free + len(placed)):
            if restore.length % self._size:
                self._kv.snapshots.add(seq, restore.length, self._size)
            self.forget(seq)
        return placed
