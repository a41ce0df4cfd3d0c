"""Which sequences run and which wait: admission and preemption."""

import time
from collections.abc import Collection, Iterator

from engine.scheduler.counts import Counts
from engine.scheduler.disk_tier import DiskTier
from engine.scheduler.kv_manager import KvManager
from engine.scheduler.queue import WaitingQueue
from engine.scheduler.sequence import FinishReason, Sequence


class RunningBatch:
    """The youngest sequence is preempted first, unless one request has more than its share of the
    batch: then that request's youngest is. So the oldest is never preempted."""

    def __init__(
        self, kv: KvManager, max_tokens: int, counts: Counts, disk: DiskTier | None
    ) -> None:
        self._kv = kv
        self._disk = disk
        self._max_tokens = max_tokens
        self._counts = counts
        self.awaiting_masks: set[Sequence] = set()  # They sit out steps, and are not admitted.
        self.waiting = WaitingQueue(max_tokens, kv.max_running)
        self.running: list[Sequence] = []  # Oldest first.
        self.prefilling: list[Sequence] = []  # Those part-way through a prompt, longest first.
        self.alone: list[Sequence] = []  # While there are any, only the last of them runs.
        self._refused: tuple[Sequence, int] | None = None  # And the free blocks that did not do.

    def finish(self, seq: Sequence, reason: FinishReason) -> None:
        if seq.finish_reason is not None:
            return
        seq.finish_reason = reason
        self.awaiting_masks.discard(seq)
        if seq in self.alone:
            self.alone.remove(seq)
        if seq in self.waiting:
            self.waiting.remove(seq)
            self._refused = None
        else:
            self._free(seq)
        if self._disk:
            self._disk.forget(seq)
            if reason != "error":
                self._disk.save(seq)

    def reset(self, alone: Collection[Sequence]) -> None:
        """Queue everything again, without freeing blocks: the pool is about to be cleared."""
        seqs, suspects = [*self.running, *self.waiting], {*self.alone, *alone}
        self.waiting = WaitingQueue(self._max_tokens, self._kv.max_running)
        for seq in seqs:
            seq.rewind()
            self.waiting.append(seq)
        self.alone = [seq for seq in seqs if seq in suspects]
        self.running, self.prefilling, self._refused = [], [], None

    def admit_next(self) -> Sequence | None:
        """The sequence whose turn it is, if there is room for it."""
        if self.alone:
            seq = None if self.running or self.alone[-1] in self.awaiting_masks else self.alone[-1]
        else:
            seq = next(self.waiting.heads(self.awaiting_masks), None)
        return seq if seq and self._admit(seq) else None

    def admit_shorter(self) -> Sequence | None:
        """Another request's prompt that may pass those under way, if there is room for it."""
        if self.alone or not self._long_prompt() or len(self.running) == self._kv.max_running:
            return None
        seq = next(self._shorter(), None)
        return seq if seq and self._admit(seq) else None

    def preempt_for_fairness(self) -> None:
        """Make room for a request that waits while another has more than its share. Call it before
        a step is begun: a sequence that is in the step cannot be preempted."""
        waiting = self.waiting
        # Room for one that cannot begin yet would go back to the sequence that gave it up.
        heads = self._shorter() if self._long_prompt() else waiting.heads(self.awaiting_masks)
        if self.alone or (seq := waiting.least_served(heads)) is None:
            return
        while (group := waiting.over_share(seq)) is not None:
            waiting.begin_turn(seq.group)
            victim = self._youngest(group)
            if victim.computed >= victim.end or self._fits(seq):  # Or its last step is in flight.
                return
            self.preempt(victim)
            waiting.end_turn(group)

    def victim(self) -> Sequence:
        """The sequence to preempt when blocks run out."""
        youngest = self.running[-1]
        group = self.waiting.over_share(youngest)
        return youngest if group is None else self._youngest(group)

    def preempt(self, seq: Sequence) -> None:
        self.requeue(seq)
        self._counts.preemptions += 1

    def requeue(self, seq: Sequence) -> None:
        self._free(seq)
        self.waiting.prepend(seq)

    def _long_prompt(self) -> int:
        """What the shortest prompt under way has left, if that is more than a step. Else 0."""
        left = sum(seq.prefill_end - seq.computed for seq in self.prefilling[-1:])
        return left if left > self._max_tokens else 0

    def _shorter(self) -> Iterator[Sequence]:
        """Other requests' prompts that are less than half of that. Prompts of like length go one
        by one, which ends all but the last of them sooner."""
        kv, left = self._kv, self._long_prompt()
        for seq in self.waiting.heads(self.awaiting_masks):
            if any(seq.group is other.group for other in self.prefilling):
                continue
            cached = kv.cached_length(seq)
            short = 2 * (seq.prefill_end - cached) < left
            if short and not any(kv.will_serve(other, seq, cached) for other in self.prefilling):
                yield seq

    def _youngest(self, group: object) -> Sequence:
        return next(seq for seq in reversed(self.running) if seq.group is group)

    def _fits(self, seq: Sequence) -> bool:
        return len(self.running) < self._kv.max_running and self._kv.can_admit(seq, self.prefilling)

    def _admit(self, seq: Sequence) -> bool:
        kv, refused = self._kv, self._refused
        if len(self.running) == kv.max_running or seq.rows_in_flight:
            return False
        if refused and refused[0] is seq and kv.pool.free <= refused[1]:
            return False
        if self._disk and self._disk.holds_back(seq, self.prefilling):
            return False
        if not kv.admit(seq, self.prefilling):
            self._refused = seq, kv.pool.free
            return False
        if self._disk:
            self._disk.forget(seq)
        if seq.cached_tokens is None:
            seq.cached_tokens, seq.admitted_at = seq.computed, time.monotonic()
            self._counts.cached_tokens += seq.computed
            self._counts.prompt_tokens += seq.prompt_len
        if seq.editor is not None:
            seq.editor.forget_copy()  # Its list went with its row of the tables.
        self.waiting.admit(seq)
        self.running.append(seq)
        self.prefilling.append(seq)
        self._refused = None
        return True

    def _free(self, seq: Sequence) -> None:
        self._kv.free(seq)
        self.waiting.release(seq)
        self.running.remove(seq)
        self._refused = None
        if seq in self.prefilling:
            self.prefilling.remove(seq)
