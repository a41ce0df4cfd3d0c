"""Paged attention through torch's FlexAttention, which Inductor compiles for the device.

The whole cache is one long sequence of keys. Queries are gathered into tiles that each belong to
one sequence, so that a tile's list of key blocks is that sequence's block table.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from engine.plugin import Attention, AttentionSpec, Batch, Device

_TILE = 32  # Queries.


class FlexAttention(Attention):
    def __init__(self, spec: AttentionSpec, device: Device) -> None:
        self.spec = spec
        self._device = device
        self._dtype: torch.dtype = getattr(torch, spec.kv_dtype)
        self.block_size = spec.block_size or 16
        elements = 2 * spec.num_layers * self.block_size * spec.num_kv_heads * spec.head_size
        self.block_bytes = elements * self._dtype.itemsize
        # Never eager: that ignores the block lists, and scores every slot of the cache.
        self._attend = torch.compile(_attend, fullgraph=True, dynamic=False)
        self._cache: list[list[Tensor]] = []

    def allocate(self, num_blocks: int) -> None:
        spec, device = self.spec, self._device.torch_device
        self._num_blocks = num_blocks = max(2, num_blocks)  # torch compiles again for 1.
        shape = 1, spec.num_kv_heads, num_blocks * self.block_size, spec.head_size
        self._cache = []  # The old cache must go before the new one can fit.
        self._cache = [
            [torch.zeros(shape, dtype=self._dtype, device=device) for _ in ("keys", "values")]
            for _ in range(spec.num_layers)
        ]

    def read_blocks(self, blocks: ndarray) -> Tensor:
        index = self._upload(blocks)
        copies = torch.stack([plane[index] for plane in self._by_block()], dim=1)
        return copies.flatten(1).view(torch.uint8).cpu()

    def write_blocks(self, blocks: ndarray, data: Tensor) -> None:
        index, planes = self._upload(blocks), self._by_block()
        copies = data.to(self._device.torch_device).view(self._dtype).chunk(len(planes), dim=1)
        for plane, copy in zip(planes, copies, strict=True):
            plane[index] = copy.unflatten(1, plane.shape[1:])

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        host, block = batch.host, self.block_size
        tokens, seqs = host.counts[:2].tolist()
        self._live = tokens
        if not tokens:
            return
        starts, lens = host.query_starts[: seqs + 1], host.seq_lens[:seqs]
        counts = np.diff(starts)
        tile_counts = -(-counts // _TILE)
        first_tiles = tile_counts.cumsum() - tile_counts
        # At least two of anything whose number varies: torch compiles again for a size of 1.
        tiles = max(2, int(tile_counts.sum()))
        tile_owners = np.resize(np.arange(seqs).repeat(tile_counts), tiles)

        rows = np.arange(tokens) + (first_tiles * _TILE - starts[:-1]).repeat(counts)
        sources, firsts, lasts = np.zeros((3, tiles * _TILE), np.int32)
        sources[rows] = np.arange(tokens)
        own = np.arange(tokens) + (lens - starts[1:]).repeat(counts)
        firsts[rows], lasts[rows] = self._seen(own, lens.repeat(counts))
        first_blocks = firsts[::_TILE] // block
        visible_blocks = lasts.reshape(tiles, _TILE).max(axis=1) // block + 1 - first_blocks
        # A rehearsal repeats one block, and a list cannot be longer than the cache.
        visible_blocks = np.minimum(visible_blocks, self._num_blocks)
        width = visible_blocks.max()
        places = first_blocks[:, None] + np.minimum(np.arange(width), visible_blocks[:, None] - 1)
        listed = host.block_tables[tile_owners[:, None], places]

        # Sequences share only prefixes, so a block has the same place in each that sees it.
        block_starts, live = np.zeros(self._num_blocks, np.int32), tile_counts.sum()
        block_starts[listed[:live]] = places[:live] * block
        # torch wants each list as long as the cache, but reads only its visible part.
        tables = batch.device.block_tables.new_empty(1, 1, tiles, self._num_blocks)
        tables[..., :width] = self._upload(listed)

        self._rows, self._sources = self._upload(rows), self._upload(sources)
        self._layout = (
            self._upload(visible_blocks[None, None]),
            tables,
            self._upload(firsts),
            self._upload(lasts),
            self._upload(block_starts),
        )

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        slots = self.batch.device.slots[: self._live].long()
        keys, values = keys[: self._live].to(self._dtype), values[: self._live].to(self._dtype)
        # A stale value is multiplied by 0, which NaN survives, so only a key may carry one.
        finite = values.isfinite()
        pair = keys.where(finite, torch.nan), values.where(finite, 0)
        for cache, new in zip(self._cache[layer], pair, strict=True):
            cache[0].index_copy_(1, slots, new.transpose(0, 1))

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_zeros(queries.shape)
        if not self._live:
            return out
        tiled = queries.transpose(0, 1)[None].index_select(2, self._sources).to(self._dtype)
        visible_blocks, tables, firsts, lasts, block_starts = self._layout
        keys, values = self._cache[layer]
        varying = (tiled, 2), (visible_blocks, 2), (tables, [2, 3]), (firsts, 0), (lasts, 0)
        for tensor, axes in (*varying, (block_starts, 0), (keys, 2), (values, 2)):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        # It compiles once for each shape of heads, and a process may meet many.
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):
            options = self.block_size, self.spec.scale, self.spec.soft_cap
            result = self._attend(tiled, keys, values, *self._layout, *options)
        out[: self._live] = result[0].transpose(0, 1).index_select(0, self._rows)
        return out

    def _seen(self, own: ndarray, lens: ndarray) -> tuple[ndarray, ndarray]:
        """The first and last position that each token sees, given its own and its sequence's."""
        spec, ahead = self.spec, self.batch.host.lookahead
        first = np.maximum(own + 1 - spec.window, 0) if spec.window else np.zeros_like(own)
        last = lens - 1
        if spec.kind != "encoder":
            last = own if ahead is None else np.minimum(own + ahead[: len(own)], last)
        if spec.chunk:
            start = own - own % spec.chunk
            first, last = np.maximum(first, start), np.minimum(last, start + spec.chunk - 1)
        return first, last

    def _by_block(self) -> list[Tensor]:
        """Every layer's keys and values, each [blocks, kv_heads, block_size, head_size]."""
        planes = (plane[0] for layer in self._cache for plane in layer)
        return [plane.unflatten(1, (-1, self.block_size)).transpose(0, 1) for plane in planes]

    def _upload(self, array: ndarray) -> Tensor:
        tensor = torch.empty(array.shape, dtype=torch.int32, device=self._device.torch_device)
        self._device.upload(array.astype(np.int32), tensor)
        return tensor


def _attend(
    queries: Tensor,  # [1, heads, tiles * _TILE, head_size]
    keys: Tensor,  # [1, kv_heads, slots, head_size]
    values: Tensor,
    visible_blocks: Tensor,  # [1, 1, tiles]
    tables: Tensor,  # [1, 1, tiles, cache blocks]
    firsts: Tensor,  # [tiles * _TILE]: the first position that a query sees
    lasts: Tensor,
    block_starts: Tensor,  # [cache blocks]: the position of a block's first token
    block_size: int,
    scale: float,
    soft_cap: float | None,
) -> Tensor:
    def is_visible(batch: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
        position = block_starts[slot // block_size] + slot % block_size
        return (position >= firsts[row]) & (position <= lasts[row])

    def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
        return soft_cap * torch.tanh(score / soft_cap) if soft_cap else score

    mask = BlockMask.from_kv_blocks(
        visible_blocks,
        tables,
        BLOCK_SIZE=(_TILE, block_size),
        mask_mod=is_visible,
        seq_lengths=(queries.shape[2], keys.shape[2]),
        compute_q_blocks=False,
    )
    result = flex_attention(
        queries,
        keys,
        values,
        score_mod=capped,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options={
            "BLOCK_M": _TILE,
            "BLOCK_N": min(block_size, 64),
            "FORCE_USE_FLEX_ATTENTION": True,
        },
    )
    assert isinstance(result, Tensor)
    return result
