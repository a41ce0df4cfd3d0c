"""Two ways to guess a sequence's next tokens: look them up in its text, or ask a small model."""

import sys
from itertools import accumulate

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
        """Fill in these sequences' proposals. Each guess uses the penalties and the random number
        that the model's own draw will, so that the two tend to agree."""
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
        draws = None
        if sample and any(seq.sampling.temperature for seq in seqs):
            draws = np.array([seq.draw(length) for seq, _, length in parts], np.float32)
        edits = PlanEdits()
        for row, (seq, _, length) in enumerate(parts):
            if sample and seq.editor is not None:
                edits.send(row, seq.editor.after(seq.proposal), length - seq.prompt_len)
        short = np.array([SHORT_ROPE in seq.token_inputs for seq in seqs], np.int32)
        plan = StepPlan(
            token_ids=np.array([token for chunk in chunks for token in chunk], np.int32),
            query_starts=starts,
            seq_lens=np.array(lengths, np.int32),
            block_tables=self._kv.tables(seqs, max(lengths)),
            logit_rows=starts[1:] - 1 if sample else starts[:0],
            sampling=draws,
            edits=edits.sent(),
            token_inputs={SHORT_ROPE: short.repeat(np.diff(starts))} if short.any() else {},
            draft=True,
            **self._kv.take_copies(),
        )
        guesses: list[int] = self._submit(plan).result().token_ids.tolist()
        return guesses
