import pytest
import torch

from engine.plugin import Quantized
from engine_triton import layouts
from engine_triton.quantize import quantize, repack

CPU = torch.device("cpu")
every_format = pytest.mark.parametrize("format", ["int8", "int4"])


def random(*shape):
    return 0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def squared_error(matrix, format):
    return (quantize(matrix, format, CPU).unpack() - matrix).square().sum()


@pytest.mark.parametrize(
    ("bits", "most", "zero", "scale", "kept"),
    [
        (8, 255, 128, 0.01, True),  # Q8_0
        (4, 15, 8, -0.01, True),  # Q4_0
        (4, 15, 15, 0.01, True),  # GPTQ and AWQ
        (8, 254, 127, 0.01, True),
        (8, 255, 127, 0.01, False),
        (4, 15, 16, 0.01, False),
        (4, 15, 7.3, 0.01, False),
        (4, 15, 8, 1e-9, False),
    ],
)
def test_a_checkpoints_integers_are_kept_exactly_or_not_at_all(bits, most, zero, scale, kept):
    values = (torch.arange(5 * 64).view(5, 64) % (most + 1)).to(torch.uint8)
    scales = torch.linspace(1, 2, 10).view(5, 2) * scale
    scales = scales if scale == 1e-9 else scales.half().float()
    matrix = Quantized(bits, values, scales, torch.full((5, 2), float(zero)))
    weight = repack(matrix, CPU)
    assert torch.equal(weight.unpack(), matrix.unpack()) if kept else weight is None


def test_int8_is_within_half_a_step():
    matrix = random(16, 64)
    step = matrix.view(16, 2, 32).abs().amax(dim=2).repeat_interleave(32, dim=1) / 127
    assert ((quantize(matrix, "int8", CPU).unpack() - matrix).abs() <= 0.501 * step).all()


def test_int4_search_beats_rounding_to_the_range():
    groups = random(2048, 32)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    plain = (((groups - low) / step).round() * step + low - groups).square().sum()
    assert squared_error(groups, "int4") < 0.9 * plain


@pytest.mark.parametrize(("format", "bits"), [("int8", 8.5), ("int4", 4.75)])
def test_size(format, bits):
    assert quantize(random(16, 128), format, CPU).nbytes * 8 == 16 * 128 * bits


@every_format
@pytest.mark.parametrize("value", [0.0, 0.5, -3.0, 1e-9])
def test_constant_groups_survive(format, value):
    matrix = torch.full((2, 40), value)
    unpacked = quantize(matrix, format, CPU).unpack()
    torch.testing.assert_close(unpacked, matrix, rtol=2e-3, atol=1e-7)


@every_format
def test_a_weight_that_is_not_a_number_is_not_hidden(format):
    matrix = random(2, 32)
    matrix[1, 3] = torch.nan
    assert quantize(matrix, format, CPU).unpack().isnan().any(dim=1).tolist() == [False, True]


@every_format
def test_slabs_and_strides_change_nothing(monkeypatch, format):
    matrix = random(37, 64)
    whole = quantize(matrix, format, CPU).unpack()
    monkeypatch.setattr(layouts, "SLAB", 128)
    assert torch.equal(quantize(matrix.T.contiguous().T, format, CPU).unpack(), whole)
    assert torch.equal(matrix, random(37, 64))
