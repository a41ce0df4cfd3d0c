"""Which blocks each sequence holds, in every block table, and what a new one can reuse."""

from bisect import bisect_right
from collections.abc import Container, Iterable
from typing import Any, Literal

import numpy as np

from engine.plugin import Capacity, Retention
from engine.plugin.plan import most_blocks
from engine.scheduler.block_pool import BlockPool, Key
from engine.scheduler.counts import Counts
from engine.scheduler.guess_states import GuessStates
from engine.scheduler.host_tier import HostTier
from engine.scheduler.sequence import Sequence
from engine.scheduler.snapshots import PendingCopies, SnapshotIndex, choose_mark

StateCaching = Literal["none", "align", "all"]


class KvManager:
    """All tables draw on one pool, and a sequence holds only what its next step reads or writes.

    Steps run in order, so a block may be handed on while a step that uses it is in flight. It must
    not be handed on within the step that is being planned.

    KV enters the prefix cache as soon as the step that fills it is planned, so the next sequence,
    even in that same step, finds it. A recurrent state enters when that step's plan is closed.
    """

    def __init__(
        self, capacity: Capacity, prefix_caching: bool, state_caching: StateCaching, counts: Counts
    ) -> None:
        limits = capacity.limits
        self._capacity = capacity
        self._counts = counts
        self._size = capacity.block_size
        self._kinds = capacity.tables
        self._recurrent = any(kind.recurrent for kind in self._kinds)
        self._releases_early = any(kind != Retention() for kind in self._kinds)
        unusable = limits.whole_prompts or (self._recurrent and state_caching == "none")
        self._sharing = prefix_caching and not unusable
        # With the prefix cache off, the host's tier still serves those that were preempted.
        self._swapping = capacity.host_blocks > 0 and not (unusable or self._recurrent)
        self._takes_snapshots = self._sharing and self._recurrent
        self._all_states = state_caching == "all"
        lengths = range(1, limits.max_model_len + 1)
        self.max_length = bisect_right(lengths, capacity.num_blocks, key=self.most_blocks)
        # No more run at once than can all decode in one step.
        self.max_running = min(limits.max_seqs, limits.max_tokens, limits.max_logit_rows)
        shape = self.max_running, self._count(self.max_length)
        self._tables = [np.zeros(shape, np.int32) for _ in self._kinds]
        self.clear()

    def clear(self) -> None:
        """Forget every block."""
        size = self._capacity.host_blocks
        self._host = HostTier(size, self._counts) if size else None
        self.pool = BlockPool(self._capacity.num_blocks, self._host.save if self._host else None)
        self.snapshots = SnapshotIndex((self.pool.size + size) // len(self._kinds))
        self._copies = PendingCopies(self.pool)
        self.guess_states = GuessStates(self.pool, self._kinds, self._size)
        self._free_rows = list(range(self.max_running))
        self._grown: list[Sequence] = []

    def most_blocks(self, length: int, stride: int = 1) -> int:
        """The blocks that let a sequence reach a length alone, `stride` tokens a step."""
        extra = self._count(stride) if stride > 1 else 0
        return sum(
            min(most_blocks(kind, length, self._size) + extra, self._count(length))
            for kind in self._kinds
        )

    def cached_length(
        self, seq: Sequence, stored: Container[Key] = (), ends: Iterable[int] = ()
    ) -> int:
        """The longest prefix that every table can serve, if it also had the `stored` blocks, whose
        snapshots have the lengths `ends`. The cache holds KV, not logits: a position whose logits
        are wanted must be computed."""
        if self._capacity.rope_switch:  # What it can reuse depends on that.
            seq.choose_rope(self._capacity.rope_switch)
        if not (self._sharing or (self._swapping and seq.cached_tokens is not None)):
            return 0
        size, length = self._size, seq.first_row

        def first_gap(length: int) -> int | None:
            return next((i for i, key in self.missing(seq, length) if key not in stored), None)

        while length := seq.cut(length - length % size):
            if length % size:
                continue
            # A prefix that reaches past a missing block needs it, or else is longer than this one.
            if (gap := first_gap(length)) is None:
                break
            length = gap * size
        ends = (end for end in self._snapshot_ends(seq, length, ends) if first_gap(end) is None)
        return next(ends, length)

    def missing(self, seq: Sequence, length: int) -> Iterable[tuple[int, Key]]:
        """Of the blocks that let a sequence go on from a length, those that are not in memory."""
        pool, host = self.pool, self._host or ()
        return ((i, k) for i, k in self._keys(seq, length) if k not in pool and k not in host)

    def touch(self, seq: Sequence, length: int) -> None:
        """Make the blocks that the pool has of a prefix the last to be evicted."""
        found = (self.pool.find(key) for _, key in self._keys(seq, length))
        self.pool.share(blocks := [block for block in found if block is not None])
        self.pool.release(reversed(blocks))

    def will_serve(self, ahead: Sequence, seq: Sequence, cached: int) -> bool:
        """Whether a prompt under way is about to cache the block after `seq`'s cached prefix."""
        size = self._size
        if not self._sharing or self._recurrent or ahead.computed >= cached + size:
            return False
        if cached + size > min(seq.first_row, ahead.prefill_end):
            return False
        return ahead.hash_of(cached // size, size) == seq.hash_of(cached // size, size)

    def can_admit(self, seq: Sequence, prefilling: Iterable[Sequence]) -> bool:
        """Whether `admit` would succeed."""
        cached = self.cached_length(seq)
        found = (self.pool.find(key) for _, key in self._keys(seq, cached))
        return self._fits(seq, cached, [block for block in found if block is not None], prefilling)

    def admit(self, seq: Sequence, prefilling: Iterable[Sequence]) -> bool:
        """Give a sequence its cached prefix, if there is room for the rest of its prompt and of
        those that are under way."""
        pool, cached = self.pool, self.cached_length(seq)
        hits = [(index, key, pool.find(key)) for index, key in self._keys(seq, cached)]
        present = [block for _, _, block in hits if block is not None]
        if not self._fits(seq, cached, present, prefilling):
            return False
        pool.share(present)
        if self._host is not None:
            self._host.pin([key for _, key, block in hits if block is None])
        seq.table_row = self._free_rows.pop()
        seq.blocks = [{} for _ in self._kinds]
        for index, key, block in hits:
            if block is None:
                assert self._host is not None
                block = pool.allocate()
                self._host.load(key, block)
                pool.cache(block, key)
            self._put(seq, key[0], index, block)
        seq.computed, seq.room = cached, self._count(cached) * self._size
        seq.cached_blocks, seq.draft_lag = cached // self._size, 0
        if self._takes_snapshots:
            seq.mark = choose_mark(seq, self._size)
            if cached % self._size:
                self.snapshots.add(seq, cached, self._size)
                self._go_on_in_copies(seq)
        return True

    def allocatable(self, seq: Sequence, stop: int) -> int:
        """How far towards `stop` the free blocks would take a sequence in one step."""
        if stop <= seq.room:
            return stop
        self._cache_and_release(seq)
        if (stop - seq.room) * len(self._kinds) <= self.pool.free:  # Even at a block a token.
            return stop
        if self._needs(seq, stop) <= self.pool.free:
            return stop
        edges = range(seq.room, stop, self._size)
        return edges[bisect_right(edges, self.pool.free, key=lambda e: self._needs(seq, e)) - 1]

    def allocate(self, seq: Sequence, stop: int) -> None:
        """Take the blocks for a step that ends at `stop`, which must fit."""
        have, last = seq.room // self._size, (stop - 1) // self._size
        if self._releases_early:
            self._grown.append(seq)
        if last >= have:
            self._grow(seq, have, last)
        if seq.computed == seq.mark and self.pool.free >= len(self._kinds) and self._snapshot(seq):
            self._go_on_in_copies(seq)

    def allocate_guesses(self, seq: Sequence, count: int) -> int:
        """Make room for up to so many after its next token. A guess preempts nobody."""
        count = self.guess_states.reserve(seq, count)
        stop = self.allocatable(seq, seq.computed + 1 + count)
        if count := stop - seq.computed - 1:
            self.allocate(seq, stop)
        return count

    def keep_guesses(self, seq: Sequence, kept: int) -> None:
        """Go on from the recurrent state after those that were right."""
        index = (seq.computed - 1) // self._size
        for table, block in self.guess_states.take(seq, kept).items():
            self.pool.release([seq.blocks[table][index]])
            self._put(seq, table, index, block)

    def cache_planned(self, seq: Sequence) -> None:
        """Let others find, at once, the KV that has been planned for a sequence."""
        if self._sharing and not self._recurrent:
            self._cache_full(seq)

    def free(self, seq: Sequence) -> None:
        self.guess_states.take(seq, 0)
        if self._sharing or (self._swapping and seq.finish_reason is None):
            self._cache_full(seq)
        if not self._copies.pop(seq) and self._takes_snapshots and not seq.pooling:
            self._snapshot(seq)
        # The end of a sequence is evicted before its start.
        held = sorted((entry for table in seq.blocks for entry in table.items()), reverse=True)
        self.pool.release(block for _, block in held)
        seq.blocks = []
        if seq in self._grown:  # It is preempted while a step is being planned.
            self._grown.remove(seq)
        self._free_rows.append(seq.table_row)

    def close_step(self) -> None:
        """Call it when a step has been planned in full."""
        while self._grown:
            self._cache_and_release(self._grown.pop())

    def tables(self, seqs: list[Sequence], longest: int) -> tuple[np.ndarray, ...]:
        width = -(-longest // self._size)
        if len(seqs) == 1:  # A slice is several times quicker.
            row = seqs[0].table_row
            return tuple([table[row : row + 1, :width].copy() for table in self._tables])
        rows = np.array([seq.table_row for seq in seqs], np.intp)
        return tuple([table[rows, :width] for table in self._tables])

    def take_copies(self) -> dict[str, Any]:
        """The `saves`, `loads` and `copies` of the very next plan."""
        saves, loads = self._host.take_copies() if self._host else (None, None)
        return {"saves": saves, "loads": loads, "copies": self._copies.take()}

    def _grow(self, seq: Sequence, have: int, last: int) -> None:
        for table, kind in enumerate(self._kinds):
            if kind.recurrent:
                self._tables[table][seq.table_row, have:last] = -1
                if have and not self._sharing:  # No one else can want the old state.
                    self._put(seq, table, last, seq.blocks[table].pop(have - 1))
            for index in self._fresh(kind, have, last + 1):
                self._put(seq, table, index, self.pool.allocate())
            if self._takes_snapshots and self._capacity.disk_cache and not kind.recurrent:
                # Or a snapshot on disk would hold, past its end, the KV of another's prompt.
                self._copies.add(seq, -1, seq.blocks[table][last])
        seq.room = (last + 1) * self._size

    def _snapshot(self, seq: Sequence) -> bool:
        """Cache the blocks in which a sequence has stopped. True if it may write them no more."""
        index, inside = divmod(seq.computed, self._size)
        if not inside or seq.computed > len(seq.tokens):
            return False
        self.snapshots.add(seq, seq.computed, self._size)
        digest = seq.hash_at(seq.computed, self._size)
        for table, held in enumerate(seq.blocks):
            self.pool.cache(held[index], (table, digest))
        return True

    def _go_on_in_copies(self, seq: Sequence) -> None:
        index = seq.computed // self._size
        for table, held in enumerate(seq.blocks):
            self._copies.add(seq, held[index], block := self.pool.allocate())
            self._put(seq, table, index, block)

    def _snapshot_ends(self, seq: Sequence, least: int, others: Iterable[int]) -> list[int]:
        """The lengths above `least` at which a sequence might find a snapshot, longest first."""
        size = self._size
        if not self._takes_snapshots:
            return []
        if self.most_blocks(seq.prefill_end) + len(self._kinds) > self.pool.size:
            return []  # There would never be room for the copies.
        ends = set(others)
        for edge in range(least, seq.first_row, size):
            ends.update(self.snapshots.after(seq.hash_at(edge, size)))
        return sorted((e for e in ends if least < e == seq.cut(e) <= seq.first_row), reverse=True)

    def _fits(
        self, seq: Sequence, cached: int, hits: list[int], prefilling: Iterable[Sequence]
    ) -> bool:
        # A block is left for each running sequence, or the newcomer would soon be preempted.
        reserve = (self.max_running - len(self._free_rows)) * len(self._kinds)
        for other in prefilling:
            reserve += max(self.most_blocks(other.prefill_end) - sum(map(len, other.blocks)), 0)
        needed = self.most_blocks(seq.prefill_end) - self.pool.count_held(hits)
        copies = len(self._kinds) if cached % self._size else 0
        return needed + copies + reserve <= self.pool.free

    def _cache_and_release(self, seq: Sequence) -> None:
        """Cache what earlier steps have filled, and let go of what no later one will read."""
        if self._sharing:
            self._cache_full(seq)
        if self._releases_early:
            position = seq.computed - len(seq.proposal) - seq.draft_lag
            if seq.constraint is not None:  # If a mask is late, its position is computed again.
                position = min(position, len(seq.tokens))
            for kind, held in zip(self._kinds, seq.blocks, strict=True):
                if first := self._first_read(kind, position):
                    self.pool.release([held.pop(index) for index in list(held) if index < first])

    def _cache_full(self, seq: Sequence) -> None:
        # `tokens` has no token that is yet to be drawn, and none that was only proposed.
        full = min(seq.computed - seq.draft_lag, len(seq.tokens)) // self._size
        for index in range(seq.cached_blocks, full):
            digest = seq.hash_of(index, self._size)
            for table, held in enumerate(seq.blocks):
                if index in held:
                    self.pool.cache(held[index], (table, digest))
        seq.cached_blocks = full

    def _keys(self, seq: Sequence, length: int) -> Iterable[tuple[int, Key]]:
        """The blocks, by rising index, that let a sequence go on from a length."""
        count, size = self._count(length), self._size
        firsts = [max(min(self._first_read(kind, length), count - 1), 0) for kind in self._kinds]
        for index in range(min(firsts), count):
            digest = seq.hash_of(index, size) if index < count - 1 else seq.hash_at(length, size)
            for table, first in enumerate(firsts):
                if index >= first:
                    yield index, (table, digest)

    def _first_read(self, kind: Retention, position: int) -> int:
        """The first block that a step from this position reads."""
        if kind.recurrent:
            position -= 1
        elif kind.window:
            position -= kind.window - 1
        else:
            position -= position % kind.chunk if kind.chunk else position
        return max(position, 0) // self._size

    def _fresh(self, kind: Retention, have: int, count: int) -> range:
        """The entries that get new blocks as a table grows from `have` entries to `count`."""
        if not kind.recurrent or (self._sharing and self._all_states):
            return range(have, count)
        kept = 2 if self._sharing else int(not have)
        return range(max(have, count - kept), count)

    def _needs(self, seq: Sequence, stop: int) -> int:
        have, count = seq.room // self._size, self._count(stop)
        return sum([len(self._fresh(kind, have, count)) for kind in self._kinds])

    def _put(self, seq: Sequence, table: int, index: int, block: int) -> None:
        self._tables[table][seq.table_row, index] = seq.blocks[table][index] = block

    def _count(self, tokens: int) -> int:
        return -(-tokens // self._size)
