"""Dividing a step's attention among programs. It happens on the device, so one graph serves all.

A sequence's queries for one KV head form a matrix whose rows are (token, head of the group) pairs,
so each key is read once for the whole group. A unit of work is a tile of those rows and one split
of the keys that they see. Every program works out the same list of units, and takes some of them.
"""

import triton
import triton.language as tl

PIECES = tl.constexpr(4)  # The most that a share is cut into.
_SHORTEST_SPLIT = tl.constexpr(128)  # Keys.
_SPAN = tl.constexpr(256)  # Keys. Every tile of keys divides it.


@triton.jit
def list_units(
    query_starts: tl.tensor, seq_lens: tl.tensor, seqs: tl.tensor,
    fewest_queries: tl.tensor, most_queries: tl.tensor,
    shares: tl.tensor, room: tl.tensor,
    SEQS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, REACH: tl.constexpr,
    CAUSAL: tl.constexpr, TOP_K: tl.constexpr, INVARIANT: tl.constexpr, COMPRESSION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The list for `find_unit`, and its length, for the sequences with so many queries.

    A tile is split if it has more than its share of the keys. Each unit of a split tile leaves a
    part to be merged, and there is `room` for so many.
    """
    seq = tl.arange(0, SEQS)
    queries = tl.load(query_starts + seq + 1, seq < seqs, other=0)
    queries -= tl.load(query_starts + seq, seq < seqs, other=0)
    length = tl.load(seq_lens + seq, seq < seqs, other=0)
    queries = tl.where((queries >= fewest_queries) & (queries <= most_queries), queries, 0)
    if TOP_K:
        tiles, length = queries * ((GROUP + ROWS - 1) // ROWS), tl.full([SEQS], TOP_K, tl.int32)
        keys = length
    else:
        tiles = tl.cdiv(queries * GROUP, ROWS)
        keys = length - queries // 2 if CAUSAL else length  # For the average tile.
        keys, length = keys // COMPRESSION, length // COMPRESSION
        if REACH:
            keys = tl.minimum(keys, REACH)
    share = tl.minimum(tl.cdiv(tl.sum(tiles.to(tl.int64) * keys), shares), 1 << 30).to(tl.int32)
    # Among many tiles whole shares come out uneven, so long ones are cut finer. Not with an `if`:
    # Triton 3.7 does not pipeline loads whose masks follow from a branch's result.
    finer = tl.maximum(tl.cdiv(share, PIECES), tl.minimum(share, 2048 if ROWS > 64 else 1024))
    share = tl.where(tl.sum(tiles) * 2 > shares, finer, share)
    # One program merges a tile's parts. With more than this, that takes longer than attending.
    most = tl.sqrt(keys / tl.minimum(tl.maximum(queries, 1) * GROUP, 32)).to(tl.int32)
    splits = tl.minimum(keys // tl.maximum(share, _SHORTEST_SPLIT), most)
    splits = tl.minimum(tl.maximum(splits, 1), 511)
    if INVARIANT:  # A unit for each span, or one for them all: the sums are the same.
        spans = span_of(tl.maximum(length - 1, 0), REACH) + 1
        if REACH:
            spans -= span_of(tl.maximum(length - queries + 1 - REACH, 0), REACH)
        splits = tl.where((splits > 1) & (spans < 512), spans, 1)
    parts = tl.where(splits > 1, tiles * splits, 0)
    parts_end = tl.cumsum(parts, 0)
    splits = tl.where(parts_end <= room, splits, 1)
    first_part = tl.where(splits > 1, parts_end - parts, 0)
    units = tiles * splits
    first_unit = tl.cumsum(units, 0) - units
    # Packed, so that one reduction finds them all.
    listed = first_unit.to(tl.int64) << 40 | seq.to(tl.int64) << 24 | first_part << 9 | splits
    return listed, tl.sum(units)


@triton.jit
def find_unit(
    listed: tl.tensor, unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A unit's sequence, its index among that one's, their splits, and the part that it leaves."""
    found = tl.max(tl.where(listed >> 40 <= unit, listed, 0))
    index, low = unit - (found >> 40).to(tl.int32), (found & 0xFFFFFF).to(tl.int32)
    return (found >> 24 & 0xFFFF).to(tl.int32), index, low & 511, (low >> 9) + index


@triton.jit
def take_next(counter: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A number that no program has had, or `total` and more. Each begins with its own id."""
    taken = total
    if total > tl.num_programs(0):
        taken = tl.atomic_add(counter, 1, sem="relaxed")
        tl.store(counter, 0, taken == total - 1)  # There is one call for each number.
        taken += tl.num_programs(0)
    return taken


@triton.jit
def span_start(span: tl.tensor, REACH: tl.constexpr) -> tl.tensor:
    """Invariant sums run over spans at fixed positions. They grow, so that a short context has
    enough of them to fill the device and a long one not too many; behind a window they cannot."""
    if REACH:
        start = span * ((REACH // (32 * _SPAN) + 2) * _SPAN)
    else:
        start = span * (span + 1) // 2 * _SPAN
    return start


@triton.jit
def span_of(position: tl.tensor, REACH: tl.constexpr) -> tl.tensor:
    if REACH:
        span = position // ((REACH // (32 * _SPAN) + 2) * _SPAN)
    else:  # 2, not 1: a root that is a little short must not round down.
        span = ((tl.sqrt((position // _SPAN * 8 + 2).to(tl.float32)) - 1) * 0.5).to(tl.int32)
    return span
