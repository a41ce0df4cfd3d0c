"""Sparse attention in Triton: the indexer that selects each token's keys, and finding them."""

from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.plugin import Batch, SubBatch
from engine_attention.paged import PagedAttention, Part, in_parts, is_decode

_WORKSPACE = 1 << 26  # Scores. Each query has one for every position, so long prompts are cut.
_PROGRAMS_PER_PROCESSOR = 4
_BLOCK = 512
_LAYOUT = ["query_starts", "seq_lens", "block_tables"]


class TritonIndexer(PagedAttention):
    """One kernel scores every position, and another keeps the best without sorting them."""

    capturable = True

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        self._parts: list[Part] = [(slice(None), batch)]
        queries = max(_WORKSPACE * self.spec.compression // batch.bucket.context, 1)
        if batch.bucket.tokens <= queries or is_decode(batch):
            return
        if batch.host.counts[0]:
            pieces = SubBatch.of(batch).cut_to_fit(queries)
            self._parts = [piece.upload(self.device) for piece in pieces]
        else:  # Padding alone, as when a graph is captured, must keep to the workspace too.
            fewer = replace(batch, bucket=replace(batch.bucket, tokens=queries))
            self._parts = [(slice(queries), fewer)]

    def select(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        shape = (self.spec.top_k or 0,)
        return in_parts(self._parts, partial(self._select, layer), shape, queries, weights)

    def _select(self, layer: int, batch: Batch, queries: Tensor, weights: Tensor) -> Tensor:
        (tokens, heads, size), top_k = queries.shape, self.spec.top_k or 0
        arrays, pages = batch.device, self.pages(layer)[0]
        context = -(-batch.bucket.context // self.spec.compression)
        ranks, lens, out = (
            queries.new_empty(tokens, width, dtype=torch.int32) for width in (context, 1, top_k)
        )
        keys = 16 if queries.dtype == torch.float32 else 64
        wanted = _PROGRAMS_PER_PROCESSOR * self.gpu.processors // tokens
        _score[tokens, max(1, min(wanted, context // keys))](
            queries, weights, pages, ranks, lens,
            arrays.query_starts, arrays.seq_lens, arrays.block_tables,
            batch.bucket.seqs, arrays.block_tables.stride(0), context,
            *queries.stride()[:2], weights.stride(0), pages.stride(0), self.spec.scale,
            HEADS=heads, HEAD=size, PAGE=self.block_keys, KEYS=keys,
            COMPRESSION=self.spec.compression, ROWS=max(16, triton.next_power_of_2(heads)),
            WIDTH=max(16, triton.next_power_of_2(size)),
        )  # fmt: skip
        _keep_best[(tokens,)](ranks, lens, out, context, TOP_K=top_k, BLOCK=_BLOCK)
        return out


def find_slots(
    batch: Batch, selected: Tensor, block_size: int, compression: int = 1, group: int = 1
) -> Tensor:
    """The slot of each selected position, or -1 where the token cannot see it. Where groups are
    selected, their tokens come first, and then those of the group that is not yet complete."""
    arrays, tokens, top_k = batch.device, len(selected), (selected.shape[1] + 1) * group - 1
    slots = selected.new_empty(tokens, top_k)
    _find_slots[tokens, triton.cdiv(top_k, _BLOCK)](
        selected, slots, arrays.query_starts, arrays.seq_lens, arrays.block_tables,
        batch.bucket.seqs, arrays.block_tables.stride(0), selected.stride(0),
        TOP_K=top_k, PAGE=block_size // compression, BLOCK=_BLOCK, COMPRESSION=compression,
        GROUP=group,
    )  # fmt: skip
    return slots


@triton.jit
def place_of(
    query_starts: tl.tensor, seq_lens: tl.tensor, seqs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence of this program's token, and how many positions it sees: 0 for padding."""
    seq = tl.zeros([], tl.int32)
    for step in tl.static_range(2):  # Two rounds of 256 probes.
        probe = seq + tl.arange(0, 256) * (1 if step else 256)
        start = tl.load(query_starts + probe, probe < seqs, other=0)
        seq = tl.max(tl.where((probe < seqs) & (start <= tl.program_id(0)), probe, 0))
    later = tl.load(query_starts + seq + 1) - 1 - tl.program_id(0)
    return seq.to(tl.int64), tl.where(later < 0, 0, tl.load(seq_lens + seq) - later)


@triton.jit(do_not_specialize=["seqs", "table_stride"], do_not_specialize_on_alignment=_LAYOUT)
def _find_slots(
    selected: tl.tensor, slots: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    seqs: tl.tensor, table_stride: tl.tensor, stride: tl.tensor,
    TOP_K: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, COMPRESSION: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:  # fmt: skip
    token, rank = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seq, length = place_of(query_starts, seq_lens, seqs)
    listed = rank // GROUP < TOP_K // GROUP
    group = tl.load(selected + token * stride + rank // GROUP, listed, other=-1)
    position = tl.where(listed, group, length // GROUP) * GROUP + rank % GROUP
    seen = (position >= 0) & (position < length // COMPRESSION)
    page = tl.load(block_tables + seq * table_stride + position // PAGE, seen, other=-1)
    slot = tl.where(page < 0, -1, page * PAGE + position % PAGE)
    tl.store(slots + token * TOP_K + rank, slot, rank < TOP_K)


@triton.jit(
    do_not_specialize=["seqs", "table_stride", "context"], do_not_specialize_on_alignment=_LAYOUT
)
def _score(
    queries: tl.tensor, weights: tl.tensor, pages: tl.tensor, ranks: tl.tensor, lens: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    seqs: tl.tensor, table_stride: tl.tensor, context: tl.tensor,
    query_stride: tl.tensor, query_head_stride: tl.tensor, weight_stride: tl.tensor,
    page_stride: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, PAGE: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, COMPRESSION: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tokens, splits). A rank is an int32 that sorts as the score does."""
    token = tl.program_id(0).to(tl.int64)
    seq, length = place_of(query_starts, seq_lens, seqs)
    length //= COMPRESSION
    tl.store(lens + token, length, tl.program_id(1) == 0)
    head, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    source = queries + token * query_stride + head[:, None] * query_head_stride + column
    query = tl.load(source, (head < HEADS)[:, None] & (column < HEAD), other=0.0)
    weight = tl.load(weights + token * weight_stride + head, head < HEADS, other=0.0)
    for first in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
        position = first + tl.arange(0, KEYS)
        seen = position < length
        page = tl.load(block_tables + seq * table_stride + position // PAGE, seen, other=0)
        at = (page.to(tl.int64) * page_stride + position % PAGE * HEAD)[:, None] + column
        key = tl.load(pages + at, seen[:, None] & (column < HEAD), other=0.0).to(query.dtype)
        by_head = tl.maximum(tl.dot(key, tl.trans(query), input_precision="ieee") * scale, 0.0)
        score = tl.sum(by_head * weight.to(tl.float32)[None, :], axis=1)
        bits = score.to(tl.int32, bitcast=True)
        rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(ranks + token * context + position, rank, seen)


@triton.jit(do_not_specialize=["context"])
def _keep_best(
    ranks: tl.tensor, lens: tl.tensor, out: tl.tensor, context: tl.tensor,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tokens). Find the lowest rank that is kept, four bits a pass, then gather."""
    token = tl.program_id(0).to(tl.int64)
    row, length = ranks + token * context, tl.load(lens + token)
    digit, lane = tl.arange(0, 16), tl.arange(0, BLOCK)
    lowest, above = tl.full([], -(2**31), tl.int32), tl.zeros([], tl.int32)
    for step in range(tl.where(length > TOP_K, 8, 0)):
        bounds = lowest ^ (digit << (28 - 4 * step))  # Ascending: the first digit flips the sign.
        counts = tl.zeros([16], tl.int32)
        for first in range(0, length, BLOCK):
            inside = (first + lane < length)[None, :]
            reach = tl.load(row + first + lane[None, :], inside, other=0) >= bounds[:, None]
            counts += tl.sum((reach & inside).to(tl.int32), axis=1)
        lowest = tl.max(tl.where(counts >= TOP_K, bounds, lowest))
        above = tl.maximum(above, tl.max(tl.where(counts < TOP_K, counts, 0)))

    kept, ties_left = tl.zeros([], tl.int32), TOP_K - above
    for first in range(0, length, BLOCK):
        position = first + lane
        rank = tl.load(row + position, position < length, other=0)
        tie = (position < length) & (rank == lowest)
        keep = (position < length) & (rank > lowest)
        keep |= tie & (tl.cumsum(tie.to(tl.int32), 0) <= ties_left)
        tl.store(out + token * TOP_K + kept + tl.cumsum(keep.to(tl.int32), 0) - 1, position, keep)
        kept += tl.sum(keep.to(tl.int32))
        ties_left -= tl.sum(tie.to(tl.int32))
    for first in range(kept, TOP_K, BLOCK):
        tl.store(out + token * TOP_K + first + lane, -1, first + lane < TOP_K)
