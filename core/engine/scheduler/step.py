"""A step while it is being put together, and its translation into a plan."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from engine.plugin import Image, Pending, StepOutput, StepPlan, TokenMasks
from engine.scheduler.edits import PlanEdits
from engine.scheduler.kv_manager import KvManager
from engine.scheduler.sampling import uniform
from engine.scheduler.sequence import Sequence, stretch

Submit = Callable[[StepPlan], Pending[StepOutput]]
SubmitEarly = Callable[[StepPlan], None]

_GREEDY = (0.0, 0, 1.0, 0.0, 0.0)
_MANY_DRAWS = 32  # From about here on, NumPy makes the random numbers sooner than Python does.
_IS_PLAIN = attrgetter("plain")


class ScheduledStep:
    """The sequences of one step. `owners` and `targets` say what its logit rows mean."""

    pending: Pending[StepOutput]
    began: float
    """When it was submitted. Only the disk tier needs that."""
    submitted: StepPlan
    """Unless it was begun early."""

    def __init__(self, kept_edits: int) -> None:
        """`kept_edits` is `Capacity.kept_edits`."""
        self._kept_edits = kept_edits
        self.seqs: list[Sequence] = []
        self.token_ids: list[int] = []
        self.query_starts = [0]
        self.seq_lens: list[int] = []
        self.logit_rows: list[int] = []
        self.owners: list[Sequence] = []
        self.targets: dict[int, int] = {}  # Logit row: the prompt token that it scores.
        self.proposals: list[tuple[Sequence, int]] = []  # With the first of their logit rows.
        self.guess_seqs = 0  # Guesses that recurrent layers see as sequences of their own.
        self.prefills = False  # It has a chunk of a prompt.
        self.early = False  # Its edits or masks depend on tokens of the step before it.
        self.partial_plan: StepPlan | None = None  # Its plan without them, until it is submitted.
        self.discarded: set[int] = set()  # Logit rows after a wrong guess, or with no mask.
        self._changed: list[int] = []  # Logit rows that have edits or a mask.

    def add(self, seq: Sequence, tokens: list[int]) -> None:
        """Compute these next tokens of a sequence."""
        self.token_ids += tokens
        size = len(self.token_ids)
        seq.computed = stop = seq.computed + len(tokens)
        self.seqs.append(seq)
        self.query_starts.append(size)
        self.seq_lens.append(stop)
        for position in range(seq.first_row, stop):
            seq.last_row = len(self.owners)
            if position + 1 < seq.prompt_len:
                self.targets[seq.last_row] = seq.tokens[position + 1]
            self.logit_rows.append(size - stop + position)
            self.owners.append(seq)
            seq.rows_in_flight += 1
            seq.first_row = position + 1

    def decode(self, seqs: list[Sequence]) -> None:
        """Begin the step with one token of each. It is `add`, made quick for the common case."""
        ids, lens = self.token_ids, self.seq_lens
        for row, seq in enumerate(seqs):
            position, tokens = seq.computed, seq.tokens
            ids.append(tokens[position] if position < len(tokens) else -1 - seq.last_row)
            seq.computed = seq.first_row = position = position + 1
            lens.append(position)
            seq.last_row = row
            seq.rows_in_flight += 1
        self.seqs, self.owners = seqs, seqs.copy()
        self.query_starts, self.logit_rows = list(range(len(seqs) + 1)), list(range(len(seqs)))

    def plan(self, kv: KvManager) -> StepPlan:
        """Every array is the plan's own, so later steps cannot change one that is in flight."""
        if len(self.token_ids) == len(self.seqs) == len(self.logit_rows):
            starts = np.arange(len(self.seqs) + 1, dtype=np.int32)
            rows = starts[:-1]
        else:
            starts = np.array(self.query_starts, np.int32)
            rows = np.array(self.logit_rows, np.int32)
        ids, lens = np.array(self.token_ids, np.int32), np.array(self.seq_lens, np.int32)
        more = {} if all(map(_IS_PLAIN, self.seqs)) else self._optional_fields()
        more |= kv.take_copies()
        if self.guess_seqs:
            firsts = [(seq, self.logit_rows[row] + 1) for seq, row in self.proposals]
            more["guess_states"] = kv.guess_states.for_plan(firsts)
        return StepPlan(ids, starts, lens, kv.tables(self.seqs, max(self.seq_lens)), rows, **more)

    def complete(self, awaiting_masks: Container[Sequence]) -> StepPlan:
        """The partial plan with its edits and masks, once the step before it is recorded. The
        rows of sequences in `awaiting_masks` are discarded."""
        plan, self.partial_plan, owners = self.partial_plan, None, self.owners
        assert plan is not None
        self.discarded = {row for row in self._changed if owners[row] in awaiting_masks}
        rows = [r for r in self._changed if r not in self.discarded and not owners[r].finish_reason]
        return replace(plan, **self._logit_changes(rows))

    def span(self, index: int) -> tuple[int, int]:
        """The positions that the step computes of one of its sequences."""
        stop = self.seq_lens[index]
        return stop - self.query_starts[index + 1] + self.query_starts[index], stop

    def _optional_fields(self) -> dict[str, Any]:
        """The fields of a plan that plain sequences leave at their defaults."""
        drawn, changed, top = [], self._changed, -1
        for row, seq in enumerate(self.owners):
            s = seq.sampling
            if row in self.targets:
                top = max(top, s.prompt_logprobs or 0)
                continue
            if s.logprobs is not None and s.logprobs > top:
                top = s.logprobs
            if s.temperature:
                drawn.append(row)
            if seq.editor is not None or seq.constraint is not None:
                changed.append(row)
        extras = [index for index, seq in enumerate(self.seqs) if seq.has_extras]
        return {
            "sampling": self._draws(drawn) if drawn else None,
            "targets": self._target_array() if self.targets else None,
            "num_logprobs": top if top >= 0 else None,
            "token_inputs": self._token_inputs(extras) if extras else {},
            "images": tuple(self._images(extras)) if extras else (),
            **(self._logit_changes(changed) if changed and not self.early else {}),
        }

    def _draws(self, rows: list[int]) -> np.ndarray:
        """`StepPlan.sampling`, where all but these rows are greedy."""
        owners = self.owners
        if len(rows) < _MANY_DRAWS:
            draws: list[object] = [_GREEDY] * len(owners)
            for row in rows:
                seq = owners[row]
                draws[row] = seq.draw(seq.computed - seq.last_row + row)
            return np.array(draws, np.float32)
        seqs, table = [owners[row] for row in rows], np.tile(_GREEDY, (len(owners), 1))
        index = np.array(rows)
        keys = np.array([seq.random_key for seq in seqs], np.uint64)
        positions = np.array([seq.computed - seq.last_row for seq in seqs]) + index
        filters = np.fromiter(chain.from_iterable([seq.filters for seq in seqs]), float)
        table[index, :4] = filters.reshape(-1, 4)
        table[index, 4] = uniform(keys, positions.astype(np.uint64))
        return table.astype(np.float32)

    def _logit_changes(self, rows: list[int]) -> dict[str, Any]:
        edits, masks = PlanEdits(self._kept_edits), {}
        for row in rows:
            seq = self.owners[row]
            if (editor := seq.editor) is not None:
                later = seq.last_row - row
                generated = seq.computed - later - seq.prompt_len
                if self._kept_edits and not seq.proposal:
                    edits.keep(row, editor, generated, seq.table_row)
                else:
                    guesses = seq.proposal[: len(seq.proposal) - later]
                    edits.send(row, editor.after(guesses), generated)
            if seq.constraint is not None:
                masks[row] = seq.constraint.mask
        joined = _join_masks(masks) if masks else None
        return {"kept_edits": edits.kept(), "edits": edits.sent(), "masks": joined}

    def _token_inputs(self, indices: list[int]) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self.token_ids), np.int32))
        for index in indices:
            (start, stop), at = self.span(index), self.query_starts[index]
            for name, values in self.seqs[index].token_inputs.items():
                own = stretch(values, start, stop) if isinstance(values, np.ndarray) else values
                arrays[name][at : at + stop - start] = own
        return dict(arrays)

    def _images(self, indices: list[int]) -> Iterator[Image]:
        for index in indices:
            (start, stop), at = self.span(index), self.query_starts[index]
            for image in self.seqs[index].images_in(start, stop):
                first, end = max(start, image.start), min(stop, image.start + image.length)
                tokens = np.arange(at + first - start, at + end - start, dtype=np.int32)
                yield Image(image.digest, image.pixels, first - image.start, tokens)

    def _target_array(self) -> np.ndarray:
        return np.array([self.targets.get(row, -1) for row in range(len(self.owners))], np.int32)


def _join_masks(masks: dict[int, np.ndarray]) -> TokenMasks:
    words = min(map(len, masks.values()))  # A grammar's mask may run past the vocabulary.
    bits = np.array([mask[:words] for mask in masks.values()], np.int32)
    return TokenMasks(np.array(list(masks), np.int32), bits)
