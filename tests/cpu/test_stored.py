"""A checkpoint's own bits, against the `gguf` package's and torch's reading of them."""

from dataclasses import replace

import pytest
import torch

from engine.plugin import Blocks, Minifloats
from engine_cpu._native import kernel_sets
from engine_cpu.device import CpuDevice
from tests.support.stored_weights import KINDS, RARER, random_stored

OUTPUTS, INPUTS = 75, 768


@pytest.fixture(scope="module", params=[kernels.name for kernels in kernel_sets()])
def ops(request):
    return CpuDevice(request.param, 2).ops("float32")


def whole_rows(count, inputs):
    """Whole numbers up to 127, never side by side, which being quantised does not change."""
    x = torch.randint(-127, 128, (count, inputs), generator=torch.Generator().manual_seed(0))
    x[0], x[1], x[:, ::32], x[:, 1::2] = 127, -127, 127, 0
    x[count // 2 :] = x[count // 2 :].roll(1, 1)
    return x.float()


def assert_multiplies(ops, weight, values):
    x = whole_rows(23, values.shape[1])
    got, expected = ops.linear(x, weight), x.double() @ values.double().T
    assert ((got - expected).abs() <= 1e-5 * (x.abs() @ values.abs().T)).all()
    for rows in (1, 2, 3, 4, 7):
        assert torch.equal(got[:rows], ops.linear(x[:rows], weight))


def nbytes(piece):
    return (
        piece.data.nbytes
        if isinstance(piece, Blocks)
        else piece.values.nbytes + piece.scales.nbytes
    )


def some_rows(piece, rows):
    shape = len(range(piece.shape[0])[rows]), piece.shape[1]
    if isinstance(piece, Blocks):
        return replace(piece, shape=shape, data=piece.data[rows])
    factors = None if piece.row_scales is None else piece.row_scales[rows]
    return Minifloats(piece.kind, shape, piece.values[rows], piece.scales[rows], factors)


def test_every_kind_that_is_offered_is_tried_here(ops):
    assert {random_stored(kind, 1, 256).kind for kind in [*KINDS, *RARER]} == set(ops.stored_kinds)


@pytest.mark.parametrize("kind", [*KINDS, *RARER])
def test_each_kind_is_held_exactly_at_its_size_and_multiplies_alike_at_any_row_count(ops, kind):
    matrix = random_stored(kind, OUTPUTS, INPUTS)
    weight, values = ops.pack_stored([matrix]), matrix.unpack()
    assert torch.equal(weight.unpack(), values)
    assert weight.nbytes / 96 <= 1.04 * nbytes(matrix) / OUTPUTS
    assert_multiplies(ops, weight, values)


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("Q4_0", slice(2, 18)),
        ("Q5_0", slice(2, 22)),
        ("Q4_K", slice(4, 144)),
        ("Q5_K", slice(4, 176)),
        ("Q6_K", slice(0, 192)),
        ("IQ4_XS", slice(8, 136)),
    ],
)
def test_the_largest_codes_overflow_no_sum(ops, kind, codes):
    matrix = random_stored(kind, 32, 256)
    blocks = matrix.data.view(32, 8 if kind.endswith("_0") else 1, -1)
    blocks[..., codes] = 255
    x = torch.cat([whole_rows(4, 256)[:2], torch.ones(2, 256)])
    got, values = ops.linear(x, ops.pack_stored([matrix])), matrix.unpack()
    assert ((got - x @ values.T).abs() <= 0.01 * (x.abs() @ values.abs().T)).all()


@pytest.mark.parametrize(("kind", "inputs"), [("FP8 blocks", 200), ("NVFP4", 48), ("MXFP4", 96)])
def test_rows_may_end_inside_a_block(ops, kind, inputs):
    matrix = random_stored(kind, OUTPUTS, inputs)
    weight = ops.pack_stored([matrix])
    assert torch.equal(weight.unpack(), matrix.unpack())
    x = torch.randn(9, inputs, generator=torch.Generator().manual_seed(0))
    got, expected = ops.linear(x, weight), x @ matrix.unpack().T
    assert (got - expected).norm() < 0.02 * expected.norm()


def test_kinds_mix_in_one_matrix_even_inside_a_panel(ops):
    sizes = {"Q4_K": 40, "NVFP4": 5, "Q6_K": 19, "GGUF MXFP4": 33, "IQ2_S": 64, "Q8_0": 1}
    pieces = [random_stored(kind, rows, 256) for kind, rows in sizes.items()]
    weight, values = ops.pack_stored(pieces), torch.cat([piece.unpack() for piece in pieces])
    assert torch.equal(weight.unpack(), values)
    assert_multiplies(ops, weight, values)


@pytest.mark.parametrize("kind", ["Q4_K", "MXFP4", "NVFP4", "FP8 spans"])
def test_pieces_may_be_strided_views(ops, kind):
    whole = random_stored(kind, OUTPUTS, 256)
    pieces = [some_rows(whole, slice(first, None, 2)) for first in (0, 1)]
    values = whole.unpack()
    assert torch.equal(ops.pack_stored(pieces).unpack(), torch.cat([values[::2], values[1::2]]))


def test_experts_may_have_gates_of_another_kind(ops):
    gates, ups = random_stored("Q4_K", 3 * 64, 256), random_stored("Q5_K", 3 * 64, 256)
    spans = [slice(first, first + 64) for first in (0, 64, 128)]
    pieces = [some_rows(each, span) for span in spans for each in (gates, ups)]
    stack = torch.cat([piece.unpack() for piece in pieces]).view(3, 128, 256)
    x, chosen = whole_rows(9, 256), torch.tensor([2, 0, 0, 2, 1, 2, 0, 2, 2], dtype=torch.int32)
    got = ops.segment_linear(x, ops.pack_stored(pieces), chosen[:, None], 128)[:, 0]
    expected = torch.einsum("ri,roi->ro", x, stack[chosen])
    assert (got - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", ["Q4_K", "MXFP4", "NVFP4", "FP8 spans"])
def test_a_piece_whose_tensors_do_not_fill_its_shape_is_refused(kind):
    ops, good = CpuDevice("auto", 1).ops("float32"), random_stored(kind, 4, 256)
    fields = {name: each for name, each in vars(good).items() if torch.is_tensor(each)}
    for pieces in (
        [replace(good, shape=(5, 256))],
        [random_stored(kind, 4, 512), good],
        *([replace(good, **{name: each[:3]})] for name, each in fields.items()),
        *([replace(good, **{name: each.half()})] for name, each in fields.items()),
    ):
        with pytest.raises(ValueError, match=f"not a {good.kind} matrix"):
            ops.pack_stored(pieces)
