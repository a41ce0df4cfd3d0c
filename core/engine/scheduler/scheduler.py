"""Continuous batching: each step spends a token budget on the oldest sequences first."""

import time
from collections import OrderedDict, deque
from collections.abc import Collection
from typing import Self

from engine.discovery.speculative import SpeculativeConfig
from engine.plugin import Capacity, Config, EngineError
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.counts import Counts
from engine.scheduler.kv_manager import KvManager, StateCaching
from engine.scheduler.results import record
from engine.scheduler.sequence import FinishReason, Sequence
from engine.scheduler.speculation import Speculator
from engine.scheduler.step import Step, Submit

_MASK_POLL_SECONDS = 0.001


class Scheduler:
    """Add sequences, then call `step` while `busy`. It belongs to one thread, but any may use
    `cached_length` and `refusal`.

    Sequences are admitted in order of arrival and preempted in the opposite order, so the oldest
    always advances. Only the youngest can be part-way through its prompt.
    """

    def __init__(
        self,
        capacity: Capacity,
        submit: Submit,
        prefix_caching: bool = True,
        *,
        state_caching: StateCaching = "align",
        speculation: SpeculativeConfig | None = None,
    ) -> None:
        self._limits = limits = capacity.limits
        self._submit = submit
        self.counts = Counts()
        self._kv = kv = KvManager(capacity, prefix_caching, state_caching, self.counts)
        self._speculator: Speculator | None = None
        if speculation is not None:
            self._speculator = Speculator(speculation, capacity, kv, submit, self.counts)
        self._draft_model = self._speculator and self._speculator.draft_model
        self._stages = 1 if self._draft_model else capacity.stages
        # A plan can refer back one plan only. A draft model's plans are read one at a time.
        overlap = 1 if self._draft_model else min(capacity.steps_in_flight, 2)
        self._depth = self._stages if self._stages > 1 else overlap
        self.max_model_len = kv.max_length
        if limits.whole_prompts:
            self.max_model_len = min(kv.max_length, limits.max_tokens)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        self._prefilling: Sequence | None = None
        self._masking: set[Sequence] = set()  # They sit out steps until their masks are ready.
        self._alone: list[Sequence] = []  # While there are any, only the last of them runs.
        self._too_few = -1  # Free blocks that did not do for the head of the queue.
        self._prefill_turn = True
        self._steps: deque[Step] = deque()  # In flight.
        self.steps = self.preemptions = self.prompt_tokens = self.cached_tokens = 0

    @classmethod
    def from_config(cls, config: Config, capacity: Capacity, submit: Submit) -> Self:
        given = config.speculative_config
        speculation = None if given is None else SpeculativeConfig.parse(given)
        caching, states = config.enable_prefix_caching, config.mamba_cache_mode
        return cls(capacity, submit, caching, state_caching=states, speculation=speculation)

    @property
    def pool(self) -> BlockPool:
        return self._kv.pool

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self._steps)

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
        limits, length, generates = self._limits, seq.prompt_len, seq.sampling.max_tokens
        if not 0 < length <= self.max_model_len - bool(generates and not seq.pooling):
            context = self.max_model_len
            return f"A prompt of {length:,} tokens does not fit a context of {context:,}."
        if limits.whole_prompts and not seq.pooling:
            return "This model embeds or classifies whole texts. It cannot generate."
        if seq.first_row < seq.end != seq.cut(seq.end):
            return "A prompt that is only scored cannot end in an image. Add text after it."
        spans = [length] if limits.whole_prompts else [i.length for i in seq.images if i.whole]
        whole = max(spans, default=1)
        unsplit = f"{whole:,} tokens of the prompt must be computed in one step, but"
        if whole > (most := limits.max_tokens):
            return f"{unsplit} a step takes {most:,}. Raise --max-num-batched-tokens."
        if whole > (most := limits.max_logit_rows) and seq.sampling.prompt_logprobs is not None:
            return f"{unsplit} a step scores {most:,}. Leave out `prompt_logprobs`."
        if self._kv.most_blocks(length, whole) > self.pool.size:
            return f"{unsplit} the KV cache is too small for that. Raise --kv-cache-memory-bytes."
        return None

    def add(self, seq: Sequence) -> None:
        """Queue a sequence. One that needs no computing is finished when this returns."""
        if reason := self.refusal(seq):
            raise EngineError(reason)
        seq.end = min(seq.end, self.max_model_len - (not seq.pooling))
        if seq.first_row >= seq.end:
            seq.finish_reason = "length"
        else:
            self.waiting[seq] = None

    def finish(self, seq: Sequence, reason: FinishReason = "abort") -> None:
        """End a sequence now. What steps in flight produce for it is dropped."""
        if seq.finish_reason is not None:
            return
        seq.finish_reason = reason
        self._masking.discard(seq)
        if seq in self._alone:
            self._alone.remove(seq)
        if seq in self.waiting:
            del self.waiting[seq]
            self._too_few = -1
        else:
            self._unseat(seq)

    def reset(self, alone: Collection[Sequence] = ()) -> None:
        """The workers' KV and the steps in flight are lost: every sequence starts again from its
        tokens. Those in `alone` first run one at a time, each until it has gained a token."""
        self.waiting = OrderedDict.fromkeys([*self.running, *self.waiting])
        for seq in self.waiting:
            seq.rewind()
        suspects = {*self._alone, *alone}
        self._alone = [seq for seq in self.waiting if seq in suspects]
        self.running, self._prefilling, self._too_few = [], None, -1
        self._steps.clear()
        self._kv.clear()

    def step(self) -> list[Sequence]:
        """Keep the worker fed and wait for one step. Returns the sequences that gained tokens,
        finished, or both."""
        if self._masking and (failed := self._collect_masks()):
            return failed
        steps, depth = self._steps, 1 if self._alone else self._depth
        while len(steps) < depth and (step := self._next_step()).seqs:
            steps.append(step)
            if self._draft_model:
                self._draft_model.follow(step)
            step.pending = self._submit(step.plan(self._kv))
            self._kv.close_step()
        if not steps:
            if self._masking:
                time.sleep(_MASK_POLL_SECONDS)
            return []
        output = steps[0].pending.result()
        self.steps += 1
        step, drawn = steps.popleft(), output.token_ids.tolist()
        void = self._speculator.verify(step, drawn) if step.proposals and self._speculator else ()
        changed = record(step, output, drawn, void, self.finish, self._masking)
        if self._alone and changed == self._alone[-1:]:
            self._requeue(self._alone.pop())
        return changed

    def _collect_masks(self) -> list[Sequence]:
        """Returns the sequences whose constraints have failed."""
        failed = []
        for seq in list(self._masking):
            assert seq.constraint is not None
            try:
                if seq.constraint.ready():
                    self._masking.remove(seq)
            except EngineError as error:
                seq.error = error
                self.finish(seq, "error")
                failed.append(seq)
        return failed

    def _next_step(self) -> Step:
        step = Step()
        if self._limits.mixed_batches:
            self._decode(step)
            while self._prefill(step):
                pass
            return step
        # Prompts and decoding take turns, so that neither starves the other.
        if self._prefill_turn:
            self._prefill(step)
        self._prefill_turn = not step.seqs
        if not step.seqs:
            self._decode(step)
        if not step.seqs:
            self._prefill(step)
        return step

    def _decode(self, step: Step) -> None:
        """Add the next token of every sequence that is past its prompt and can go on."""
        running, speculator, ready = self.running, self._speculator, []
        speculates = speculator is not None and speculator.waits(len(running))
        waits = speculates or self._stages > 1
        share = -(-len(running) // self._stages)
        for seq in running:  # Preemption shortens this list, but only from its end.
            position = seq.computed
            if seq is self._prefilling or position >= seq.end or seq in self._masking:
                continue
            if position >= len(seq.tokens) and (waits or seq.needs_last_token or seq.proposal):
                continue
            if position < seq.room or self._grow(seq):
                ready.append(seq)
                if not (share := share - 1):
                    break
        if speculates and speculator:
            speculator.decode(step, ready, prompts=bool(self._prefilling or self.waiting))
        else:
            step.decode(ready)

    def _grow(self, seq: Sequence) -> bool:
        """Make room for one more token. False if the sequence had to be preempted itself."""
        stop = seq.computed + 1
        while self._kv.fit(seq, stop) < stop:
            self._requeue(victim := self.running[-1])
            self.preemptions += 1
            if victim is seq:
                return False
        self._kv.extend(seq, stop)
        return True

    def _prefill(self, step: Step) -> bool:
        """Add a chunk of the next prompt, as far as free blocks go. True if it was the last."""
        if self._prefilling is None and not self.waiting:
            return False
        tokens = self._limits.max_tokens - len(step.token_ids)
        rows = self._limits.max_logit_rows - len(step.owners)
        seq = (self._prefilling or self._admit()) if tokens and rows else None
        if seq is None:
            return False
        self._prefilling, length = seq, min(len(seq.tokens), seq.end)
        stop = self._kv.fit(seq, min(length, seq.computed + tokens, seq.first_row + rows))
        if stop < length:
            stop = 0 if self._limits.whole_prompts else seq.cut(stop)
        if stop > seq.computed:
            self._kv.extend(seq, stop)
            step.add(seq, seq.tokens[seq.computed : stop])
            self._kv.offer(seq)
        if stop == length:
            self._prefilling = None
        return stop == length

    def _admit(self) -> Sequence | None:
        """Seat the head of the queue, if there is room."""
        queue = self._alone[-1:] or self.waiting
        seq = next((seq for seq in queue if seq not in self._masking), None)
        full = len(self.running) >= (1 if self._alone else self._kv.seats)
        if seq is None or full or seq.rows_in_flight or self.pool.free <= self._too_few:
            return None
        if not self._kv.seat(seq, min(len(seq.tokens), seq.end)):
            self._too_few = self.pool.free
            return None
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.computed
            self.cached_tokens += seq.computed
            self.prompt_tokens += seq.prompt_len
        del self.waiting[seq]
        self.running.append(seq)
        self._too_few = -1
        return seq

    def _requeue(self, seq: Sequence) -> None:
        self._unseat(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)

    def _unseat(self, seq: Sequence) -> None:
        self._kv.unseat(seq)
        self.running.remove(seq)
        self._too_few = -1
        if seq is self._prefilling:
            self._prefilling = None
