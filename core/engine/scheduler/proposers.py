"""Ways to guess a sequence's next tokens: look them up in its text, ask a small model, or ask the
checkpoint's own predictor."""

import sys
from collections.abc import Container
from itertools import accumulate
from typing import Any

import numpy as np

from engine.plugin import StepPlan
from engine.plugin.plan import SHORT_ROPE
from engine.scheduler.edits import PlanEdits
from engine.scheduler.kv_manager import KvManager
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import ScheduledStep, Submit

_Part = tuple[Sequence, list[int], int]  # A sequence, its next tokens, and its length with them.


def look_up(seq: Sequence, shortest: int, longest: int, count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    tokens = seq.tokens
    # With a character for each token, the search runs in C.
    seq.lookup_text += "".join(
        [chr(token % sys.maxunicode) for token in tokens[len(seq.lookup_text) :]]
    )
    text, found, stop = seq.lookup_text, 0, len(tokens) - 1
    for size in range(shortest, min(longest, stop) + 1):
        if (at := text.rfind(text[-size:], 0, stop)) < 0:
            break
        found = stop = at + size
    if not found:
        return []
    following = tokens[found : found + count]  # If it runs into the end, the text is in a loop.
    return (following * -(-count // len(following)))[:count]


class DraftModel:
    """Its KV shares the model's blocks, so it computes every position that the model does.

    It never reads its own last guess. When all are accepted, it is left one position behind
    (`Sequence.draft_lag`), and makes that up with its next proposal.
    """

    def __init__(self, kv: KvManager, submit: Submit) -> None:
        self._kv = kv
        self._submit = submit

    def propose(self, counts: dict[Sequence, int]) -> None:
        """Fill in these sequences' proposals."""
        parts = [(s, s.tokens[s.computed - s.draft_lag :], s.computed + 1) for s in counts]
        while parts:
            guesses, going_on = self._run(parts, sample=True), []
            for (seq, _, length), guess in zip(parts, guesses, strict=True):
                seq.draft_lag = 0
                seq.proposal.append(max(guess, 0))
                if len(seq.proposal) < counts[seq]:
                    going_on.append((seq, seq.proposal[-1:], length + 1))
            parts = going_on

    def follow(self, step: ScheduledStep) -> None:
        """Keep up with the sequences of a step that proposed nothing."""
        parts = []
        for index, seq in enumerate(step.seqs):
            if not seq.proposal:
                start, stop = (position - seq.draft_lag for position in step.span(index))
                parts.append((seq, seq.tokens[start:stop], stop))
        if parts:
            self._run(parts, sample=False)

    def _run(self, parts: list[_Part], sample: bool) -> list[int]:
        seqs, chunks, lengths = (list(column) for column in zip(*parts, strict=True))
        starts = np.array([0, *accumulate(map(len, chunks))], np.int32)
        short = np.array([SHORT_ROPE in seq.token_inputs for seq in seqs], np.int32)
        plan = StepPlan(
            token_ids=np.array([token for chunk in chunks for token in chunk], np.int32),
            query_starts=starts,
            seq_lens=np.array(lengths, np.int32),
            block_tables=self._kv.tables(seqs, max(lengths)),
            logit_rows=starts[1:] - 1 if sample else starts[:0],
            token_inputs={SHORT_ROPE: short.repeat(np.diff(starts))} if short.any() else {},
            draft=True,
            **_like_the_model(seqs if sample else []),
            **self._kv.take_copies(),
        )
        guesses: list[int] = self._submit(plan).result().token_ids.tolist()
        return guesses


class Predictor:
    """Multi-token prediction. At each position it reads the model's hidden state and the *next*
    token, so it runs between each step and the next, on the same rows and blocks.

    A cached block must hold nothing that its own tokens do not give: others read it, and it goes to
    disk. So where one may end, the token itself stands in for the next, and no guess is made.
    """

    def __init__(self, kv: KvManager, submit: Submit, block_size: int) -> None:
        self._kv = kv
        self._submit = submit
        self._size = block_size
        self._guesses: dict[Sequence, tuple[int, int]] = {}  # Of its last plan: logit row, token.
        self._inputs: dict[str, np.ndarray] = {}  # The token inputs of those rows.

    def first_guess(self, seq: Sequence) -> list[int]:
        return [self._guesses[seq][1]] if seq in self._guesses else []

    def follow(self, step: ScheduledStep, drawn: list[int], guessing: Container[Sequence]) -> None:
        """Keep up with a step that has just ended, and make the first guess of some sequences."""
        done, size, seqs, rows, edges = step.submitted, self._size, [], [], list[int]()
        ids = np.roll(done.token_ids, -1)
        for index, seq in enumerate(step.seqs):
            (start, stop), end = step.span(index), step.query_starts[index + 1]
            ids[end - 1] = seq.tokens[min(stop, len(seq.tokens) - 1)]
            edges += range(end - stop + start + (-start - 1) % size, end, size)
            if stop == seq.mark:
                edges.append(end - 1)
            if seq in guessing and seq.computed % size:
                seqs.append(seq)
                rows.append(end - 1 - (stop - seq.computed))
        ids[done.logit_rows] = np.maximum(drawn, 0)
        ids[edges] = done.token_ids[edges]
        layout = done.query_starts, done.seq_lens, done.block_tables, np.array(rows, np.int32)
        more = _like_the_model(seqs)
        self._run(StepPlan(ids, *layout, token_inputs=done.token_inputs, draft=True, **more), seqs)

    def propose(self, counts: dict[Sequence, int]) -> None:
        """Lengthen proposals of one guess. Its own hidden states stand in for the model's."""
        while seqs := [seq for seq, count in counts.items() if len(seq.proposal) < count]:
            rows = np.array([self._guesses[seq][0] for seq in seqs], np.int32)
            starts = np.arange(len(seqs) + 1, dtype=np.int32)
            lengths = [seq.computed + len(seq.proposal) for seq in seqs]
            plan = StepPlan(
                token_ids=np.array([seq.proposal[-1] for seq in seqs], np.int32),
                query_starts=starts,
                seq_lens=np.array(lengths, np.int32),
                block_tables=self._kv.tables(seqs, max(lengths)),
                logit_rows=starts[:-1],
                token_inputs={name: values[rows] for name, values in self._inputs.items()},
                draft=True,
                follows_rows=rows,
                **_like_the_model(seqs),
                **self._kv.take_copies(),
            )
            self._run(plan, seqs)
            for seq in seqs:
                seq.proposal += self.first_guess(seq)

    def _run(self, plan: StepPlan, seqs: list[Sequence]) -> None:
        tokens = self._submit(plan).result().token_ids.tolist()
        self._guesses = {seq: (row, max(tokens[row], 0)) for row, seq in enumerate(seqs)}
        self._inputs = {name: values[plan.logit_rows] for name, values in plan.token_inputs.items()}


def _like_the_model(seqs: list[Sequence]) -> dict[str, Any]:
    """The fields of a plan that draws these sequences' next guesses. Each uses the penalties and
    the random number that the model's own draw will, so that the two tend to agree."""
    positions = [len(seq.tokens) + len(seq.proposal) for seq in seqs]
    draws, edits = None, PlanEdits()
    if any(seq.sampling.temperature for seq in seqs):
        draws = np.array([s.draw(at) for s, at in zip(seqs, positions, strict=True)], np.float32)
    for row, (seq, position) in enumerate(zip(seqs, positions, strict=True)):
        if seq.editor is not None:
            edits.send(row, seq.editor.after(seq.proposal), position - seq.prompt_len)
    return {"sampling": draws, "edits": edits.sent()}
