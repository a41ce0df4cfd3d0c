"""Reading a shadow, which says which element and which token each place of a tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.models.transformers_tier.trace.graph import Addresses, Level, UntraceableError

TOKENS = 5
BITS, EVERY_TOKEN = 3, 7  # A shadow's low bits are the token.


def one_token(codes: Any, axis: int) -> Addresses | None:
    """Their addresses, if the tokens lie along this axis and are all treated alike."""
    if codes.shape[axis] != TOKENS:
        return None
    first, *others = np.moveaxis(codes, axis, 0)
    varies = first & EVERY_TOKEN == 0
    alike = (varies | (first & EVERY_TOKEN == EVERY_TOKEN)).all() and all(
        np.array_equal(other, first + token * varies) for token, other in enumerate(others, 1)
    )
    return np.asarray(first >> BITS) if alike else None


def token_axis(codes: Any) -> int | None:
    if (codes & EVERY_TOKEN == EVERY_TOKEN).all():
        return None
    return token_rows([codes], Level.TOKEN)[1]


def token_rows(codes: Sequence[Any], level: Level) -> tuple[list[Addresses], int | None]:
    """One token's addresses in each of some like-shaped shadows, and the axis of the tokens."""
    if level == Level.CONSTANT:
        return [np.asarray(each >> BITS) for each in codes], None
    for axis in range(codes[0].ndim):
        found = [row for each in codes if (row := one_token(each, axis)) is not None]
        if len(found) == len(codes):
            return found, axis
    raise UntraceableError("mixes the tokens of a step")
