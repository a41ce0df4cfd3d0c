"""Plain integers and rounded floats, in our panels."""

import pytest
import torch

from engine.plugin import Quantized
from engine_cpu._native import kernel_sets
from engine_cpu.device import CpuDevice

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
@pytest.mark.parametrize(("format", "kind"), [("int4", "Q4_K"), ("int5", "Q5_K")])
def test_rows_that_divide_by_256_are_rounded_to_large_blocks(format, kind, isa):
    torch.manual_seed(0)
    matrix, ops = torch.randn(64, 512) * 0.02, CpuDevice(isa, 1).ops("float32")
    matrix[1], matrix[2, :32], matrix[3, 300] = 0, 0.01, torch.nan
    weight = ops.pack(matrix, format)
    found = weight.unpack()
    assert weight.nbytes == 64 * 2 * {"Q4_K": 144, "Q5_K": 176}[kind]
    assert not found[1].any()
    assert found[3, 256:].isnan().all()
    assert (found[2] - matrix[2]).abs().max() < 0.006
    # On Gaussian weights, llama.cpp's quantisers leave 0.0713 and 0.0361.
    error = (found - matrix)[4:].norm() / matrix[4:].norm()
    assert error < {"Q4_K": 0.0713, "Q5_K": 0.0361}[kind]


def test_int5_refuses_rows_that_end_inside_a_block():
    with pytest.raises(ValueError, match="multiple of 256"):
        CpuDevice("auto", 1).ops("float32").pack(torch.ones(32, 288), "int5")
