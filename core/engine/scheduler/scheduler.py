"""Continuous batching: a step decodes what runs, and spends its other tokens on prompts."""

import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Self

from engine.discovery.speculative import SpeculativeConfig
from engine.plugin import Capacity, Config, EngineError, StepOutput, StoreState, Transfers
from engine.scheduler.batch import RunningBatch
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.counts import Counts
from engine.scheduler.disk_tier import Disk, DiskTier
from engine.scheduler.kv_manager import KvManager, StateCaching
from engine.scheduler.refusal import refusal
from engine.scheduler.results import update_sequences
from engine.scheduler.sequence import FinishReason, Sequence
from engine.scheduler.speculation import Speculator, choose_speculation
from engine.scheduler.step import ScheduledStep, Submit, SubmitEarly

_POLL_SECONDS = 0.001  # While nothing can run until a mask or the disk is ready.


class Scheduler:
    """Add sequences, then call `step` while `busy`. It belongs to one thread, but any may use
    `cached_length` and `refusal`."""

    def __init__(
        self,
        capacity: Capacity,
        submit: Submit,
        prefix_caching: bool = True,
        *,
        submit_early: SubmitEarly = lambda plan: None,
        state_caching: StateCaching = "align",
        speculation: SpeculativeConfig | None = None,
        disk: Disk | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._limits = limits = capacity.limits
        self._submit, self._submit_early = submit, submit_early
        self._kept_edits = capacity.kept_edits
        self._recurrent = any(kind.recurrent for kind in capacity.tables)
        self.counts = Counts()
        self._kv = kv = KvManager(capacity, prefix_caching, state_caching, self.counts)
        self._speculator: Speculator | None = None
        if speculation is not None:
            self._speculator = Speculator(speculation, capacity, kv, submit, self.counts, clock)
        self._draft_model = self._speculator and self._speculator.draft_model
        drafts = self._speculator and self._speculator.drafts
        self._stages = 1 if drafts else capacity.stages
        # A plan can refer back one plan only. A draft model's plans are read one at a time.
        overlap = 1 if drafts else min(capacity.steps_in_flight, 2)
        self._depth = self._stages if self._stages > 1 else overlap
        self.max_model_len = kv.max_length
        if limits.whole_prompts:
            self.max_model_len = min(kv.max_length, limits.max_tokens)
        self._clock = clock
        self._disk = DiskTier(disk, capacity, kv, self.counts, clock) if disk else None
        self._batch = RunningBatch(kv, limits.max_tokens, self.counts, self._disk)
        self._prefill_turn = True
        self._shorter_turn = False
        self._steps: deque[ScheduledStep] = deque()  # In flight.

    @classmethod
    def from_config(
        cls,
        config: Config,
        capacity: Capacity,
        submit: Submit,
        submit_early: SubmitEarly,
        transfer: Callable[[Transfers], StoreState],
    ) -> Self:
        disk = Disk(transfer, config.disk_cache_hourly_bytes, forced=bool(config.disk_cache))
        return cls(
            capacity,
            submit,
            config.enable_prefix_caching,
            submit_early=submit_early,
            state_caching=config.mamba_cache_mode,
            speculation=choose_speculation(config, capacity)[0],
            disk=disk if capacity.disk_cache else None,
        )

    @property
    def pool(self) -> BlockPool:
        return self._kv.pool

    @property
    def running(self) -> list[Sequence]:
        return self._batch.running

    @property
    def alone(self) -> list[Sequence]:
        """Those given to `reset` that have yet to run by themselves. The last goes first."""
        return self._batch.alone

    @property
    def busy(self) -> bool:
        unfollowed = self._speculator and self._speculator.unfollowed
        return bool(self._batch.running or self._batch.waiting or self._steps or unfollowed)

    @property
    def in_flight(self) -> list[Sequence]:
        """After `step` has raised: the unfinished sequences that the workers were busy with."""
        seqs = dict.fromkeys(seq for step in self._steps for seq in step.seqs) or self.running
        return [seq for seq in seqs if seq.finish_reason is None]

    def cached_length(self, seq: Sequence) -> int:
        """How many tokens of a sequence that has not been added would need no computing."""
        return self._kv.cached_length(seq)

    def refusal(self, seq: Sequence) -> str | None:
        """Why a sequence could never run, if so."""
        return refusal(seq, self._limits, self._kv, self.max_model_len)

    def add(self, seq: Sequence) -> None:
        """Queue a sequence. One that needs no computing is finished when this returns."""
        if reason := self.refusal(seq):
            raise EngineError(reason)
        seq.end = min(seq.end, self.max_model_len - (not seq.pooling))
        if seq.first_row >= seq.end:
            seq.finish_reason = "length"
        else:
            self._batch.waiting.append(seq)
            if self._disk:
                self._disk.look_up(seq)

    def finish(self, seq: Sequence, reason: FinishReason = "abort") -> None:
        """End a sequence now. What steps in flight produce for it is dropped."""
        self._batch.finish(seq, reason)

    def reset(self, alone: Collection[Sequence] = ()) -> None:
        """The workers' KV and the steps in flight are lost: every sequence starts again from its
        tokens. Those in `alone` first run one at a time, each until it has gained a token."""
        self._batch.reset(alone)
        self._steps.clear()
        self._kv.clear()
        if self._speculator:
            self._speculator.unfollowed = None
        if self._disk:
            self._disk.clear()
            for seq in self._batch.waiting:
                self._disk.look_up(seq)

    def idle_wait(self, most: float) -> float:
        """While it is not `busy`: the seconds until `idle` should be called."""
        return min(self._disk.idle_wait(), most) if self._disk else most

    def idle(self) -> None:
        """Go on saving to disk."""
        if self._disk:
            self._disk.exchange(busy=False)

    def flush(self, seconds: float) -> None:
        """Before the workers lose their KV: save what can be saved to disk in so long."""
        if self._disk:
            self._look_ahead()
            for step in [step for step in self._steps if step.partial_plan]:
                self._complete(step)
            for seq in self.running:
                self._disk.save(seq)
            self._disk.flush(seconds)

    def step(self) -> list[Sequence]:
        """Keep the worker fed and wait for one step. Returns the sequences that gained tokens,
        finished, or both."""
        batch, steps = self._batch, self._steps
        self._look_ahead()
        if batch.awaiting_masks and (failed := self._collect_masks()):
            return failed
        if steps and steps[0].partial_plan:
            self._complete(steps[0])
        if self._disk:
            self._disk.exchange(busy=True)
        while len(steps) < (1 if batch.alone else self._depth) and (step := self._schedule()).seqs:
            self._submit_step(step)
        if steps:
            return self._update(steps[0].pending.result())
        if batch.awaiting_masks or (self._disk and self._disk.awaited):
            time.sleep(_POLL_SECONDS)
        return []

    def _look_ahead(self) -> None:
        if self._speculator:
            self._speculator.look_ahead(len(self.running))

    def _submit_step(self, step: ScheduledStep) -> None:
        self._steps.append(step)
        if self._disk:
            step.began = self._clock()
        if self._draft_model:
            self._draft_model.follow(step)
        if step.early:
            step.partial_plan = step.plan(self._kv)
            self._submit_early(step.partial_plan)
        else:
            step.submitted = step.plan(self._kv)
            step.pending = self._submit(step.submitted)
        self._kv.close_step()

    def _update(self, output: StepOutput) -> list[Sequence]:
        """Hand the oldest step's output to its sequences."""
        batch, step, drawn = self._batch, self._steps.popleft(), output.token_ids.tolist()
        self.counts.steps += 1
        if self._disk:
            self._disk.observe(step.began, len(step.token_ids) * step.prefills)
        if self._speculator:
            self._speculator.verify(step, drawn)
        changed = update_sequences(batch, step, output, drawn)
        if batch.alone and changed == batch.alone[-1:]:
            batch.requeue(batch.alone.pop())
        return changed

    def _complete(self, step: ScheduledStep) -> None:
        """Submit a step that the device is already working on. A sequence whose mask is late gets
        no token from it, and computes the same position again later."""
        step.pending = self._submit(step.complete(self._batch.awaiting_masks))
        for row in sorted(step.discarded):
            seq = step.owners[row]
            if self._recurrent:  # A state cannot be taken back, so this must not happen again.
                self._batch.requeue(seq)
                seq.runs_ahead = False
            seq.computed = seq.first_row = seq.computed - 1

    def _collect_masks(self) -> list[Sequence]:
        """Returns the sequences whose constraints have failed."""
        failed = []
        for seq in list(self._batch.awaiting_masks):
            assert seq.constraint is not None
            try:
                if seq.constraint.ready():
                    self._batch.awaiting_masks.remove(seq)
            except EngineError as error:
                seq.error = error
                self.finish(seq, "error")
                failed.append(seq)
        return failed

    def _schedule(self) -> ScheduledStep:
        step, batch = ScheduledStep(self._kept_edits), self._batch
        if batch.waiting:
            batch.preempt_for_fairness()
        if self._limits.mixed_batches:
            self._decode(step)
            self._prefill(step)
        else:  # Prompts and decoding take turns, so that neither starves the other.
            if self._prefill_turn:
                self._prefill(step)
            self._prefill_turn = not step.seqs
            if not step.seqs:
                self._decode(step)
            if not step.seqs:
                self._prefill(step)
        if not step.seqs and len(batch.running) == len(batch.prefilling) > 1:
            batch.preempt(batch.running[-1])  # Each prompt waits for the others' blocks.
        return step

    def _decode(self, step: ScheduledStep) -> None:
        """Add the next token of every sequence that is past its prompt and can go on."""
        batch, speculator = self._batch, self._speculator
        running, prefilling, awaiting_masks = batch.running, batch.prefilling, batch.awaiting_masks
        waits = self._stages > 1 or (self._steps and speculator and speculator.waits(running))
        share = -(-len(running) // self._stages)
        ready: list[Sequence] = []
        for seq in running.copy():
            position = seq.computed
            if position >= seq.end or seq in prefilling or seq in awaiting_masks or not seq.blocks:
                continue  # One that has no blocks has just been preempted.
            if position >= len(seq.tokens):
                if waits or not seq.runs_ahead:
                    continue
                step.early |= seq.needs_last_token
            if position == seq.switch:
                batch.requeue(seq)
            elif position < seq.room or self._allocate_or_preempt(seq, ready):
                ready.append(seq)
                if not (share := share - 1):
                    break
        if speculator:
            speculator.decode(step, ready, prompts=bool(prefilling or batch.waiting))
        else:
            step.decode(ready)

    def _allocate_or_preempt(self, seq: Sequence, ready: list[Sequence]) -> bool:
        """Make room for one more token. False if the sequence had to be preempted itself. Others
        that are preempted leave `ready`."""
        stop = seq.computed + 1
        while self._kv.allocatable(seq, stop) < stop:
            self._batch.preempt(victim := self._batch.victim())
            if victim is seq:
                return False
            if victim in ready:
                ready.remove(victim)
        self._kv.allocate(seq, stop)
        return True

    def _prefill(self, step: ScheduledStep) -> None:
        """Add chunks of prompts. The oldest prompt and much shorter ones go first by turns."""
        batch, prefilling = self._batch, self._batch.prefilling
        if not (prefilling or batch.waiting):
            return
        for marked in [seq for seq in prefilling if seq.computed == seq.mark]:  # All but done.
            if not (self._has_room(step) and self._add_chunk(step, marked)):
                return
        before, paused = len(step.seqs), 0
        while self._shorter_turn and prefilling and self._has_room(step):
            seq = batch.admit_shorter() or prefilling[-1]
            if seq is prefilling[0] or not self._add_chunk(step, seq):
                break
        shorter = step.seqs[before:]
        while self._has_room(step) and (prefilling[paused:] or batch.admit_next()):
            if (seq := prefilling[paused]) in shorter:
                break
            if not self._add_chunk(step, seq):
                if seq.computed != seq.mark:
                    break
                paused += 1
        self._shorter_turn = not shorter and len(step.seqs) > before

    def _has_room(self, step: ScheduledStep) -> bool:
        limits = self._limits
        if step.seqs and not limits.mixed_batches:
            return False
        if len(step.seqs) + step.guess_seqs >= limits.max_seqs:
            return False
        return len(step.token_ids) < limits.max_tokens and len(step.owners) < limits.max_logit_rows

    def _add_chunk(self, step: ScheduledStep, seq: Sequence) -> bool:
        """Add as much of a prompt as the step and the free blocks take. True if that was all."""
        tokens = self._limits.max_tokens - len(step.token_ids)
        rows = self._limits.max_logit_rows - len(step.owners)
        end = seq.prefill_end
        goal = seq.mark if seq.computed < seq.mark else end
        stop = self._kv.allocatable(seq, min(goal, seq.computed + tokens, seq.first_row + rows))
        if stop < end:
            stop = 0 if self._limits.whole_prompts else seq.cut(stop)
        if stop > seq.computed:
            self._kv.allocate(seq, stop)
            step.add(seq, seq.tokens[seq.computed : stop])
            step.prefills = True
            self._kv.cache_planned(seq)
        if stop == end:
            self._batch.prefilling.remove(seq)
        return stop == end
