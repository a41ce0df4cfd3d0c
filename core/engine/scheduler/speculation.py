"""Speculative decoding: how many tokens to propose, and which of them to keep.

A draw is a pure function of the logits, the seed and the position. So a step draws at every
proposed position just as it would have, and a proposed token is kept exactly when it equals that
draw. This is rejection sampling, and the output is what it would be with no speculation.
"""

import math

from engine.discovery.speculative import SpeculativeConfig
from engine.plugin import Capacity
from engine.scheduler.counts import Counts
from engine.scheduler.kv_manager import KvManager
from engine.scheduler.proposers import DraftModel, look_up
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import Step, Submit

# Rough costs, where a step of the model with one token costs 1.
_TOKEN_COST = 0.08  # One more token in a step.
_DRAFT_COST = 0.3  # A step of the draft model.
_HOPE = 0.6  # The chance of acceptance that a sequence starts with, and drifts back to.
_DRIFT = 0.02  # For each step in which that chance is too low to try.
_LEARNING = 0.2  # For each token that is checked.


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        capacity: Capacity,
        kv: KvManager,
        submit: Submit,
        counts: Counts,
    ) -> None:
        assert not any(kind.recurrent for kind in capacity.tables)  # A worker refuses that.
        self._config = config
        self._limits = capacity.limits
        self._kv = kv
        self._counts = counts
        self.draft_model = DraftModel(kv, submit) if config.draft_model else None

    def waits(self, running: int) -> bool:
        """Whether it needs each sequence's last token, with this many in the batch."""
        return self.draft_model is not None or self._threshold(running) < _HOPE

    def decode(self, step: Step, seqs: list[Sequence], prompts: bool) -> None:
        """Begin a step with these sequences' last tokens, and with proposals in the room left.
        If `prompts` are waiting, half of that room is theirs."""
        limits, kv, threshold = self._limits, self._kv, self._threshold(len(seqs))
        spare = (min(limits.max_tokens, limits.max_logit_rows) - len(seqs)) // (1 + prompts)
        counts: dict[Sequence, int] = {}
        for seq in seqs if threshold < _HOPE else ():
            left = min(seq.end, seq.switch) - seq.computed - 1
            count = min(self._worth(seq, threshold), spare, left)
            if count <= 0 or seq.constraint is not None:  # A grammar's masks come one at a time.
                continue
            guesses = [] if self.draft_model else look_up(seq, *self._config.lookup_sizes, count)
            if not (self.draft_model or guesses):
                continue
            stop = kv.fit(seq, seq.computed + 1 + count)  # Nobody is preempted for a guess.
            if count := stop - seq.computed - 1:
                kv.extend(seq, stop)
                seq.proposal, counts[seq] = guesses[:count], count
                spare -= count
        if not counts:
            step.decode(seqs)
            return
        if self.draft_model is not None:
            self.draft_model.propose(counts)
        for seq in seqs:
            if seq.proposal:
                step.proposals.append((seq, len(step.owners)))
            step.add(seq, [seq.tokens[-1], *seq.proposal])

    def verify(self, step: Step, drawn: list[int]) -> set[int]:
        """Take back the positions that follow a wrong guess, and return their logit rows."""
        void: set[int] = set()
        for seq, row in step.proposals:
            proposal, seq.proposal = seq.proposal, []
            count = len(proposal)
            kept = next((i for i, guess in enumerate(proposal) if guess != drawn[row + i]), count)
            void.update(range(row + kept + 1, row + count + 1))
            seq.computed = seq.first_row = seq.first_row - (count - kept)
            seq.draft_lag = int(self.draft_model is not None and kept == count)
            chance = 1 - (1 - (seq.acceptance or _HOPE)) * (1 - _LEARNING) ** kept
            seq.acceptance = chance if kept == count else chance * (1 - _LEARNING)
            self._counts.drafts += 1
            self._counts.draft_tokens += count
            self._counts.accepted_tokens += kept
        return void

    def _threshold(self, running: int) -> float:
        """The chance of being kept at which a proposed token just pays for itself."""
        most = self._config.disable_by_batch_size if self._limits.mixed_batches else 1
        if most is not None and running > most:
            return 1.0
        load = _TOKEN_COST * max(running, 1)
        return load / (1 + load) + (_DRAFT_COST if self.draft_model else 0)

    def _worth(self, seq: Sequence, threshold: float) -> int:
        """The most tokens whose last has that chance."""
        chance, most = seq.acceptance or _HOPE, self._config.num_speculative_tokens
        if chance < threshold:
            seq.acceptance = chance + (_HOPE - chance) * _DRIFT
        return most if chance**most >= threshold else int(math.log(threshold, chance))
