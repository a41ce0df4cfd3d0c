"""A sequence's sampling settings, and the per-row data that a plan derives from them."""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_Word = TypeVar("_Word", int, np.ndarray)  # An array is of uint64.


@dataclass(frozen=True, slots=True)
class Sampling:
    """Settings that have been checked against the model. The default is greedy."""

    max_tokens: int = 16
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


def mix(seed: _Word, index: _Word) -> _Word:
    """Output number `index` of the SplitMix64 generator that starts from `seed`."""
    z = (seed + (index + 1) * _GOLDEN) & _MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)  # type: ignore[no-any-return]


def uniform(key: _Word, position: _Word) -> float | np.ndarray:
    """A number in [0, 1), of 24 bits, so that it is exact in float32 and never rounds up to 1."""
    return (mix(key, position) >> 40) / 2**24  # type: ignore[no-any-return]


class LogitEditor:
    """One sequence's penalties and biases, kept up to date a token at a time.

    The repetition penalty counts the prompt; the presence and frequency penalties do not.
    """

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        # The tokens that `min_tokens` bans come first, so that they are one slice.
        banned = sampling.stop_token_ids if sampling.min_tokens else ()
        repeated = prompt if sampling.repetition_penalty != 1 else []
        tokens = dict.fromkeys([*banned, *sampling.logit_bias, *repeated])
        self._slots = {token: slot for slot, token in enumerate(tokens)}
        self._tokens = np.array([*tokens, 0], np.int32)
        self._values = np.tile(np.array([1, 0], np.float32), (len(self._tokens), 1))
        self._values[[self._slots[token] for token in repeated], 0] = sampling.repetition_penalty
        biased = [self._slots[token] for token in sampling.logit_bias]
        self._values[biased, 1] = list(sampling.logit_bias.values())
        # Since `take_changes`, by slot: token, penalty, bias. None: a worker has no copy.
        self._changes: dict[int, tuple[int, float, float]] | None = None
        self._banning = False  # In that copy.

    @property
    def size(self) -> int:
        """How many edits there are."""
        return len(self._slots)

    def observe(self, token: int) -> None:
        """Penalise a token that was generated."""
        sampling = self._sampling
        if not sampling.penalises:
            return
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._tokens):
            self._tokens = np.tile(self._tokens, 2)
            self._values = np.tile(self._values, (2, 1))
        self._counts[token] += 1
        cost = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
        bias = sampling.logit_bias.get(token, 0) - cost
        self._tokens[slot] = token
        self._values[slot] = sampling.repetition_penalty, bias
        if self._changes is not None:
            self._changes[slot] = token, sampling.repetition_penalty, bias

    def take_changes(self, generated: int) -> dict[int, tuple[int, float, float]] | None:
        """What is new in `edits` since the last call, by index. None: all of it may be."""
        changes, self._changes = self._changes, {}
        banned, self._banning = self._banning, generated < self._sampling.min_tokens
        return changes if banned == self._banning else None

    def forget_copy(self) -> None:
        """The worker no longer has what `take_changes` gave."""
        self._changes = None

    def after(self, tokens: list[int]) -> "LogitEditor":
        """What it would be if these tokens were generated. It stays as it is."""
        if not (tokens and self._sampling.penalises):
            return self
        other = copy(self)
        other.forget_copy()
        other._counts, other._slots = self._counts.copy(), self._slots.copy()
        other._tokens, other._values = self._tokens.copy(), self._values.copy()
        for token in tokens:
            other.observe(token)
        return other

    def edits(self, generated: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and their (penalty, bias), for the draw that follows `generated` tokens."""
        tokens, values = self._tokens[: len(self._slots)], self._values[: len(self._slots)]
        if generated < self._sampling.min_tokens:
            values = values.copy()
            values[: len(self._sampling.stop_token_ids), 1] = -np.inf
        return tokens, values
