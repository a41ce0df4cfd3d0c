"""How recurrent layers see a step with guesses, so that they need no kernel of their own for it."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray


class Layout(NamedTuple):
    starts: ndarray  # [seqs + 1]
    lens: ndarray  # [seqs]
    owners: ndarray  # [tokens]: each one's sequence
    positions: ndarray  # [tokens]
    tables: ndarray  # [seqs, blocks]


def with_guesses_apart(layout: Layout, guesses: ndarray, spares: ndarray, size: int) -> Layout:
    """Each guess becomes a sequence whose one token opens its second block, the spare. So it reads
    its first, which is where the token before it has just stored a state (`Attention.in_order`).

    `guesses` are their indices among the tokens, and `size` is the block size."""
    starts = np.union1d(layout.starts, guesses).astype(np.int32)
    own = np.searchsorted(starts, guesses)
    tables = np.zeros((len(starts) - 1, max(layout.tables.shape[1], 2)), np.int32)
    tables[:, : layout.tables.shape[1]] = layout.tables[layout.owners[starts[:-1]]]
    before = tables[own, layout.positions[guesses] // size]
    chained = np.flatnonzero(np.diff(guesses) == 1)
    before[chained + 1] = spares[chained]
    tables[own, 0], tables[own, 1] = before, spares
    positions = layout.positions.copy()
    positions[guesses] = size
    owners = np.arange(len(tables), dtype=np.int32).repeat(np.diff(starts))
    return Layout(starts, positions[starts[1:] - 1] + 1, owners, positions, tables)
