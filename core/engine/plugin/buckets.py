"""The shapes that steps are padded to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from engine.plugin.plan import Limits

Axis = Literal["tokens", "seqs", "logit_rows"]
"""The row axes, in the order of their live counts in `Step.counts`."""
AXES: tuple[Axis, ...] = get_args(Axis)


@dataclass(frozen=True, slots=True)
class Bucket:
    """The shapes of a step. Smaller steps are padded to it."""

    tokens: int
    seqs: int
    logit_rows: int
    query_len: int
    """The most new tokens in one sequence: 1 in a bucket for decoding."""
    context: int
    """The length of the longest sequence."""

    @classmethod
    def largest(cls, limits: Limits) -> Bucket:
        """The bucket that holds every step."""
        tokens, context = limits.max_tokens, limits.max_model_len
        return cls(tokens, limits.max_seqs, limits.max_logit_rows, min(tokens, context), context)

    def holds(self, other: Bucket) -> bool:
        """Whether `other` can be padded to this bucket."""
        return (
            other.tokens <= self.tokens
            and other.seqs <= self.seqs
            and other.logit_rows <= self.logit_rows
            and other.query_len <= self.query_len
            and other.context <= self.context
        )
