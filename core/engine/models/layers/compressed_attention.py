"""Attention to a short window of tokens, and to one compressed key for each earlier group of them.

All heads share one vector, which is both key and value. So a result carries the keys' rotation,
which is undone by that of the query's position. The window and the groups have caches of their own,
and their two softmaxes are merged into one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import merge_partials
from engine.models.checkpoint.stored import Stored
from engine.models.layers.block import Block, Function
from engine.models.layers.norm import Norm
from engine.models.layers.projection import elements, padded, padding, projection, split, trim
from engine.models.layers.rope import Rope
from engine.plugin import EngineError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TrailingRope:
    """It rotates the last `size` elements of a head, of which the checkpoint pairs neighbours."""

    rope: Rope
    size: int

    def order(self, head_size: int, heads: range = range(1)) -> list[int]:
        """The order in which to load these heads' elements, for `Ops.rope`."""
        plain = head_size - self.size
        within = [*range(plain), *range(plain, head_size, 2), *range(plain + 1, head_size, 2)]
        return [head * head_size + i for head in heads for i in within]

    def build(self, parts: Parts) -> Callable[[Rows, Tensor, Tensor], Tensor]:
        """Takes [tokens, heads, head_size] and positions."""
        table = self.rope.build(parts, self.size).table

        def rotate(rows: Rows, x: Tensor, positions: Tensor) -> Tensor:
            plain, turned = split(rows.ops, x, x.shape[-1] - self.size, self.size)
            return rows.ops.concat([plain, rows.ops.rope(turned, positions, table.value)])

        return rotate

    def build_inverse(self, parts: Parts) -> Function:
        """It also puts the elements back in the checkpoint's order."""
        table, half = self.rope.build(parts, self.size).table, self.size // 2

        def unrotate(rows: Rows, x: Tensor) -> Tensor:
            ops, (_, heads, head_size) = rows.ops, x.shape
            plain, first, second = split(ops, x, head_size - self.size, half, half)
            # With its halves exchanged, a pair turns the other way.
            turned = ops.rope(ops.concat([second, first]), rows["positions"], table.value)
            second, first = (
                ops.reshape(y, (heads * half, 1)) for y in split(ops, turned, half, half)
            )
            return ops.concat([plain, ops.reshape(ops.concat([first, second]), (heads, self.size))])

        return unrotate


@dataclass(frozen=True)
class Compressor:
    """It makes one key of each group of tokens. Every worker runs it."""

    group: int
    """In tokens."""
    overlaps: bool
    """The group before goes into a key too, through projections of its own."""

    def build(
        self, parts: Parts, name: str, hidden: int, size: int, rope: TrailingRope, eps: float
    ) -> Function:
        """Gives [tokens, 1, size], which means something where a token ends a group."""
        group, series = self.group, 1 + self.overlaps
        width, order = series * size, rope.order(size, range(series))
        pieces = (projection(f"{name}.{part}", width, hidden, order) for part in ("wgate", "wkv"))
        project = parts.linear("compressor", *pieces)
        biases = Stored(f"{name}.ape", (group, width), view=lambda table: table[:, order])
        by_place = parts.vector("compressor", biases)
        norm = Norm(f"{name}.norm", eps).build(parts, size, order[:size])
        rotate = rope.build(parts)
        places = _of_position(parts, ("place", group), lambda at: at % group)
        starts = _of_position(parts, ("start", group), lambda at: at - at % group)
        cache = parts.kv_cache(series, series, size, 1.0, kind="compressor", window=series * group)

        def compress(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            scores, values = split(ops, project(rows, x), width, width)
            scores = ops.binary("add", scores, ops.take_rows(by_place.value, places(rows)))
            scores, values = (ops.reshape(y, (series, size)) for y in (scores, values))
            key = norm(rows, ops.compress(scores, values, *cache.place))
            return rotate(rows, ops.reshape(key, (1, size)), starts(rows))

        return compress


@dataclass(frozen=True)
class GroupIndexer:
    """A cheap attention that picks the groups which the real one will see."""

    heads: int
    head_size: int
    top_k: int


@dataclass(frozen=True)
class CompressedAttention:
    name: str
    heads: int
    head_size: int
    q_rank: int
    window: int
    rope: TrailingRope
    out_groups: int
    """The output projection first takes each of so many groups of heads to `out_rank`."""
    out_rank: int
    eps: float
    compressor: Compressor | None = None
    """None: it sees the window alone."""
    indexer: GroupIndexer | None = None
    """None: it sees every group."""

    def build(self, parts: Parts, hidden: int) -> Block:
        if parts.shard.context.size > 1:
            raise EngineError(
                "The model's compressed keys cannot be shared out by position. Leave out "
                "--decode-context-parallel-size, and use --tensor-parallel-size."
            )
        name, size, rank, rope = self.name, self.head_size, self.q_rank, self.rope
        own, groups = parts.shard.tensor.heads(self.heads, self.out_groups)
        heads, order, rotate = len(own), rope.order(size), rope.build(parts)
        first = projection(f"{name}.wq_a", rank, hidden)
        project = parts.linear("qkv", first, projection(f"{name}.wkv", size, hidden, order))
        q_norm = Norm(f"{name}.q_norm", self.eps).build(parts, rank)
        kv_norm = Norm(f"{name}.kv_norm", self.eps).build(parts, size, order)
        head_norm = Norm(None, self.eps).build(parts, size)
        piece = projection(f"{name}.wq_b", self.heads * size, rank, rope.order(size, own))
        queries = parts.linear("q", piece)
        sinks = parts.vector("sinks", Stored(f"{name}.attn_sink", (self.heads,), own), wide=True)
        more = {"window": self.window, "sinks": True, "partial": self.compressor is not None}
        recent = parts.kv_cache(heads, 1, size, size**-0.5, kind="mla", value_size=size, **more)
        earlier = self.compressor and self._earlier(parts, hidden, heads, self.compressor)

        def mix(rows: Rows, x: Tensor) -> Tensor:
            ops, positions = rows.ops, rows["positions"]
            latent, key = split(ops, project(rows, x), rank, size)
            key = rotate(rows, ops.reshape(kv_norm(rows, key), (1, size)), positions)
            ops.write_kv(key, key, *recent.place)
            latent = q_norm(rows, latent)
            q = head_norm(rows, ops.reshape(queries(rows, latent), (heads, size)))
            q = rotate(rows, q, positions)
            near = ops.attend(q, *recent.place, sinks.value)
            if not earlier:
                return near
            return ops.cast(merge_partials(ops, [near, earlier(rows, x, latent, q)]), q.dtype)

        return Block(mix, self._output(parts, hidden, own, groups))

    def _earlier(
        self, parts: Parts, hidden: int, heads: int, compressor: Compressor
    ) -> Callable[[Rows, Tensor, Tensor, Tensor], Tensor]:
        """From the block's input, the queries' latent and the queries, to a partial result."""
        size, indexer = self.head_size, self.indexer
        name = f"{self.name}.compressor"
        compress = compressor.build(parts, name, hidden, size, self.rope, self.eps)
        select = indexer and self._select(parts, hidden, compressor, indexer)
        more = {"compression": compressor.group, "top_k": indexer and indexer.top_k}
        cache = parts.kv_cache(
            heads, 1, size, size**-0.5, kind="mla", value_size=size, partial=True, **more
        )

        def attend(rows: Rows, x: Tensor, latent: Tensor, queries: Tensor) -> Tensor:
            key = compress(rows, x)
            rows.ops.write_kv(key, key, *cache.place)
            selected = select(rows, x, latent) if select else None
            return rows.ops.attend(queries, *cache.place, None, selected)

        return attend

    def _select(
        self, parts: Parts, hidden: int, compressor: Compressor, indexer: GroupIndexer
    ) -> Callable[[Rows, Tensor, Tensor], Tensor]:
        name, heads, size = f"{self.name}.indexer", indexer.heads, indexer.head_size
        compress = compressor.build(parts, f"{name}.compressor", hidden, size, self.rope, self.eps)
        order, rotate = self.rope.order(size, range(heads)), self.rope.build(parts)
        piece = projection(f"{name}.wq_b", heads * size, self.q_rank, order)
        queries = parts.linear("indexer", piece)
        weights = parts.linear("indexer", projection(f"{name}.weights_proj", heads, hidden))
        weights.matrix.quantize = False
        more = {"kind": "indexer", "top_k": indexer.top_k, "compression": compressor.group}
        cache = parts.kv_cache(heads, 1, size, size**-0.5, **more)

        def select(rows: Rows, x: Tensor, latent: Tensor) -> Tensor:
            ops, key = rows.ops, compress(rows, x)
            ops.write_kv(key, key, *cache.place)
            q = rotate(rows, ops.reshape(queries(rows, latent), (heads, size)), rows["positions"])
            return ops.select_keys(q, weights(rows, x), *cache.place)

        return select

    def _output(self, parts: Parts, hidden: int, own: range, groups: range) -> Function:
        """It is linear, so workers that share a group each take their own heads' columns."""
        import torch

        name, rank, each = self.name, self.out_rank, self.heads // self.out_groups
        count, width = len(groups), self.out_groups * rank
        first = own.start % each
        columns = elements(range(first, first + len(own) // count), self.head_size)
        stacked = [
            row for g in groups for row in (*range(g * rank, (g + 1) * rank), *padding(rank))
        ]
        piece = projection(f"{name}.wo_a", width, each * self.head_size, stacked, columns)
        by_group = parts.matrix("expand", piece)
        every = torch.arange(count, dtype=torch.int32)[None]
        segments = parts.constant("heads", lambda _: every, wide=True)
        piece = projection(f"{name}.wo_b", hidden, width, None, elements(groups, rank))
        out = parts.linear("out", piece, row_parallel=True)
        unrotate = self.rope.build_inverse(parts)

        def finish(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            x = ops.reshape(unrotate(rows, x), (count, len(columns)))
            x = trim(ops, ops.segment_linear(x, by_group.value, segments.value, padded(rank)), rank)
            return out(rows, ops.reshape(x, (count * rank,)))

        return finish


def _of_position(
    parts: Parts, key: tuple[str, int], function: Callable[[Tensor], Tensor]
) -> Callable[[Rows], Tensor]:
    """A whole number for each token, looked up by its position once in a step."""
    import torch

    context = parts.context

    def make(_: object) -> Tensor:
        return function(torch.arange(context, dtype=torch.int32))

    table = parts.shared(key, lambda: parts.constant("positions", make, wide=True))
    table.position_bytes = 4
    return lambda rows: rows.once(key, lambda: rows.ops.take_rows(table.value, rows["positions"]))
