"""For authors of attention backends: reshaping a step to suit a kernel. It works on the host."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin.attention import Batch, BatchArrays
from engine.plugin.buckets import Bucket

if TYPE_CHECKING:
    from engine.plugin.device import Device

Layout = Literal["NHD", "HND"]
"""The order inside a block: N is its tokens, H the KV heads and D a head's elements."""


def page_view(blocks: Tensor, layout: Layout, tokens: int, heads: int) -> Tensor:
    """See [blocks, elements] as [blocks, tokens, heads, head_size], with the layout's strides."""
    if layout == "NHD":
        return blocks.unflatten(1, (tokens, heads, -1))  # type: ignore[no-any-return]
    return blocks.unflatten(1, (heads, tokens, -1)).transpose(1, 2)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class SubBatch:
    """Some of a step's queries, as sequences with no padding. Store the step's keys first: a
    sub-batch only attends. It has no `lookahead`, and only causal sequences may be cut."""

    first_rows: ndarray
    """[seqs]: the step's row of each sequence's first query. The others follow it."""
    query_lens: ndarray
    seq_lens: ndarray
    block_tables: ndarray

    @classmethod
    def of(cls, batch: Batch) -> SubBatch:
        """All of the live sequences."""
        host, seqs = batch.host, int(batch.host.counts[1])
        starts = host.query_starts[: seqs + 1]
        return cls(starts[:-1], np.diff(starts), host.seq_lens[:seqs], host.block_tables[:seqs])

    def __len__(self) -> int:
        return len(self.seq_lens)

    def by_phase(self) -> tuple[SubBatch, SubBatch, SubBatch]:
        """Decodes (one query), extends (several, after cached tokens) and prefills (the rest)."""
        single, fresh = self.query_lens == 1, self.query_lens == self.seq_lens
        return self._take(single), self._take(~single & ~fresh), self._take(~single & fresh)

    def cut_to_fit(self, queries: int) -> list[SubBatch]:
        """Pieces of at most this many queries, for a workspace of fixed size. A sequence that is
        cut goes on in the next piece as an extend."""
        before = self.query_lens.cumsum() - self.query_lens
        cut, places = self._cut(before, queries)
        pieces = range(-(-int(self.query_lens.sum()) // queries))
        return [cut._take(places == piece) for piece in pieces]

    def within_chunks(self, chunk: int, block_size: int) -> SubBatch:
        """Chunked attention for a kernel with no such mask: each chunk that has queries becomes a
        sequence of its own. `chunk` is a multiple of `block_size`."""
        cut, places = self._cut(self.seq_lens - self.query_lens, chunk)
        blocks, last = chunk // block_size, self.block_tables.shape[1] - 1
        columns = np.minimum(places[:, None] * blocks + np.arange(min(blocks, last + 1)), last)
        tables = np.take_along_axis(cut.block_tables, columns, axis=1)
        return replace(cut, seq_lens=cut.seq_lens - places * chunk, block_tables=tables)

    def upload(self, device: Device) -> tuple[slice | Tensor, Batch]:
        """Its rows in the step, as an index, and itself as a batch that has nothing to store."""
        starts = np.concatenate([[0], self.query_lens.cumsum()])
        tokens, seqs = int(starts[-1]), len(self)
        rows = np.arange(tokens) + (self.first_rows - starts[:-1]).repeat(self.query_lens)

        def both(array: ndarray) -> tuple[ndarray, Tensor]:
            source = np.ascontiguousarray(array, np.int32)
            target = torch.empty(source.shape, dtype=torch.int32, device=device.torch_device)
            device.upload(source, target)
            return source, target

        counts, slots = np.array([tokens, seqs, 0]), np.full(tokens, -1)
        arrays = map(both, (counts, starts, self.seq_lens, slots, self.block_tables))
        on_host, on_device = zip(*arrays, strict=True)
        bucket = Bucket(tokens, seqs, 1, int(self.query_lens.max()), int(self.seq_lens.max()))
        adjacent = rows[-1] - rows[0] == tokens - 1
        index = slice(int(rows[0]), int(rows[-1]) + 1) if adjacent else both(rows)[1]
        return index, Batch(bucket, BatchArrays(*on_device), BatchArrays(*on_host))

    def _take(self, which: ndarray) -> SubBatch:
        return SubBatch(*(array[which] for array in vars(self).values()))

    def _cut(self, offsets: ndarray, size: int) -> tuple[SubBatch, ndarray]:
        """Number each sequence's queries from its offset, and begin a new sequence at each
        multiple of `size`. Also returns which multiple each is past."""
        ends = offsets + self.query_lens
        counts = (ends - 1) // size - offsets // size + 1
        owners = np.arange(len(self)).repeat(counts)
        places = np.arange(len(owners)) + (offsets // size - counts.cumsum() + counts)[owners]
        offsets, ends, whole = offsets[owners], ends[owners], self._take(owners)
        start, stop = np.maximum(places * size, offsets), np.minimum((places + 1) * size, ends)
        rows, lens = whole.first_rows + start - offsets, whole.seq_lens - (ends - stop)
        return SubBatch(rows, stop - start, lens, whole.block_tables), places
