"""Our own paged attention: how its Triton kernel is launched."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache as once

import torch
import triton
from torch import Tensor

from engine.plugin import Batch, BatchArrays
from engine_attention import overlap
from engine_attention.attention_kernel import attend
from engine_attention.attention_tiles import Tile, example_step, tiles_for, width_of
from engine_attention.attention_units import PIECES
from engine_attention.paged import PagedAttention
from engine_attention.sparse_attention import find_slots

_LOG2_E = math.log2(math.e)
_ANY = 2**31 - 1


class TritonAttention(PagedAttention):
    """One kernel for any mix of prompts and decodes, compiled with up to three tiles."""

    layout = "HND"  # A head's keys in a block are one run of memory.
    capturable = capturable_mixed = True

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        layout = self.block_size, self.spec.compression, self.spec.selected_group
        slots = None if selected is None else find_slots(self.batch, selected, *layout)
        return triton_attend(self, self.batch, layer, queries, sinks, slots)

    def forward_with_bias(self, layer: int, queries: Tensor, bias: Tensor) -> Tensor:
        return triton_attend(self, self.batch, layer, queries, bias=bias.contiguous())


@dataclass(frozen=True)
class _Call:
    arrays: BatchArrays[Tensor]
    queries: Tensor
    keys: Tensor
    values: Tensor
    sinks: Tensor | None
    slots: Tensor | None
    out: Tensor
    bias: Tensor | None


def triton_attend(
    cache: PagedAttention,
    batch: Batch,
    layer: int,
    queries: Tensor,
    sinks: Tensor | None = None,
    slots: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attend over pages that are HND, or have one head. `slots` are each token's only keys.

    It is one launch, or two where prompts have a tile that would be too tall for the decodes.
    """
    spec, bucket = cache.spec, batch.bucket
    out = _result(cache, queries)
    call = _Call(batch.device, queries, *cache.pages(layer), sinks, slots, out, bias)
    group, row = spec.num_heads // spec.num_kv_heads, spec.num_heads * spec.head_size
    tiles = tiles_for(cache.gpu, queries.dtype, spec, cache.tuner.invariant)
    few = max(tiles.general.rows // group, 1)
    prompt = min(max(2**23 // row, 128), 2048)  # Tokens to time a tile on.
    if slots is not None:
        _launch(cache, call, tiles.decode[0])
    elif bucket.query_len == 1:
        _launch(cache, call, _tuned(cache, call, tiles.decode, 1 if bucket.seqs < 4 else 16, 1))
    elif bucket.query_len <= few:
        _launch(cache, call, tiles.general)
    else:
        tile = _tuned(cache, call, tiles.prompt, 1, prompt)
        apart = tile.rows > max(tiles.general.rows, group)
        if apart:
            _launch(cache, call, tiles.general, most=few)
        _launch(cache, call, tile, fewest=few + 1 if apart else 1)
    return call.out


def _result(cache: PagedAttention, queries: Tensor) -> Tensor:
    spec = cache.spec
    size = (spec.value_size or spec.head_size) + spec.partial
    return queries.new_empty(
        *queries.shape[:2], size, dtype=torch.float32 if spec.partial else None
    )


def _tuned(
    cache: PagedAttention, call: _Call, tiles: Sequence[Tile], seqs: int, queries: int
) -> Tile:
    """The fastest for so many sequences of so many queries. The step itself may be all padding."""
    spec, dtype, building = cache.spec, call.queries.dtype, threading.Lock()

    @once
    def example() -> _Call:
        arrays, rows, keys, values = example_step(cache, dtype, seqs, queries)
        return _Call(arrays, rows, keys, values, call.sinks, None, _result(cache, rows), call.bias)

    def launch(tile: Tile) -> None:
        with building:
            step = example()
        _launch(cache, step, tile)

    sizes = spec.num_heads, spec.num_kv_heads, spec.head_size, spec.value_size, cache.block_size
    masks = spec.kind, spec.window, spec.chunk, spec.soft_cap, spec.partial, cache.tuner.invariant
    key = "attend", dtype, cache.kv_dtype, *sizes, *masks, spec.compression, seqs, queries
    return cache.tuner.choose(key, tiles, launch)


def _launch(
    cache: PagedAttention, call: _Call, tile: Tile, fewest: int = 1, most: int = _ANY
) -> None:
    """For the sequences that have so many queries."""
    spec, arrays, queries = cache.spec, call.arrays, call.queries
    (tokens, heads, head_size), seqs = queries.shape, len(arrays.seq_lens)
    group, size = heads // spec.num_kv_heads, spec.value_size or head_size
    width, invariant = width_of(size), cache.tuner.invariant
    programs = tile.resident * cache.gpu.processors
    shares = max(programs // spec.num_kv_heads, 1)
    room = min(shares * PIECES.value, (len(cache.counters) - 1) // spec.num_kv_heads)
    parts = spec.num_kv_heads * room * tile.rows * (width + 2)
    # A thread merges 64 floats at a time: from more parts where a tile has few live rows.
    at_once = 64 * 32 * tile.warps // width
    merge_rows = min(tile.rows, at_once // 4)
    if tile.rows == 16:
        merge_rows = min(merge_rows, max(triton.next_power_of_2(group), at_once // 16))
    options = overlap.options(cache.gpu)
    if cache.gpu.vendor == "nvidia":  # Left to itself, ptxas spills to make room for more programs.
        options["maxnreg"] = 168 if tile.resident > 2 else 255
    attend[(programs,)](
        queries, call.keys, None if cache.keys_only else call.values,
        call.out, queries.new_empty(parts, dtype=torch.float32), cache.counters,
        arrays.query_starts, arrays.seq_lens, arrays.block_tables,
        arrays.lookahead if spec.lookahead else None, call.sinks, call.slots, call.bias,
        tokens, seqs, fewest, most, shares, room,
        arrays.block_tables.stride(0), *queries.stride()[:2],
        spec.scale * _LOG2_E, PAGE_STRIDE=call.keys.stride(0),
        KV_HEADS=spec.num_kv_heads, GROUP=group, PAGE=cache.block_keys,
        HEAD=head_size, VALUE=size, WIDTH=width, REST_WIDTH=width_of(head_size - size),
        CAUSAL=spec.kind != "encoder", WINDOW=spec.window or 0, CHUNK=spec.chunk or 0,
        CAP_LOG2=(spec.soft_cap or 0) * _LOG2_E, BIAS_REACH=spec.bias_reach or 0,
        TOP_K=0 if call.slots is None else call.slots.shape[1],
        PARTIAL=int(spec.partial), INVARIANT=invariant,
        COMPRESSION=spec.compression if call.slots is None else 1,
        SEQS=max(triton.next_power_of_2(seqs), 256), ROWS=tile.rows, KEYS=tile.keys,
        MERGE_ROWS=merge_rows, MERGE_PARTS=min(at_once // merge_rows, 12),
        num_warps=tile.warps, num_stages=tile.stages, **options,
    )  # fmt: skip
