"""A cheap attention that picks the groups of tokens which the real one will see."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.layers.block import Function
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection, split
from engine.models.layers.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GroupIndexer:
    """A group's key is the mean of its tokens' keys, at the position of the first. Every worker
    runs it."""

    name: str
    heads: int
    head_size: int
    group: int
    """Tokens."""
    top_k: int
    """Groups."""
    rope: Rope
    norms: tuple[Norm, Norm]
    """Of a head's query, and of a group's key."""

    def build(self, parts: Parts, hidden: int) -> Function:
        """From the block's input to the `selected` of `Ops.attend`."""
        import torch

        heads, size, half = self.heads, self.head_size, self.head_size // 2
        rope = replace(self.rope, rotary_dim=None) if self.rope.rotary_dim == size else self.rope
        order, angles = rope.order(size), rope.build(parts, size)
        wanted = [head * size + element for head in range(heads + 1) for element in order]
        stored = projection(f"{self.name}.index_qk_proj", (heads + 1) * size, hidden, wanted)
        project = parts.linear("indexer", stored)
        q_norm, k_norm = (norm.build(parts, size, order) for norm in self.norms)
        # One convolution gives the mean of the last keys, and the angles of the first of them.
        weights = torch.zeros(self.group, 2 * size)
        weights[:, :size], weights[0, size:] = 1 / self.group, 1
        taps = parts.constant("taps", lambda _: weights, wide=True)
        recent = parts.recurrent_state("conv", (2 * size, self.group - 1))
        more = {"kind": "indexer", "top_k": self.top_k, "compression": self.group}
        cache = parts.kv_cache(heads, 1, size, size**-0.5, **more)

        def select(rows: Rows, x: Tensor) -> Tensor:
            ops, (places, table) = rows.ops, angles(rows)
            q, k = split(ops, project(rows, x), heads * size, size)
            both = ops.concat([ops.cast(k, torch.float32), ops.take_rows(table, places)])
            k, cos, sin = split(
                ops, ops.convolve(both, taps.value, *recent.place), size, half, half
            )
            a, b = split(ops, k_norm(rows, k), half, half)
            first = ops.binary("sub", ops.binary("mul", a, cos), ops.binary("mul", b, sin))
            second = ops.binary("add", ops.binary("mul", b, cos), ops.binary("mul", a, sin))
            k = ops.reshape(ops.cast(ops.concat([first, second]), x.dtype), (1, size))
            ops.write_kv(k, k, *cache.place)
            some = ops.narrow(q, 0, heads)
            q = ops.rope(q_norm(rows, ops.reshape(q, (heads, size))), places, table)
            return ops.select_keys(q, ops.binary("at_least", some, some), *cache.place)  # All ones.

        return select
