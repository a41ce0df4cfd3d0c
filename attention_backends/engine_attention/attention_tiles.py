"""The tiles that our paged attention may use on a GPU, and a step to time them on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.plugin import BatchArrays, page_view
from engine_attention.hardware import Gpu
from engine_attention.paged import PagedAttention

_EXAMPLE_BYTES = 2**26
_EXAMPLE_CONTEXT = 4096


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int = 2
    """Programs for each processor."""
    waves: int = 1
    """Long contexts are split until each program has this many pieces."""
    shortest_split: int = 128
    most_splits: int = 64
    """One program merges them all."""
    registers: int = 0


def width_of(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def short_tiles(
    gpu: Gpu, dtype: torch.dtype, width: int, group: int, decode: bool, invariant: bool
) -> list[Tile]:
    """For sequences with a query or a few. The first is the default."""
    long = long_tiles(gpu, dtype, width, invariant)[0]
    if invariant or long.rows == 16:
        return [replace(long, shortest_split=128, most_splits=64)]
    tile = Tile(16, 64 if width <= 128 else 32, 4, long.stages)
    return [tile, replace(tile, resident=3), replace(tile, resident=4)]


def long_tiles(gpu: Gpu, dtype: torch.dtype, width: int, invariant: bool) -> list[Tile]:
    """For prompts. None spills registers, and the first fits the GPU's shared memory."""
    nvidia = gpu.vendor == "nvidia"
    if dtype == torch.float32 or (nvidia and gpu.capability < (8, 0)):  # No tensor cores.
        return [Tile(16, 16 if width > 64 else 32, 4 if width <= 256 else 8, 1)]
    large = gpu.capability[0] in (9, 10)
    if width > 256:
        return [Tile(16, 32 if large else 16, 8, 2) if nvidia else Tile(16, 16, 4, 1)]
    keys = 64 if width <= 128 else 32
    if nvidia and not large and width == 128:
        keys = 32  # These hold the queries in registers too.
    return [Tile(64 if width <= 128 else 32, keys, 4, 3 if nvidia else 1, 2, 1, 512, 16)]


def example_step(
    cache: PagedAttention, dtype: torch.dtype, seqs: int, queries: int
) -> tuple[BatchArrays[Tensor], Tensor, Tensor, Tensor]:
    """A step's arrays and queries, with keys and values of its own: the cache may have no room."""
    spec, size, device = cache.spec, cache.block_size, cache.device.torch_device
    elements = size * spec.num_kv_heads * spec.head_size
    longest = _EXAMPLE_BYTES * size // (2 * seqs * elements * dtype.itemsize)
    context = queries if spec.kind == "encoder" else max(min(longest, _EXAMPLE_CONTEXT), queries)
    blocks = seqs * -(-context // size)
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def count(stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=device)

    keys, values = (
        page_view(random(blocks, elements).to(cache.kv_dtype), "HND", size, spec.num_kv_heads)
        for _ in range(2)
    )
    zeros = 0 * count(seqs * queries)
    starts, lens, tables = count(seqs + 1) * queries, zeros[:seqs] + context, count(blocks)
    arrays = BatchArrays(zeros[:3], starts, lens, zeros, tables.view(seqs, -1), zeros)
    return arrays, random(seqs * queries, spec.num_heads, spec.head_size), keys, values
