from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from engine_attention.tuning import Tuner
from engine_triton import layouts, stored
from engine_triton.kernels import fp8, matvec, pairs
from engine_triton.kernels.dequantize import Packed, load_tile
from engine_triton.kernels.tiles import Tile
from engine_triton.quantized_ops import QuantizedOps
from tests.support.stored_weights import GGUF, KINDS, random_stored

pytestmark = pytest.mark.usefixtures("interpreter")
CPU = torch.device("cpu")
GPUS = {
    "sm_80": {"vendor": "nvidia", "capability": (8, 0)},
    "sm_89": {"vendor": "nvidia", "capability": (8, 9)},
    "sm_90": {"vendor": "nvidia", "capability": (9, 0)},
    "gfx942": {"vendor": "amd", "gfx": "gfx942"},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def ragged(kind):
    """Inputs that fill no whole number of tiles, where the format allows that."""
    return 512 if GGUF.get(kind, [32])[0] == 256 else 352


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def relative_error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()


@triton.jit
def _copy_tiles(
    weight, ids, out, INPUTS: tl.constexpr, LAYOUT: tl.constexpr, GROUPS: tl.constexpr
):  # fmt: skip
    row, first = tl.arange(0, 4), tl.program_id(0) * GROUPS
    output = tl.load(ids + row)
    tile = load_tile(weight, output, first, INPUTS, LAYOUT, GROUPS, out.dtype.element_ty)
    column = first * 32 + tl.arange(0, GROUPS * 32)[None, :]
    tl.store(out + row[:, None] * 512 + column, tile)


def tiles(weight, ids, groups, dtype):
    inputs, out = weight.shape[1], torch.zeros(4, 512, dtype=dtype)
    _copy_tiles[(triton.cdiv(inputs, 32 * groups),)](
        Packed.of(weight), torch.tensor(ids), out, inputs, weight.layout, groups
    )
    assert out.isfinite().all()
    return out[:, :inputs]


@pytest.mark.parametrize("kind", KINDS)
def test_no_weight_changes_and_memory_stays_near_the_files(monkeypatch, kind):
    monkeypatch.setattr(layouts, "SLAB", 16 * 512)
    monkeypatch.setattr(stored, "SLAB", 16 * 512)
    matrix = random_stored(kind, 48, 512)
    weight = QuantizedOps(torch.bfloat16, CPU).pack_stored([matrix])
    assert torch.equal(weight.unpack(), matrix.unpack())
    size = sum(each.nbytes for each in vars(matrix).values() if isinstance(each, torch.Tensor))
    assert weight.nbytes <= 1.055 * size


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("groups", [8, slow(1), slow(2), slow(4)])
def test_a_float32_tile_is_exact(kind, groups):
    matrix, ids = random_stored(kind, 131, ragged(kind)), [130, 0, 17, 64]
    weight = QuantizedOps(torch.bfloat16, CPU).pack_stored([matrix])
    assert torch.equal(tiles(weight, ids, groups, torch.float32), matrix.unpack()[ids])


@pytest.fixture
def paired(monkeypatch):
    """The instructions of NVIDIA's that the interpreter lacks, done by torch."""

    def floats(value, shape, dtype):
        data = value.handle.data if isinstance(value, tl.tensor) else int(value)
        words = torch.tensor(data, dtype=torch.int32).expand(shape)
        return words[..., None].contiguous().view(getattr(torch, NAMES[dtype])).double()

    def words(halves, dtype):
        data = halves.to(getattr(torch, NAMES[dtype])).view(torch.int32)[..., 0].numpy()
        return tl.tensor(TensorHandle(data, tl.int32), tl.block_type(tl.int32, list(data.shape)))

    def fma(a, b, c, dtype):
        a, b, c = (floats(each, a.handle.data.shape, dtype) for each in (a, b, c))
        return words(a * b + c, dtype)

    from triton.runtime.interpreter import TensorHandle

    NAMES = {tl.bfloat16: "bfloat16", tl.float16: "float16"}
    monkeypatch.setattr(pairs, "available", lambda: True)
    monkeypatch.setattr(pairs, "_fma", fma)
    monkeypatch.setattr(pairs, "e4m3", lambda codes: codes.to(tl.float8e4nv, bitcast=True))
    monkeypatch.setattr(pairs, "_mask_or", lambda a, b, c: a & b | c)
    monkeypatch.setattr(
        pairs,
        "_twice",
        lambda x, dtype: words(torch.stack([torch.tensor(x.handle.data)] * 2, -1), dtype),
    )


@pytest.mark.usefixtures("paired")
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q5_1", "Q2_K", "MXFP4", "NVFP4"])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_a_tile_made_in_pairs_is_about_as_near_as_the_type_allows(kind, dtype):
    matrix, ids = random_stored(kind, 20, ragged(kind)), [19, 0, 17, 3]
    weight, exact = QuantizedOps(dtype, CPU).pack_stored([matrix]), matrix.unpack()[ids]
    least = relative_error(exact.to(dtype), exact)
    assert relative_error(tiles(weight, ids, 8, dtype), exact) <= 1.7 * least


@pytest.mark.usefixtures("paired")
@pytest.mark.parametrize(
    ("name", "kind", "rows"),
    [
        ("sm_90", "Q4_K", 1),
        ("sm_80", "Q6_K", 3),
        ("sm_80", "FP8 spans", 3),
        *(slow("sm_89", kind, 1) for kind in KINDS[3:]),
        *(slow("sm_90", kind, 3) for kind in KINDS),
    ],
)
def test_a_few_rows_meet_unrounded_weights(pretend_gpu, name, kind, rows):
    pretend_gpu(processors=1, **GPUS[name])
    ops, matrix = QuantizedOps(torch.bfloat16, CPU), random_stored(kind, 20, ragged(kind) + 256)
    x, bias, out = random(rows, matrix.shape[1]), random(20), torch.empty(rows, 20)
    strip = matvec.Strip(1 if rows == 1 else 8, 16, 4, 3)
    matvec.multiply(x, ops.pack_stored([matrix]), bias, out, ops.gpu, strip)
    assert relative_error(out, x.double() @ matrix.unpack().double().T + bias) < 1e-4


def test_pieces_of_several_kinds_survive_a_move():
    pieces = [random_stored("Q4_K", 20, 256), random_stored("Q6_K", 12, 256)]
    ops, x, bias = QuantizedOps(torch.bfloat16, CPU), random(3, 256), random(32)
    weight = ops.pack_stored(pieces)
    weight = replace(weight, tensors=tuple(each.clone() for each in weight.tensors))
    values = torch.cat([piece.unpack() for piece in pieces])
    assert torch.equal(weight.unpack(), values)
    assert relative_error(ops.linear(x, weight, bias), x.double() @ values.double().T + bias) < 4e-3


@pytest.mark.parametrize("name", ["sm_80", "sm_90", "gfx942"])
def test_every_8_bit_float_keeps_its_value(pretend_gpu, name):
    pretend_gpu(processors=1, **GPUS[name])
    matrix = random_stored("FP8 rows", 2, 127)
    matrix.values.copy_(torch.arange(256).view(2, 128)[:, :127])
    ops = QuantizedOps(torch.float32, CPU)
    rows = ops.embed(torch.arange(2, dtype=torch.int32), ops.pack_stored([matrix]))
    assert torch.equal(rows, matrix.unpack())


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm_90", "FP8 blocks"),
        slow("sm_90", "FP8 rows"),
        slow("sm_90", "FP8 spans"),
        slow("sm_89", "FP8 spans"),
        slow("gfx942", "FP8 blocks"),
    ],
)
def test_many_rows_are_rounded_to_8_bits_span_by_span(pretend_gpu, name, kind):
    pretend_gpu(processors=1, **GPUS[name])
    ops, matrix = QuantizedOps(torch.bfloat16, CPU), random_stored(kind, 136, 200)
    x, bias, weight = random(70, 200), random(136), ops.pack_stored([matrix])
    x[:, 128:] *= 8
    x[5] = 0
    rounded = []
    for span in x.float().split(200 if kind == "FP8 rows" else 128, dim=1):
        scale = span.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / torch.finfo(ops.gpu.fp8).max
        rounded.append((span * (1 / scale)).to(ops.gpu.fp8).double() * scale)
    expected = torch.cat(rounded, dim=1) @ matrix.unpack().double().T + bias
    assert relative_error(ops.linear(x, weight, bias), expected) < 3e-3
    if name == "sm_90":
        out, wide = torch.empty(70, 136, dtype=x.dtype), Tile(128, 256, 128, 8, 4, True)
        fp8.multiply(*fp8.round_rows(x, weight, ops.gpu), weight, bias, out, ops.gpu, wide)
        assert relative_error(out, expected) < 3e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FP8 blocks", "Q4_K"])
def test_invariant_rows_do_not_depend_on_the_batch(pretend_gpu, kind):
    pretend_gpu(processors=132, **GPUS["sm_90"])
    ops, x = QuantizedOps(torch.bfloat16, CPU, Tuner(invariant=True)), random(70, 1024)
    weight = ops.pack_stored([random_stored(kind, 16, 1024)])
    assert torch.equal(ops.linear(x[:1], weight), ops.linear(x, weight)[:1])
