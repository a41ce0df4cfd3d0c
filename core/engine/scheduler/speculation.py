"""Speculative decoding: whether to use it, how many tokens to propose, and which of them to keep.

A draw is a pure function of the logits, the seed and the position. So a step draws at every
proposed position just as it would have, and a proposed token is kept exactly when it equals that
draw. This is rejection sampling, and the output is what it would be with no speculation.
"""

import math
from collections.abc import Callable

from engine.discovery.speculative import SpeculativeConfig
from engine.plugin import Capacity, Config
from engine.scheduler.counts import Counts
from engine.scheduler.kv_manager import KvManager
from engine.scheduler.proposers import DraftModel, Predictor, look_up
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import ScheduledStep, Submit

# Costs until they have been measured, where a step of the model with one token costs 1.
_TOKEN_COST = 0.08  # One more token in a step.
_DRAFT_COST = 0.3  # A step of the draft model.
_PREDICTOR_COST = 0.15  # One layer, and the head.
_INITIAL_ACCEPTANCE = 0.6
_LEAST_THRESHOLD = 0.02
# How far a running estimate moves: to each observation, and back to its first value whenever it
# has ruled out a guess, so that guessing is tried again.
_LEARNING, _DRIFT = 0.2, 0.02


def choose_speculation(config: Config, capacity: Capacity) -> tuple[SpeculativeConfig | None, str]:
    """What was asked for, or else the best that changes no token. With a line for the log."""
    chosen = SpeculativeConfig("mtp" if capacity.predicts else "ngram")
    if config.speculative_config is not None:
        if (asked := SpeculativeConfig.requested(config)) is None:
            return None, "off"
        chosen = asked
    elif any(kind.recurrent for kind in capacity.tables) and not capacity.guess_states:
        return None, "off (these kernels cannot take a recurrent state back)"
    elif not capacity.batch_invariant:
        return None, "off (these kernels are not batch-invariant, so it could change tokens)"
    if chosen.draft_model:
        return chosen, f"draft model {chosen.draft_model}"
    return chosen, "multi-token prediction and " * capacity.predicts + "n-gram lookup"


class BreakEven:
    """The chance of being kept at which a guess pays for itself, by the size of the batch.

    It compares the times of decoding steps with and without guesses. Each runs from the end of
    the step before, so it includes drafting, and the overlap that a step with guesses gives up.
    """

    def __init__(self, draft_cost: float, clock: Callable[[], float]) -> None:
        self._draft_cost, self._clock = draft_cost, clock
        self._last_end = clock()
        self._plain_seconds: dict[int, float] = {}
        self._measured: dict[int, float] = {}

    def chance(self, seqs: int) -> float:
        return max(self._measured.get(seqs, self._assumed(seqs)), _LEAST_THRESHOLD)

    def has_baseline(self, seqs: int) -> bool:
        return seqs in self._plain_seconds

    def observe(self, step: ScheduledStep) -> None:
        """Call it as each step ends."""
        began, self._last_end = self._last_end, self._clock()
        if step.prefills:
            return
        seconds, seqs = self._last_end - began, len(step.seqs)
        plain, chance = self._plain_seconds.get(seqs), self.chance(seqs)
        if not (guesses := len(step.token_ids) - seqs):
            plain = plain or seconds
            self._plain_seconds[seqs] = plain + (min(seconds, 2 * plain) - plain) * _LEARNING
            if chance >= _INITIAL_ACCEPTANCE:
                self._measured[seqs] = chance + (self._assumed(seqs) - chance) * _DRIFT
        elif plain:
            # What one guess cost, in the tokens that plain steps would have made in that time.
            cost = min((seconds / plain - 1) * seqs / guesses, 1)
            self._measured[seqs] = chance + (cost - chance) * _LEARNING

    def _assumed(self, seqs: int) -> float:
        load = _TOKEN_COST * seqs
        return load / (1 + load) + self._draft_cost


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        capacity: Capacity,
        kv: KvManager,
        submit: Submit,
        counts: Counts,
        clock: Callable[[], float],
    ) -> None:
        self._recurrent = any(kind.recurrent for kind in capacity.tables)
        self._config = config
        self._limits = capacity.limits
        self._kv = kv
        self._counts = counts
        self.draft_model = DraftModel(kv, submit) if config.draft_model else None
        self._predictor = Predictor(kv, submit, capacity.block_size) if capacity.predicts else None
        self.drafts = bool(self.draft_model or self._predictor)
        self.unfollowed: tuple[ScheduledStep, list[int]] | None = None
        """A step that the predictor has yet to run after, and what it drew."""
        cost = _PREDICTOR_COST if self._predictor else _DRAFT_COST
        self._break_even = BreakEven(cost if self.drafts else 0, clock)

    def waits(self, running: list[Sequence]) -> bool:
        """Whether the next step should wait for the tokens in flight. It does only if guesses are
        being checked or are likely to follow, so steps of free text still overlap."""
        if any(seq.proposal for seq in running):
            return True
        threshold = self._threshold(len(running))
        return threshold < _INITIAL_ACCEPTANCE and any(
            seq.computed >= len(seq.tokens) and self._guess(seq, threshold, 1)[0] for seq in running
        )

    def decode(self, step: ScheduledStep, seqs: list[Sequence], prompts: bool) -> None:
        """Begin a step with these sequences' last tokens, and with proposals in the room left.
        If `prompts` are waiting, half of that room is theirs."""
        limits, kv, threshold = self._limits, self._kv, self._threshold(len(seqs))
        spare = (min(limits.max_tokens, limits.max_logit_rows) - len(seqs)) // (1 + prompts)
        if self._recurrent:
            spare = min(
                spare, (limits.max_seqs - len(seqs)) // (1 + prompts) * limits.mixed_batches
            )
        counts: dict[Sequence, int] = {}
        if threshold < _INITIAL_ACCEPTANCE and all(seq.computed < len(seq.tokens) for seq in seqs):
            for seq in seqs:
                count, guesses = self._guess(seq, threshold, spare)
                if count and (count := kv.allocate_guesses(seq, count)):
                    seq.proposal, counts[seq] = guesses[:count], count
                    spare -= count
        if not counts:
            step.decode(seqs)
            return
        if drafter := self.draft_model or self._predictor:
            drafter.propose(counts)
        step.guess_seqs = sum(counts.values()) * self._recurrent
        for seq in seqs:
            if seq.proposal:
                step.proposals.append((seq, len(step.owners)))
            step.add(seq, [seq.tokens[-1], *seq.proposal])

    def verify(self, step: ScheduledStep, drawn: list[int]) -> None:
        """Take back the positions that follow a wrong guess, and discard their logit rows."""
        self._break_even.observe(step)
        self.unfollowed = (step, drawn) if self._predictor else None
        for seq, row in step.proposals:
            proposal, seq.proposal = seq.proposal, []
            count = len(proposal)
            stops = seq.sampling.stop_token_ids if self._recurrent else ()  # Its state ends there.
            wrong = (
                i for i, each in enumerate(proposal) if each != drawn[row + i] or each in stops
            )
            kept = next(wrong, count)
            step.discarded.update(range(row + kept + 1, row + count + 1))
            seq.computed = seq.first_row = seq.first_row - (count - kept)
            self._kv.keep_guesses(seq, kept)
            seq.draft_lag = int(self.draft_model is not None and kept == count)
            chance = 1 - (1 - (seq.acceptance or _INITIAL_ACCEPTANCE)) * (1 - _LEARNING) ** kept
            seq.acceptance = chance if kept == count else chance * (1 - _LEARNING)
            self._counts.drafts += 1
            self._counts.draft_tokens += count
            self._counts.accepted_tokens += kept

    def look_ahead(self, running: int) -> None:
        """Call it before any block is used again. The last step's tokens are handed out first: they
        need not wait for the predictor, and a worker that is lost here must not lose them."""
        if self._predictor and self.unfollowed:
            (step, drawn), self.unfollowed = self.unfollowed, None
            threshold = self._threshold(running)
            seqs = dict.fromkeys(step.owners) if threshold < _INITIAL_ACCEPTANCE else ()
            going_on = (s for s in seqs if not s.finish_reason and s.computed >= s.prompt_len)
            self._predictor.follow(step, drawn, {s for s in going_on if self._count(s, threshold)})

    def _threshold(self, seqs: int) -> float:
        if self._predictor and not self._break_even.has_baseline(seqs):
            return 1.0  # It always has a guess, so no plain step would ever be timed.
        most = self._config.disable_by_batch_size if self._limits.mixed_batches else 1
        return 1.0 if most is not None and seqs > most else self._break_even.chance(seqs)

    def _guess(self, seq: Sequence, threshold: float, most: int) -> tuple[int, list[int]]:
        """How many guesses to make, and those that are known without a further draft step."""
        if self.draft_model:
            return self._count(seq, threshold, most), []
        sizes, longest = self._config.lookup_sizes, self._config.num_speculative_tokens
        guesses = [] if most <= 0 or seq.constraint else look_up(seq, *sizes, longest)
        if self._predictor is not None:  # Lookup goes on for free, if it begins as this does.
            first = self._predictor.first_guess(seq)
            guesses = guesses if first and guesses[:1] == first else first
        return self._count(seq, threshold, most) if guesses else 0, guesses

    def _count(self, seq: Sequence, threshold: float, most: int = 1) -> int:
        """How many guesses are likely to pay for themselves."""
        left = min(seq.end, seq.switch) - seq.computed - 1
        most = min(most, left, self._config.num_speculative_tokens)
        if most <= 0 or seq.constraint is not None:  # A grammar's masks come one at a time.
            return 0
        chance = seq.acceptance or _INITIAL_ACCEPTANCE
        if chance < threshold:
            seq.acceptance = chance + (_INITIAL_ACCEPTANCE - chance) * _DRIFT
        return most if chance**most >= threshold else int(math.log(threshold, chance))
