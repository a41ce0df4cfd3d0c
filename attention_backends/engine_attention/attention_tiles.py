"""The tiles that our paged attention may use on a GPU, and a step to time them on."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from engine.plugin import AttentionSpec, BatchArrays, page_view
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


def width_of(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Tiles:
    """The first of a list is the default, which fits the GPU. The others are worth timing."""

    general: Tile
    """Fast enough for a decode and for a prompt, so a step may need no other."""
    decode: tuple[Tile, ...]
    prompt: tuple[Tile, ...]


@cache
def tiles_for(gpu: Gpu, dtype: torch.dtype, spec: AttentionSpec, invariant: bool) -> Tiles:
    """If `invariant`, there is one: a tile fixes the order of its sums."""
    group, width = spec.num_heads // spec.num_kv_heads, width_of(spec.value_size or spec.head_size)
    nvidia, hopper = gpu.vendor == "nvidia", gpu.capability[0] == 9
    large = gpu.capability[0] in (9, 10)
    stages, keys = 3 if nvidia else 1, 64 if width <= 128 else 32
    if dtype == torch.float32 or (nvidia and gpu.capability < (8, 0)):  # No tensor cores.
        general = Tile(16, 16 if width > 64 else 32, 4 if width <= 256 else 8, 1)
        return Tiles(general, (general,), (general,))
    if width > 256:
        general = Tile(16, 32 if large else 16, 8, 2) if nvidia else Tile(16, 16, 4, 1)
    elif width > 128:
        general = Tile(32, keys, 4, stages)
    else:  # With more keys, NVIDIA's GPUs would run out of registers.
        general = Tile(64, 32 if nvidia and width == 128 else keys, 4, stages)
    if invariant:
        # The sum over earlier spans takes registers too.
        fewer = replace(general, keys=min(general.keys, 32))
        only = Tile(128, 64, 8, 3, 1) if hopper and width <= 128 else fewer
        return Tiles(only, (only,), (only,))

    wider: list[Tile] = []
    if hopper and width <= 128:
        wider = [Tile(128, 64, 8, 3, 1), Tile(128, 128, 8, 3, 1)]
    elif hopper and width == 256:
        wider = [Tile(128, 32, 8, 3, 1)]
    elif hopper:
        wider = [Tile(32, 32, 8, 2, 1), Tile(64, 32, 8, 2, 1)]
    prompt = *wider, general, replace(general, resident=1)
    if nvidia and not hopper and width <= 128:
        prompt = *prompt, Tile(128, 64, 8, 3, 1)
    if width > 256:
        return Tiles(general, prompt if group > 16 else prompt[-2:], prompt)
    narrow = [Tile(16, keys, 4, stages, resident) for resident in (2, 3, 1)]
    return Tiles(general, (general, *narrow) if group > 16 else (*narrow, general), prompt)


def example_step(
    paged: PagedAttention, dtype: torch.dtype, seqs: int, queries: int
) -> tuple[BatchArrays[Tensor], Tensor, Tensor, Tensor]:
    """A step's arrays and queries, with keys and values of its own: the cache may have no room."""
    spec, size, device = paged.spec, paged.block_size, paged.device.torch_device
    keys_each = paged.block_keys
    elements = keys_each * spec.num_kv_heads * spec.head_size
    longest = _EXAMPLE_BYTES * size // (2 * seqs * elements * dtype.itemsize)
    context = queries if spec.kind == "encoder" else max(min(longest, _EXAMPLE_CONTEXT), queries)
    blocks = seqs * -(-context // size)
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def count(stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=device)

    keys, values = (
        page_view(random(blocks, elements).to(paged.kv_dtype), "HND", keys_each, spec.num_kv_heads)
        for _ in range(2)
    )
    zeros = 0 * count(seqs * queries)
    starts, lens, tables = count(seqs + 1) * queries, zeros[:seqs] + context, count(blocks)
    arrays = BatchArrays(zeros[:3], starts, lens, zeros, tables.view(seqs, -1), zeros)
    return arrays, random(seqs * queries, spec.num_heads, spec.head_size), keys, values
