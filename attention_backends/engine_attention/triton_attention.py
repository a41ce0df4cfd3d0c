"""Our own paged attention: how its Triton kernel is launched."""

import math
from dataclasses import dataclass
from functools import cache as once

import torch
import triton
from torch import Tensor

from engine.plugin import Batch, BatchArrays
from engine_attention import overlap
from engine_attention.attention_kernel import attend
from engine_attention.attention_tiles import Tile, example_step, long_tiles, short_tiles, width_of
from engine_attention.paged import PagedAttention
from engine_attention.sparse_attention import find_slots

_LOG2_E = math.log2(math.e)
_ANY = 2**31 - 1


class TritonAttention(PagedAttention):
    """One kernel for any mix of prompts and decodes, compiled with two tile shapes."""

    layout = "HND"  # A head's keys in a block are one run of memory.
    capturable = capturable_mixed = True

    def forward_with(
        self, layer: int, queries: Tensor, sinks: Tensor | None, selected: Tensor | None
    ) -> Tensor:
        slots = None if selected is None else find_slots(self.batch, selected, self.block_size)
        return triton_attend(self, self.batch, layer, queries, sinks, slots)


@dataclass(frozen=True)
class _Call:
    arrays: BatchArrays[Tensor]
    queries: Tensor
    keys: Tensor
    values: Tensor
    sinks: Tensor | None
    slots: Tensor | None
    out: Tensor


def triton_attend(
    cache: PagedAttention,
    batch: Batch,
    layer: int,
    queries: Tensor,
    sinks: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """Attend over pages that are HND, or have one head. `slots` are each token's only keys.

    Sequences whose queries fit one short tile have a launch, and the others have a second.
    """
    spec, bucket = cache.spec, batch.bucket
    call = _Call(batch.device, queries, *cache.pages(layer), sinks, slots, _result(cache, queries))
    group, decode = spec.num_heads // spec.num_kv_heads, bucket.query_len == 1
    shape = cache.gpu, queries.dtype, width_of(spec.value_size or spec.head_size)
    shorts = short_tiles(*shape, group, decode or slots is not None, cache.tuner.invariant)
    longs = long_tiles(*shape, cache.tuner.invariant)
    if slots is not None:
        _launch(cache, call, shorts[0], 1, _ANY)
    elif not decode and shorts[0].rows == longs[0].rows:
        _launch(cache, call, _tuned(cache, call, longs, 1, 1024), 1, _ANY)
    else:
        short = _tuned(cache, call, shorts, min(triton.next_power_of_2(bucket.seqs), 16), 1)
        most = max(short.rows // group, 1)
        _launch(cache, call, short, 1, most)
        if bucket.query_len > most:
            _launch(cache, call, _tuned(cache, call, longs, 1, 1024), most + 1, _ANY)
    return call.out


def _result(cache: PagedAttention, queries: Tensor) -> Tensor:
    spec = cache.spec
    size = (spec.value_size or spec.head_size) + spec.partial
    return queries.new_empty(
        *queries.shape[:2], size, dtype=torch.float32 if spec.partial else None
    )


def _tuned(cache: PagedAttention, call: _Call, tiles: list[Tile], seqs: int, queries: int) -> Tile:
    """The fastest for so many sequences of so many queries. The step itself may be all padding."""
    spec, dtype = cache.spec, call.queries.dtype

    @once
    def example() -> _Call:
        arrays, rows, keys, values = example_step(cache, dtype, seqs, queries)
        return _Call(arrays, rows, keys, values, call.sinks, None, _result(cache, rows))

    sizes = spec.num_heads, spec.num_kv_heads, spec.head_size, spec.value_size, cache.block_size
    masks = spec.kind, spec.window, spec.chunk, spec.soft_cap, spec.partial, cache.tuner.invariant
    key = "attend", dtype, cache.kv_dtype, *sizes, *masks, seqs, queries
    return cache.tuner.choose(key, tiles, lambda tile: _launch(cache, example(), tile, 1, _ANY))


def _launch(cache: PagedAttention, call: _Call, tile: Tile, fewest: int, most: int) -> None:
    spec, arrays, queries = cache.spec, call.arrays, call.queries
    (tokens, heads, head_size), seqs = queries.shape, len(arrays.seq_lens)
    group, size = heads // spec.num_kv_heads, spec.value_size or head_size
    width, invariant = width_of(size), cache.tuner.invariant
    programs = tile.resident * cache.gpu.processors
    shares = max(programs * tile.waves // spec.num_kv_heads, 1)
    room = min(shares * (4 if invariant else 1), (len(cache.counters) - 1) // spec.num_kv_heads)
    parts = spec.num_kv_heads * room * tile.rows * (width + 2)
    # A thread merges 64 floats at a time: from many parts if a tile has few live rows.
    floats = 64 * 32 * tile.warps // width
    merge_rows = min(tile.rows, max(floats // 16, 1) if tile.warps <= 4 else floats // 4)
    attend[(programs,)](
        queries, call.keys, None if cache.keys_only else call.values,
        call.out, queries.new_empty(parts, dtype=torch.float32), cache.counters,
        arrays.query_starts, arrays.seq_lens, arrays.block_tables,
        arrays.lookahead if spec.lookahead else None, call.sinks, call.slots,
        tokens, seqs, fewest, most, shares, tile.shortest_split, tile.most_splits, room,
        arrays.block_tables.stride(0), *queries.stride()[:2],
        spec.scale * _LOG2_E, PAGE_STRIDE=call.keys.stride(0),
        KV_HEADS=spec.num_kv_heads, GROUP=group, PAGE=cache.block_size,
        HEAD=head_size, VALUE=size, WIDTH=width, REST_WIDTH=width_of(head_size - size),
        CAUSAL=spec.kind != "encoder", WINDOW=spec.window or 0, CHUNK=spec.chunk or 0,
        CAP_LOG2=(spec.soft_cap or 0) * _LOG2_E,
        TOP_K=0 if call.slots is None else call.slots.shape[1],
        PARTIAL=int(spec.partial), INVARIANT=invariant,
        SEQS=max(triton.next_power_of_2(seqs), 256), ROWS=tile.rows, KEYS=tile.keys,
        MERGE_ROWS=merge_rows, MERGE_PARTS=min(floats // merge_rows, 16),
        num_warps=tile.warps, num_stages=tile.stages, **overlap.options(cache.gpu),
        **({'maxnreg': tile.registers} if tile.registers else {}),
    )  # fmt: skip
