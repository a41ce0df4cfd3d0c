"""Self-attention over keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING

from engine.models.builder.parts import Constant, Linear, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.layers.across_heads import JointNorm
from engine.models.layers.block import Block, Function
from engine.models.layers.group_indexer import GroupIndexer
from engine.models.layers.kv_scales import add_scales
from engine.models.layers.norm import Norm
from engine.models.layers.projection import elements, projection, trim
from engine.models.layers.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SelfAttention:
    name: str
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    bias: bool = False
    out_bias: bool | None = None
    """None: the same as `bias`."""
    norms: tuple[Norm | JointNorm | None, Norm | JointNorm | None, Norm | None] = (None, None, None)
    """Of each head's query, key and value, before they are rotated."""
    temperature: tuple[int, float, int] | None = None
    """(n, s, k): a query at position p is lengthened by 1 + s * log(1 + (p + k) // n)."""
    shares_kv_of: int | None = None
    """The earlier layer whose keys and values it uses, if it has none of its own."""
    keys_as_values: bool = False
    """The keys' projection gives the values too."""
    value_size: int | None = None
    """If values are shorter than keys. The cache holds them with zeros after."""
    gated: bool = False
    """Each head's query is followed by a gate, whose sigmoid multiplies the head's result."""
    indexer: GroupIndexer | None = None

    # As in `AttentionSpec`.
    scale: float | None = None
    window: int | None = None
    chunk: int | None = None
    soft_cap: float | None = None
    sinks: bool = False

    # How the checkpoint stores it.
    fused: str | None = None
    """The one matrix that holds the queries, keys and values, if there is one."""
    out: str = "o_proj"
    transposed: bool = False

    def build(self, parts: Parts, hidden: int) -> Block:
        size = self.head_size
        own, own_kv = parts.shard.tensor.heads(self.heads, self.kv_heads)
        heads, kv_heads = len(own), len(own_kv)
        qkv = self._qkv(parts, hidden, own, own_kv)
        name, columns = f"{self.name}.{self.out}", elements(own, width := self.value_size or size)
        stored = projection(name, hidden, self.heads * width, None, columns, self.transposed)
        bias = self.bias if self.out_bias is None else self.out_bias
        out = parts.linear("out", stored, bias=bias, row_parallel=True)
        order = self._order
        q_norm, k_norm, v_norm = (
            norm.build(parts, size, within) if norm else None
            for norm, within in zip(self.norms, (order, order, None), strict=True)
        )
        scale_queries = self._temperature(parts)
        rope = self.rope.build(parts, size) if self.rope else None
        cache, sinks = self._cache(parts, own, own_kv), self._sinks(parts, own)
        select = self.indexer.build(parts, hidden) if self.indexer else None

        def mix(rows: Rows, x: Tensor) -> Tensor:
            selected = select(rows, x) if select else None
            ops, x = rows.ops, qkv(rows, x)

            def part(first: int, count: int, norm: Function | None) -> Tensor:
                cut = ops.narrow(x, first * size, (first + count) * size)
                cut = ops.reshape(cut, (count, size))
                return norm(rows, cut) if norm else cut

            q = part(0, heads, q_norm)
            if cache.source:
                q = ops.rope(q, *rope(rows)) if rope else q
            else:
                values = heads if self.keys_as_values else heads + kv_heads
                k, v = part(heads, kv_heads, k_norm), part(values, kv_heads, v_norm)
                k, v = cache.scaled(ops, k, v)
                if rope:
                    q = ops.rope_write_kv(q, k, v, *rope(rows), *cache.place)
                else:
                    ops.write_kv(k, v, *cache.place)
            q = scale_queries(rows, q) if scale_queries else q
            result = cache.attend(ops, q, sinks.value if sinks else None, selected)
            result = ops.reshape(trim(ops, result, width), (heads * width,))
            if not self.gated:
                return result
            gate = ops.narrow(x, x.shape[1] - heads * size, x.shape[1])
            return ops.binary("mul", result, ops.unary("sigmoid", gate))

        if cache.source:  # It writes no state, so it needs no row but its own.
            return Block(None, lambda rows, x: out(rows, mix(rows, x)))
        return Block(mix, out)

    @property
    def _order(self) -> Sequence[int]:
        """Of the elements of a head's query and key, as they are loaded."""
        return self.rope.order(self.head_size) if self.rope else range(self.head_size)

    def _qkv(self, parts: Parts, hidden: int, own: range, own_kv: range) -> Linear:
        size, order = self.head_size, self._order

        def reordered(heads: range) -> list[int]:
            return [head * size + element for head in heads for element in order]

        wanted: dict[str, tuple[int, Sequence[int]]] = {"q": (self.heads * size, reordered(own))}
        if self.shares_kv_of is None:
            wanted["k"] = self.kv_heads * size, reordered(own_kv)
        if self.shares_kv_of is None and not self.keys_as_values:
            width = self.value_size or size
            values = (head * width + i if i < width else -1 for head in own_kv for i in range(size))
            wanted["v"] = self.kv_heads * width, list(values)
        if self.fused:
            (q, q_rows), (k, k_rows), (v, v_rows) = wanted.values()
            rows = chain(q_rows, (q + row for row in k_rows), (q + k + row for row in v_rows))
            name = f"{self.name}.{self.fused}"
            pieces = [projection(name, q + k + v, hidden, rows, transposed=self.transposed)]
        else:
            pieces = [
                projection(f"{self.name}.{part}_proj", outputs, hidden, own_rows)
                for part, (outputs, own_rows) in wanted.items()
            ]
        if self.gated:  # The gates come last.
            q_rows = reordered(range(2 * own.start, 2 * own.stop, 2))
            gates = [(2 * head + 1) * size + element for head in own for element in range(size)]
            both = replace(pieces[0], shape=(2 * self.heads * size, hidden))
            pieces = [replace(both, rows=q_rows), *pieces[1:], replace(both, rows=gates)]
        return parts.linear("qkv", *pieces, bias=self.bias)

    def _cache(self, parts: Parts, own: range, own_kv: range) -> LayerCache:
        if self.shares_kv_of is not None:
            return parts.shared_kv_cache(parts.caches[self.shares_kv_of])

        def binding(limit: int | None) -> int | None:
            # One that the context never reaches would only narrow the choice of backends.
            return limit if limit and limit < parts.context else None

        cache = parts.kv_cache(
            len(own),
            len(own_kv),
            self.head_size,
            self.scale or self.head_size**-0.5,
            window=binding(self.window),
            chunk=binding(self.chunk),
            soft_cap=self.soft_cap,
            sinks=self.sinks,
            top_k=self.indexer.top_k if self.indexer else None,
            selected_group=self.indexer.group if self.indexer else 1,
        )
        add_scales(parts, cache, self.name, own_kv, self.kv_heads)
        return cache

    def _sinks(self, parts: Parts, own: range) -> Constant | None:
        if not self.sinks:
            return None
        import torch

        stored = Stored(f"{self.name}.sinks", (self.heads,), own)
        parts.names.add(stored.name)
        if parts.shard.context.rank:  # The sum over the workers must count a sink only once.
            return parts.constant("sinks", lambda _: torch.full((len(own),), -1e30), wide=True)
        return parts.vector("sinks", stored, wide=True)

    def _temperature(self, parts: Parts) -> Function | None:
        if not self.temperature:
            return None
        import torch

        period, strength, offset = self.temperature

        def make(positions: Tensor) -> Tensor:
            return ((positions + offset) // period)[:, None].log1p() * strength + 1

        table = parts.by_position(self.temperature, 1, make)

        def scale_queries(rows: Rows, q: Tensor) -> Tensor:
            ops = rows.ops
            gains = ops.reshape(ops.take_rows(table.value, rows["positions"]), (1, 1))
            return ops.cast(ops.binary("mul", ops.cast(q, torch.float32), gains), q.dtype)

        return scale_queries
