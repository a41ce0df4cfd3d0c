"""The float matmul under every tile that a GPU may choose, and the router."""

import pytest
import torch

from engine.plugin import Ops
from engine_attention.hardware import Gpu
from engine_triton.kernels import dense, segments
from engine_triton.kernels.choices import sort_choices
from engine_triton.kernels.tiles import Gate
from engine_triton.ops import TritonOps

pytestmark = pytest.mark.usefixtures("interpreter")
CPU, H100 = torch.device("cpu"), Gpu("nvidia", 2, (9, 0))
REFERENCE = Ops(torch.float32, CPU)
slow = pytest.mark.slow


def random(*shape, scale=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * scale).half()


def assert_close(result, expected):
    torch.testing.assert_close(result.float(), expected, atol=6e-3, rtol=6e-3)


@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize("rows", [3, pytest.param(40, marks=slow), pytest.param(300, marks=slow)])
@pytest.mark.parametrize("kind", [None, "silu"])
def test_every_tile_of_the_matmul(rows, bulk, kind):
    width = 74 if rows < 64 else 300
    x, matrix, bias = random(rows, 304)[:, :296], random(width, 296, scale=0.06), random(width)
    expected = torch.nn.functional.linear(x.float(), matrix.float(), bias.float())
    expected = REFERENCE.gated_act(kind, expected) if kind else expected
    for tile in dense.candidates(rows, H100, bulk):
        assert_close(dense.multiply(x, matrix, bias, H100, kind, None, tile), expected)


@slow
def test_rows_past_one_band_of_tiles():
    x, matrix = random(17 * 64 + 5, 64), random(130, 64, scale=0.1)
    result = dense.multiply(x, matrix, None, H100, None, None, dense.Tile(64, 64, 64, 4, 3))
    assert_close(result, x.float() @ matrix.float().T)


@pytest.mark.parametrize("rows", [1, 6, pytest.param(150, marks=slow)])
def test_every_bulk_tile_of_the_experts(rows):
    stack, bias, x = random(3 * 96, 136, scale=0.1), random(3, 96), random(rows, 1, 136)
    chosen = torch.tensor([[2, -1], [0, 2]] * rows, dtype=torch.int32)[:rows]
    weight = REFERENCE.pack(stack, "float16")
    inner = REFERENCE.segment_linear(x.float(), weight, chosen, 96, bias.float())
    choices = sort_choices(chosen, rows, 3, H100)
    for tile in segments.candidates(rows * 2 / 3, 136, H100, bulk=True):
        result = segments.multiply(x, weight, bias, H100, Gate("silu"), choices, tile)
        assert_close(result, REFERENCE.gated_act("silu", inner))


@pytest.mark.parametrize("groups", [None, (6, 2)])
def test_a_row_of_nans_still_names_different_experts(groups):
    logits, correction = torch.full((1, 24), torch.nan), torch.zeros(24) if groups else None
    scoring = "sigmoid" if groups else "softmax"
    ops = TritonOps(torch.float32, CPU)
    experts, weights = ops.route(logits, 3, scoring, True, 1.0, correction, groups)
    assert len(set(experts[0].tolist()) & set(range(24))) == 3
    assert weights.isnan().all()
