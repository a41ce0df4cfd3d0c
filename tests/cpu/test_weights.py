"""A checkpoint's own numbers, in our panels."""

import pytest
import torch

from engine.plugin import Blocks, Quantized
from engine_cpu._native import kernel_sets
from engine_cpu.device import CpuDevice
from tests.support.gguf_files import random_k_blocks

OUTPUTS, GROUPS = 75, 3


def stored(bits, zeros, levels=None):
    """Scales of both signs, down to float16's subnormals. `zeros` is a range to draw from."""
    torch.manual_seed(0)
    values = torch.randint(*levels or (0, 2**bits), (OUTPUTS, 32 * GROUPS), dtype=torch.uint8)
    scales = torch.randn(OUTPUTS, GROUPS) * torch.logspace(-6, -1, OUTPUTS)[:, None]
    zeros = torch.randint(*zeros, scales.shape).float()
    return Quantized(bits, values, scales.half().float(), zeros)


@pytest.mark.parametrize("isa", [kernels.name for kernels in kernel_sets()])
@pytest.mark.parametrize(
    ("matrix", "format"),
    [
        (stored(8, (128, 129)), "int8"),  # Q8_0, and symmetric GPTQ, which reaches -128
        (stored(8, (110, 140), (20, 230)), "int8"),
        (stored(4, (8, 9)), "int4"),  # Q4_0
        (stored(4, (0, 17)), "int4"),  # GPTQ and AWQ
        (stored(4, (-30, 40)), "int8"),
    ],
)
def test_they_are_held_exactly_and_multiply_alike_at_any_row_count(matrix, format, isa):
    ops = CpuDevice(isa, 1).ops("float32")
    weight, x = ops.pack_quantized(matrix), torch.randn(40, 32 * GROUPS)
    assert weight.format == format
    assert torch.equal(weight.unpack(), matrix.unpack())
    got, expected = ops.linear(x, weight), x @ matrix.unpack().T
    assert ((got - expected).norm(dim=0) / expected.norm(dim=0)).max() < 0.02
    assert torch.equal(got[:2], ops.linear(x[:2], weight))


@pytest.mark.parametrize("isa", [kernels.name for kernels in kernel_sets()])
@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_integers_saturate_no_sum(bits, isa):
    torch.manual_seed(0)
    values = torch.full((32, 32), 2**bits - 1, dtype=torch.uint8)
    matrix = Quantized(bits, values, torch.ones(32, 1), torch.full((32, 1), 2.0 ** (bits - 1)))
    ops = CpuDevice(isa, 1).ops("float32")
    x = torch.cat([torch.ones(1, 32), 1 + torch.rand(19, 32) / 8])
    x[1::2] *= -1
    got = ops.linear(x, ops.pack_quantized(matrix))
    torch.testing.assert_close(got, x @ matrix.unpack().T, rtol=0.01, atol=0)


@pytest.mark.parametrize("isa", [kernels.name for kernels in kernel_sets()])
def test_float16_keeps_every_value_and_rounds_others_as_torch_does(isa):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    ties = (every + every.roll(1)) / 2
    beside = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    values = torch.cat([every, ties, *beside, every * 1.0003, every * 3e5]).view(-1, 64)
    found = CpuDevice(isa, 1).ops("float16").pack(values, "float16").unpack()
    torch.testing.assert_close(found, values.half().float(), rtol=0, atol=0, equal_nan=True)


def test_what_would_lose_a_bit_is_declined():
    ops, good = CpuDevice("auto", 1).ops("float32"), stored(4, (8, 9))
    for bad in (
        stored(8, (100, 101)),
        Quantized(4, good.values, good.scales * (1 + 2**-15), good.zeros),
        Quantized(4, good.values, good.scales, good.zeros + 0.01),
        Quantized(4, good.values, good.scales, good.zeros * torch.nan),
    ):
        assert ops.pack_quantized(bad) is None


@pytest.mark.parametrize("isa", [kernels.name for kernels in kernel_sets()])
@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_are_held_as_gguf_reads_them_and_multiply_alike_at_any_row_count(kind, isa):
    torch.manual_seed(0)
    data = torch.from_numpy(random_k_blocks(kind, OUTPUTS, 512))
    data[:8, 4:140] = 255  # With the first row of x, the largest sums.
    matrix, ops = Blocks(kind, (OUTPUTS, 512), data), CpuDevice(isa, 1).ops("float32")
    weight, values = ops.pack_blocks(matrix), matrix.unpack()
    assert torch.equal(weight.unpack(), values)
    assert weight.nbytes <= 96 * 512
    # Whole numbers up to 127, never side by side, are not changed by being quantised.
    x = torch.randint(-127, 128, (40, 512)).float()
    x[0], x[:, ::32], x[:, 1::2] = 127, 127, 0
    x[20:] = x[20:].roll(1, 1)
    got = ops.linear(x, weight)
    assert (got - x @ values.T).abs().max() < 1e-5 * (x.abs() @ values.abs().T).max()
    for rows in (1, 2, 3, 7):
        assert torch.equal(got[:rows], ops.linear(x[:rows], weight))
