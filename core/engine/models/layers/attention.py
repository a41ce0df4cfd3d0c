"""Self-attention over keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from engine.models.builder.parts import Linear, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import Cache
from engine.models.checkpoint.stored import Stored
from engine.models.layers.block import Block, Function
from engine.models.layers.kv_scales import add_scales
from engine.models.layers.norm import Norm
from engine.models.layers.projection import elements, projection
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
    norms: tuple[Norm | None, Norm | None, Norm | None] = (None, None, None)
    """Of each head's query, key and value, before they are rotated."""
    temperature: tuple[int, float] | None = None
    """(n, s): a query at position p is lengthened by 1 + s * log(1 + (p + 1) // n)."""
    reads: int | None = None
    """The earlier layer whose keys and values it uses, if it has none of its own."""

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
        name, columns = f"{self.name}.{self.out}", elements(own, size)
        stored = projection(name, hidden, self.heads * size, None, columns, self.transposed)
        bias = self.bias if self.out_bias is None else self.out_bias
        out = parts.linear("out", stored, bias=bias, sum=True)
        q_norm, k_norm, v_norm = (norm.build(parts, size) if norm else None for norm in self.norms)
        warm = self._temperature(parts)
        table = self.rope.build(parts, size) if self.rope else None
        index = self.rope.index(parts) if self.rope else ""
        cache, sinks = self._cache(parts, heads, kv_heads), None
        if not cache.source:
            add_scales(parts, cache, self.name, own_kv, self.kv_heads)
        if self.sinks:
            stored = Stored(f"{self.name}.sinks", (self.heads,), own)
            parts.names.add(stored.name)
            if not parts.shard.context.rank:  # Else the sum over the workers would count it again.
                sinks = parts.vector("sinks", stored, wide=True)
            else:
                import torch

                sinks = parts.constant("sinks", lambda _: torch.full((heads,), -1e30), wide=True)

        def mix(rows: Rows, x: Tensor) -> Tensor:
            ops, x = rows.ops, qkv(rows, x)

            def part(first: int, count: int, norm: Function | None) -> Tensor:
                cut = ops.narrow(x, first * size, (first + count) * size)
                cut = ops.reshape(cut, (count, size))
                return norm(rows, cut) if norm else cut

            q = part(0, heads, q_norm)
            if cache.source:
                q = ops.rope(q, rows[index], table.value) if table else q
            else:
                k, v = part(heads, kv_heads, k_norm), part(heads + kv_heads, kv_heads, v_norm)
                k, v = cache.scaled(ops, k, v)
                if table:
                    q = ops.rope_write_kv(q, k, v, rows[index], table.value, *cache.place)
                else:
                    ops.write_kv(k, v, *cache.place)
            mixed = cache.attend(ops, warm(rows, q) if warm else q, sinks.value if sinks else None)
            return ops.reshape(mixed, (heads * size,))

        if cache.source:
            return Block(None, lambda rows, x: out(rows, mix(rows, x)))
        return Block(mix, out)

    def _qkv(self, parts: Parts, hidden: int, own: range, own_kv: range) -> Linear:
        size = self.head_size
        order = self.rope.order(size) if self.rope else range(size)

        def turned(heads: range) -> list[int]:
            return [head * size + element for head in heads for element in order]

        wanted: dict[str, tuple[int, Sequence[int]]] = {"q": (self.heads * size, turned(own))}
        if self.reads is None:
            wanted["k"] = self.kv_heads * size, turned(own_kv)
            wanted["v"] = self.kv_heads * size, elements(own_kv, size)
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
        return parts.linear("qkv", *pieces, bias=self.bias)

    def _cache(self, parts: Parts, heads: int, kv_heads: int) -> Cache:
        if self.reads is not None:
            return parts.reader(parts.caches[self.reads])

        def binding(limit: int | None) -> int | None:
            # One that the context never reaches would only narrow the choice of backends.
            return limit if limit and limit < parts.context else None

        return parts.cache(
            heads,
            kv_heads,
            self.head_size,
            self.scale or self.head_size**-0.5,
            window=binding(self.window),
            chunk=binding(self.chunk),
            soft_cap=self.soft_cap,
            sinks=self.sinks,
        )

    def _temperature(self, parts: Parts) -> Function | None:
        if not self.temperature:
            return None
        import torch

        period, strength = self.temperature

        def make(positions: Tensor) -> Tensor:
            return ((positions + 1) // period)[:, None].log1p() * strength + 1

        table = parts.by_position(self.temperature, 1, make)

        def warm(rows: Rows, q: Tensor) -> Tensor:
            ops = rows.ops
            gains = ops.reshape(ops.take_rows(table.value, rows["positions"]), (1, 1))
            return ops.cast(ops.binary("mul", ops.cast(q, torch.float32), gains), q.dtype)

        return warm
