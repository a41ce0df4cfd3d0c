"""Multi-head latent attention: all heads attend to one compressed vector for each token.

The matrices that would expand it into a head's key and value are applied to that head's query and
to its result instead, so they never meet the cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from engine.models.builder.parts import Matrix, Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import flatten_transposed
from engine.models.layers.block import Block, Function
from engine.models.layers.kv_scales import add_scales
from engine.models.layers.norm import Norm
from engine.models.layers.projection import (
    as_range,
    elements,
    padded,
    padding,
    projection,
    split,
    trim,
)
from engine.models.layers.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

_EPS = 1e-6  # Of the norms inside the block, whatever rms_norm_eps is.


@dataclass(frozen=True)
class Indexer:
    """A cheap attention that picks the keys which the real one will see. Every worker runs it.

    Layers with equal ones share a selection, which the first of them makes.
    """

    name: str
    heads: int
    head_size: int
    top_k: int
    interleaved: bool = False
    """As in `Rope`."""

    def build(
        self, parts: Parts, hidden: int, rank: int, rope: Rope, rope_dim: int
    ) -> Callable[[Rows, Tensor, Tensor], Tensor]:
        """Takes the block's input and its compressed queries, [tokens, rank]."""
        name, heads, size = self.name, self.heads, self.head_size
        turned = replace(rope, interleaved=self.interleaved).order(rope_dim)
        order = as_range([*turned, *range(rope_dim, size)])
        wanted = [head * size + i for head in range(heads) for i in order]
        queries = parts.linear("indexer", projection(f"{name}.wq_b", heads * size, rank, wanted))
        keys = parts.linear("indexer", projection(f"{name}.wk", size, hidden, order))
        weights = parts.linear("indexer", projection(f"{name}.weights_proj", heads, hidden))
        weights.matrix.quantize = False
        norm = Norm(f"{name}.k_norm", _EPS, layer_norm=True).build(parts, size, order)
        angles = rope.build(parts, rope_dim)
        cache = parts.kv_cache(heads, 1, size, size**-0.5, kind="indexer", top_k=self.top_k)

        def select(rows: Rows, x: Tensor, compressed: Tensor) -> Tensor:
            ops = rows.ops

            def rotate(flat: Tensor, count: int) -> Tensor:
                by_head = ops.reshape(flat, (count, size))
                first, rest = split(ops, by_head, rope_dim, size - rope_dim)
                return ops.concat([ops.rope(first, *angles(rows)), rest])

            k = rotate(norm(rows, keys(rows, x)), 1)
            ops.write_kv(k, k, *cache.place)
            q = rotate(queries(rows, compressed), heads)
            return ops.select_keys(q, weights(rows, x), *cache.place)

        return select


@dataclass(frozen=True)
class LatentAttention:
    name: str
    heads: int
    q_rank: int | None
    """None: queries are not compressed."""
    kv_rank: int
    """The size of the latent."""
    nope_dim: int
    """The elements of a head's query and key that are not rotated."""
    rope_dim: int
    """Those that are. All heads share this part of a key."""
    value_size: int
    rope: Rope | None
    """None: nothing is rotated after all."""
    scale: float
    bias: bool = False
    indexer: Indexer | None = None

    def build(self, parts: Parts, hidden: int) -> Block:
        name, kv_rank, nope_dim, rope_dim = self.name, self.kv_rank, self.nope_dim, self.rope_dim
        own, _ = parts.shard.tensor.heads(self.heads, self.heads)
        heads, size, rank = len(own), nope_dim + rope_dim, self.q_rank
        order = self.rope.order(rope_dim) if self.rope else range(rope_dim)
        angles = self.rope.build(parts, rope_dim) if self.rope else None

        wanted = [*range(kv_rank), *(kv_rank + i for i in order)]
        pieces = [projection(f"{name}.kv_a_proj_with_mqa", kv_rank + rope_dim, hidden, wanted)]
        pieces += [projection(f"{name}.q_a_proj", rank, hidden)] if rank else []
        compress = parts.linear("qkv", *pieces, bias=self.bias)
        kv_norm = Norm(f"{name}.kv_a_layernorm", _EPS).build(parts, kv_rank)
        q_norm = Norm(f"{name}.q_a_layernorm", _EPS).build(parts, rank) if rank else None
        within = [*range(nope_dim), *(nope_dim + i for i in order)]
        wanted = [head * size + i for head in own for i in within]
        stored = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
        queries = parts.linear("q", projection(stored, self.heads * size, rank or hidden, wanted))
        absorb, expand = self._per_head(parts, own)
        columns = elements(own, self.value_size)
        piece = projection(f"{name}.o_proj", hidden, self.heads * self.value_size, None, columns)
        out = parts.linear("out", piece, bias=self.bias, row_parallel=True)

        select = top_k = None
        if self.indexer and rank and self.rope:
            build = partial(self.indexer.build, parts, hidden, rank, self.rope, rope_dim)
            select = parts.shared(self.indexer, build)
            top_k = self.indexer.top_k
        more = {"kind": "mla", "value_size": kv_rank, "top_k": top_k}
        cache = parts.kv_cache(heads, 1, kv_rank + rope_dim, self.scale, **more)
        add_scales(parts, cache, name, range(1), 1)

        def rotate(rows: Rows, x: Tensor) -> Tensor:
            return rows.ops.rope(x, *angles(rows)) if angles else x

        def mix(rows: Rows, x: Tensor) -> Tensor:
            ops, compressed = rows.ops, compress(rows, x)
            kv, k_rope = split(ops, compressed, kv_rank, rope_dim)
            k_rope = rotate(rows, ops.reshape(k_rope, (1, rope_dim)))
            k = ops.concat([ops.reshape(kv_norm(rows, kv), (1, kv_rank)), k_rope])
            ops.write_kv(*cache.scaled(ops, k, k), *cache.place)
            q = x
            if q_norm:
                q = q_norm(rows, ops.narrow(compressed, kv_rank + rope_dim, compressed.shape[1]))
            selected = rows.once(self.indexer, partial(select, rows, x, q)) if select else None
            q, q_rope = split(ops, ops.reshape(queries(rows, q), (heads, size)), nope_dim, rope_dim)
            q = ops.concat([absorb(rows, q), rotate(rows, q_rope)])
            return cache.attend(ops, q, selected=selected)  # [tokens, heads, kv_rank]

        def finish(rows: Rows, x: Tensor) -> Tensor:
            return out(rows, rows.ops.reshape(expand(rows, x), (heads * self.value_size,)))

        return Block(mix, finish)

    def _per_head(self, parts: Parts, own: range) -> tuple[Function, Function]:
        """From queries into the latent's space, and from it to values."""
        import torch

        kv_rank, nope_dim, each = self.kv_rank, self.nope_dim, self.nope_dim + self.value_size
        whole = projection(f"{self.name}.kv_b_proj", self.heads * each, kv_rank)

        def stacked(stride: int, within: range) -> list[int]:
            gap = padding(len(within))
            return [row for h in own for row in (*(h * stride + i for i in within), *gap)]

        keys = replace(
            whole,
            rows=as_range(stacked(kv_rank, range(kv_rank))),
            view=lambda matrix: flatten_transposed(matrix.unflatten(0, (-1, each))[:, :nope_dim]),
            viewed_shape=(self.heads * kv_rank, nope_dim),
        )
        values = replace(whole, rows=stacked(each, range(nope_dim, each)))
        to_latent, to_values = parts.matrix("absorb", keys), parts.matrix("expand", values)
        every = torch.arange(len(own), dtype=torch.int32)[None]
        segments = parts.constant("heads", lambda _: every, wide=True)

        def apply(stack: Matrix, width: int, rows: Rows, x: Tensor) -> Tensor:
            result = rows.ops.segment_linear(x, stack.value, segments.value, padded(width))
            return trim(rows.ops, result, width)

        return partial(apply, to_latent, kv_rank), partial(apply, to_values, self.value_size)
