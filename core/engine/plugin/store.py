"""What the scheduler and a worker say to each other about the prefix cache on disk.

The scheduler says all that it wants now, and the worker answers at once with as much of it as is
done. A wish that is not repeated is dropped. So neither waits for the disk, and what several
workers have done is simply what all of their answers have in common.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy import ndarray

Listing = frozenset[tuple[int, int, bytes]]
"""Stored pages: the table, the length and the `label` of each."""


class Page(NamedTuple):
    """The contents of a block. Its hashes are as secret as its tokens."""

    table: int
    length: int
    """Of the prefix that ends with it."""
    parent: bytes
    """The hash of the full blocks before it."""
    digest: bytes
    """The hash of that prefix."""


def label(digest: bytes) -> bytes:
    """A name for a hash, which does not give the hash away."""
    return blake2b(digest, digest_size=16, person=b"label").digest()


@dataclass(frozen=True, kw_only=True)
class Transfers:
    """Its parts are carried out in this order, after the steps that have been submitted."""

    saves: ndarray | None = None
    """With `loads` and `copies`: as in a `StepPlan`."""
    loads: ndarray | None = None
    copies: ndarray | None = None
    writes: Sequence[tuple[Page, int]] = ()
    """Blocks to copy to the host now, and to store later."""
    restores: Sequence[tuple[Page, int]] = ()
    """Pages that have been read, and the blocks to put them in now."""
    searches: Mapping[int, Sequence[bytes]] = field(default_factory=dict)
    """Under any number, the hashes at a run of blocks' edges. Wanted: the pages between them, and
    the partly filled ones that follow any of them."""
    reads: Sequence[Page] = ()
    """Pages to have ready in the host's memory."""


@dataclass(frozen=True, kw_only=True)
class StoreState:
    """How far a worker has come."""

    found: Mapping[int, Listing] = field(default_factory=dict)
    """The searches that are done."""
    read: Mapping[Page, bool] = field(default_factory=dict)
    """The reads that are done. False: the page is missing or damaged."""
    unwritten: int = 0
    """Pages that wait to be stored."""
    refusing: bool = False
    """It stores nothing for now."""
    page_seconds: float = 0.0
    """What reading a page takes."""

    def __and__(self, other: StoreState) -> StoreState:
        return StoreState(
            found={
                n: pages & other.found[n] for n, pages in self.found.items() if n in other.found
            },
            read={p: good and other.read[p] for p, good in self.read.items() if p in other.read},
            unwritten=max(self.unwritten, other.unwritten),
            refusing=self.refusing or other.refusing,
            page_seconds=max(self.page_seconds, other.page_seconds),
        )
