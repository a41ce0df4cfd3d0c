"""Each kind and feature of the native attention, against the reference backend and itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.plugin import AttentionSpec, Batch, BatchArrays, Bucket
from engine_attention.reference import ReferenceBackend
from engine_cpu._native import kernel_sets
from engine_cpu.backend import CpuBackend
from engine_cpu.device import CpuDevice

SETS = [kernels.name for kernels in kernel_sets()]
LENGTHS = 600, 45  # The first crosses two spans.
BASE = AttentionSpec(2, 6, 2, 40, 0.2, "float32", "float32", block_size=32)
MLA = replace(BASE, kind="mla", num_kv_heads=1, head_size=88, value_size=72)
SPECS = {
    "window": replace(BASE, window=70),
    "long window": replace(BASE, window=301, sinks=True, soft_cap=1.5),
    "chunk": replace(BASE, chunk=100, head_size=33),
    "lookahead": replace(BASE, lookahead=True, window=90),
    "encoder": replace(BASE, kind="encoder", num_kv_heads=6, head_size=32),
    "encoder window": replace(BASE, kind="encoder", window=65),
    "encoder bias": replace(BASE, kind="encoder", bias_reach=128),
    "partial": replace(BASE, partial=True),
    "partial window": replace(BASE, partial=True, window=20),
    "mla": MLA,
    "sparse": replace(MLA, top_k=270, num_heads=3),
    "sparse, many heads": replace(MLA, top_k=9, num_heads=52, head_size=24, value_size=16),
    "groups": replace(BASE, top_k=70, selected_group=4),
    "groups of two": replace(BASE, top_k=5, selected_group=2, head_size=33),
    "indexer": replace(BASE, kind="indexer", num_kv_heads=1, num_heads=9, top_k=50),
    "compressed": replace(MLA, compression=2, block_size=6, partial=True),
    "compressed, sparse": replace(MLA, compression=4, block_size=128, top_k=40),
    "compressed indexer": replace(BASE, kind="indexer", num_kv_heads=1, top_k=50, compression=4),
    "compressor": replace(BASE, kind="compressor", num_heads=2, window=50),
    "conv": replace(BASE, kind="conv", num_heads=1, num_kv_heads=1, head_size=333, state_size=3),
    "ssm": replace(BASE, kind="ssm", head_size=19, state_size=7, block_size=50),
    "delta": replace(BASE, kind="delta", head_size=83, state_size=21, block_size=50),
    "delta by column": replace(BASE, kind="delta", num_kv_heads=6, head_size=64, state_size=20),
}
IMAGE = 12  # With a lookahead, tokens see to the end of their run of this many.


def inputs(spec, length):
    """One sequence's arguments, with a row for each token. All are exact in bfloat16."""
    random = torch.Generator().manual_seed(length)

    def normal(*shape):
        return torch.randn(length, *shape, generator=random).bfloat16().float()

    heads, kv_heads, size = spec.num_heads, spec.num_kv_heads, spec.head_size
    if spec.kind == "conv":
        return [normal(size)]
    if spec.kind == "ssm":
        b_and_c = (normal(kv_heads, spec.state_size) for _ in range(2))
        return [normal(heads, size), normal(heads).sigmoid(), *b_and_c]
    if spec.kind == "delta":
        q_and_k = (normal(kv_heads, spec.state_size) for _ in range(2))
        logs = -(normal(heads, spec.state_size if heads == kv_heads else 1) ** 6) / 8  # Up to -500.
        return [*q_and_k, 8 * normal(heads, size), logs, normal(heads).sigmoid()]
    qkv = [normal(heads, size), normal(kv_heads, size), normal(kv_heads, size)]
    if spec.kind == "compressor":
        return qkv[1:]
    if spec.kind == "indexer":  # Small whole numbers: scores are exact, and many are equal.
        return [each.round() for each in (*qkv, normal(heads))]
    if not spec.top_k:
        return qkv
    seen = torch.arange(1, length + 1)[:, None] // (spec.compression * spec.selected_group)
    future = torch.arange(length) >= seen
    ranks = torch.rand(length, length, generator=random) + future
    chosen = torch.full((length, spec.top_k), -1)
    chosen[:, :length] = ranks.argsort()[:, : spec.top_k].sort().values
    return [*qkv, chosen.where(chosen < seen, -1).int()]


def compute(attention, arguments):
    spec, constants = attention.spec, torch.linspace(-2, 3, 4 * attention.spec.head_size)
    if spec.kind == "conv":
        return attention.convolve(1, *arguments, constants.view(4, -1))
    if spec.kind == "ssm":
        return attention.scan(1, *arguments)
    if spec.kind == "delta":
        return attention.delta_rule(1, *arguments)
    if spec.kind == "compressor":
        return attention.compress(1, *arguments)
    queries, keys, values, *more = arguments
    attention.write(1, keys, keys if spec.kind in ("mla", "indexer") else values)
    if spec.kind == "indexer":
        return attention.select(1, queries, *more)
    if spec.bias_reach:
        bias = torch.arange(spec.num_heads * (2 * spec.bias_reach + 1)).view(spec.num_heads, -1)
        return attention.forward_with_bias(1, queries, 2 * bias.sin())
    sinks = constants[-spec.num_heads :] if spec.sinks else None
    return attention.forward(1, queries, sinks, more[0] if more else None)


def run(backend, spec, chunk, isa="auto", threads=1, lengths=LENGTHS):
    """Feed the sequences side by side. Returns the results for the first."""
    device = CpuDevice(isa, threads)
    attention, size = backend.create(spec, device), spec.block_size
    width = -(-max(lengths) // size)
    tables = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width) + 1
    # Other groups' bytes lie between the blocks, and every byte begins as part of a NaN.
    stride = -(-attention.block_bytes // 256) * 256 + 256
    pages = torch.full((tables.size + 1, stride), 255, dtype=torch.uint8)
    attention.share(pages[:, : attention.block_bytes])
    if spec.partial and spec.compression == 1:
        tables[:, ::3] = -1
    data, results = [inputs(spec, length) for length in lengths], []
    for begin in range(0, lengths[0], chunk):
        live = [seq for seq, length in enumerate(lengths) if length > begin]
        positions = [np.arange(begin, min(begin + chunk, lengths[seq])) for seq in live]
        if spec.window or spec.chunk:
            seen = begin + 1 - spec.window if spec.window else begin - begin % spec.chunk
            tables[:, : max(seen, 0) // size] = 0
        slots = [
            tables[seq, at // size] * size + at % size
            for seq, at in zip(live, positions, strict=True)
        ]
        starts = np.cumsum([0, *map(len, positions)])
        arrays = [[starts[-1], len(live), 0], starts, [at[-1] + 1 for at in positions]]
        arrays += [np.concatenate(slots).clip(min=-1), tables[live]]
        if spec.lookahead:
            arrays.append(
                np.concatenate([np.minimum(~at % IMAGE, at[-1] - at) for at in positions])
            )
        host = [np.array(each, np.int32) for each in arrays]
        bucket = Bucket(starts[-1], len(live), 1, chunk, lengths[0])
        attention.prepare(
            Batch(bucket, BatchArrays(*map(torch.from_numpy, host)), BatchArrays(*host))
        )
        pieces = ([each[begin : begin + chunk] for each in data[seq]] for seq in live)
        results.append(
            compute(attention, [*map(torch.cat, zip(*pieces, strict=True))])[: starts[1]]
        )
    device.close()
    assert (pages[:, attention.block_bytes :] == 255).all()
    return torch.cat(results)


def check(name, dtype, isa, kv_dtype=None):
    spec = replace(SPECS[name], dtype=dtype, kv_dtype=kv_dtype or dtype)
    spec = replace(spec, scale=0.25) if spec.kind == "indexer" else spec
    large, small = (600, 600) if spec.kind == "encoder" else (240, IMAGE if spec.lookahead else 7)
    got = run(CpuBackend(), spec, large, isa)
    tolerance = 0.02 if dtype == "bfloat16" and not spec.recurrent else 2e-5
    expected = run(ReferenceBackend(), spec, large, lengths=LENGTHS[:1])
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert torch.equal(got, run(CpuBackend(), spec, small, isa, 3, LENGTHS[:1]))


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(x, marks=pytest.mark.slow) for x in ("float32", "float16"))],
)
@pytest.mark.parametrize("name", SPECS)
def test_it_matches_the_reference_with_the_same_bits_however_the_work_is_cut(name, dtype):
    check(name, dtype, SETS[0])


@pytest.mark.slow
@pytest.mark.parametrize("isa", SETS[1:])
def test_so_does_each_lesser_set(isa):
    for name in SPECS:
        check(name, "bfloat16", isa)
        check(name, "float16", isa)
    check("mla", "float32", isa)


@pytest.mark.parametrize("name", ["long window", "chunk", "sparse", "groups", "compressed"])
def test_so_does_an_fp8_cache(name):
    check(name, "bfloat16", SETS[0], "fp8")


@pytest.mark.parametrize("isa", SETS)
def test_fp8_rounds_every_bfloat16_as_torch_does(isa):
    """A lone token's result is its value."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().view(1, 64, 1024)
    spec = replace(BASE, num_heads=64, num_kv_heads=64, head_size=1024, kv_dtype="fp8")
    attention = CpuBackend().create(spec, CpuDevice(isa, 1))
    attention.allocate(1)
    host = [np.array(each, np.int32) for each in ([1, 1, 0], [0, 1], [1], [0], [[0]])]
    attention.prepare(Batch(None, BatchArrays(*map(torch.from_numpy, host)), BatchArrays(*host)))
    zeros, expected = torch.zeros_like(every), every.clamp(-448, 448).to(torch.float8_e4m3fn)
    got = compute(attention, [zeros, zeros, every])
    torch.testing.assert_close(got, expected.float(), rtol=0, atol=0, equal_nan=True)


def test_a_latent_is_stored_once():
    spec = replace(MLA, num_layers=1, head_size=576, value_size=512, kv_dtype="bfloat16")
    attention = CpuBackend().create(spec, CpuDevice("auto", 1))
    assert attention.block_bytes == attention.block_size * 576 * 2
    got, expected = (
        run(each, replace(spec, num_layers=2, scale=0.05), 40, lengths=[70])
        for each in (CpuBackend(), ReferenceBackend())
    )
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02)


def test_blocks_that_were_read_can_be_written_elsewhere():
    attention = CpuBackend().create(BASE, CpuDevice("auto", 1))
    attention.allocate(4)
    before = attention.memory.random_().clone()
    attention.write_blocks(np.array([0, 1]), attention.read_blocks(np.array([3, 2])))
    assert torch.equal(attention.memory, before[[3, 2, 2, 3]])
