"""Paged attention with static shapes. Lengths are data, so one program serves every context."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from numpy import ndarray
from torch import Tensor

from engine.plugin import Attention, AttentionSpec, Batch
from engine_xla.arrays import to_jax, to_torch
from engine_xla.eager import eager
from engine_xla.lowering import contract

_SPAN = 128  # Tokens of context in one turn of the loop.


class Cache(NamedTuple):
    """One layer's keys and values, [blocks, block_size, kv_heads, head_size], as raw bits.

    XLA's CPU backend would widen a whole bfloat16 array in order to scatter into it.
    """

    keys: Array
    values: Array


class Layout(NamedTuple):
    """The arrays of `BatchArrays` that the kernels read."""

    query_starts: Array
    seq_lens: Array
    slots: Array
    block_tables: Array


class XlaAttention(Attention):
    capturable = True

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.block_size = spec.block_size or 32
        self._bits = _bits_of(jnp.dtype(spec.dtype))
        token_bytes = 2 * spec.num_kv_heads * spec.head_size * self._bits.itemsize
        self.block_bytes = spec.num_layers * self.block_size * token_bytes
        self.caches: list[Cache] = []  # Donated to every step, and replaced by what it returns.

    def allocate(self, num_blocks: int) -> None:
        shape = (num_blocks, self.block_size, self.spec.num_kv_heads, self.spec.head_size)
        self.caches = []
        for _ in range(self.spec.num_layers):
            self.caches.append(Cache(jnp.zeros(shape, self._bits), jnp.zeros(shape, self._bits)))

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        self.layout = Layout(*(to_jax(getattr(batch.device, name)) for name in Layout._fields))

    def read_blocks(self, blocks: ndarray) -> Tensor:
        halves = [np.asarray(pages[blocks]) for cache in self.caches for pages in cache]
        return torch.from_numpy(np.stack(halves, axis=1).reshape(len(blocks), -1).view(np.uint8))

    def write_blocks(self, blocks: ndarray, data: Tensor) -> None:
        shape = len(blocks), len(self.caches), 2, *self.caches[0].keys.shape[1:]
        layers = data.contiguous().numpy().view(self._bits).reshape(shape).swapaxes(0, 1)
        compiled = eager(restore, donate="cache")
        self.caches = [compiled(c, blocks, new) for c, new in zip(self.caches, layers, strict=True)]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.store(layer, to_jax(keys), to_jax(values))

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        return to_torch(self.attend(layer, to_jax(queries)))

    def store(self, layer: int, keys: Array, values: Array) -> None:
        compiled = eager(write, donate="cache")
        self.caches[layer] = compiled(self.caches[layer], self.layout.slots, keys, values)

    def attend(self, layer: int, queries: Array) -> Array:
        static = self.spec, self.batch.bucket.query_len
        compiled = eager(attend, "spec", "query_len")
        result: Array = compiled(self.caches[layer], self.layout, queries, *static)
        return result


def write(cache: Cache, slots: Array, keys: Array, values: Array) -> Cache:
    num_blocks, block_size = cache.keys.shape[:2]
    # A negative index would wrap round. One past the end is dropped.
    blocks = jnp.where(slots < 0, num_blocks, slots // block_size)

    def store(pages: Array, rows: Array) -> Array:
        return pages.at[blocks, slots % block_size].set(rows.view(pages.dtype), mode="drop")

    return Cache(store(cache.keys, keys), store(cache.values, values))


def restore(cache: Cache, blocks: Array, halves: Array) -> Cache:
    return Cache(*(pages.at[blocks].set(halves[:, half]) for half, pages in enumerate(cache)))


def attend(
    cache: Cache, layout: Layout, queries: Array, spec: AttentionSpec, query_len: int
) -> Array:
    """An online softmax over spans of context, up to the longest live sequence.

    Axes: s sequence, q query, t context token, k KV head, g head within its group, d head size.
    """
    tokens, _, head_size = queries.shape
    _, block_size, kv_heads, _ = cache.keys.shape
    starts, ends, lengths = layout.query_starts[:-1], layout.query_starts[1:], layout.seq_lens
    seqs, span_blocks = len(lengths), max(1, _SPAN // block_size)
    span = span_blocks * block_size

    rows = starts[:, None] + jnp.arange(query_len)  # [s, q]
    positions = rows + (lengths - ends)[:, None]
    if spec.kind == "encoder":  # Every query sees what the last one does.
        positions = lengths[:, None] - 1
    grouped = queries.at[rows].get(mode="clip").reshape(seqs, query_len, kv_heads, -1, head_size)

    def fold(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        columns = index * span_blocks + jnp.arange(span_blocks)
        blocks = layout.block_tables.at[:, columns].get(mode="clip")
        context = index * span + jnp.arange(span)
        written = (context < lengths[:, None])[:, :, None, None]  # The rest may hold NaN.
        keys, values = (
            jnp.where(written, pages[blocks].reshape(seqs, span, kv_heads, head_size), 0).view(
                queries.dtype
            )
            for pages in cache
        )
        scores = contract("sqkgd,stkd->skgqt", grouped, keys) * spec.scale
        scores = jnp.where((context <= positions[:, :, None])[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        update = contract("skgqt,stkd->skgqd", weights.astype(values.dtype), values)
        return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), mixed * decay + update

    shape = (seqs, kv_heads, grouped.shape[3], query_len)
    empty = jnp.full((*shape, 1), -jnp.inf), jnp.zeros((*shape, 1)), jnp.zeros((*shape, head_size))
    _, total, mixed = jax.lax.fori_loop(0, -(-lengths.max() // span), fold, empty)

    results = (mixed / total).transpose(0, 3, 1, 2, 4).reshape(seqs, query_len, -1, head_size)
    targets = jnp.where(rows < ends[:, None], rows, tokens)
    return jnp.zeros_like(queries).at[targets].set(results.astype(queries.dtype), mode="drop")


def _bits_of(dtype: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(f"uint{8 * dtype.itemsize}")
