import pytest
import torch

from engine_triton.kernels import matmul
from engine_triton.ops import TritonOps

pytestmark = pytest.mark.usefixtures("interpreter")
CPU = torch.device("cpu")
every_format = pytest.mark.parametrize("format", ["int8", "int4"])


def check_linear(format, dtype, rows, outputs, inputs, biased=True):
    generator = torch.Generator().manual_seed(0)
    ops = TritonOps(dtype, CPU)
    weight = ops.pack(torch.randn(outputs, inputs, generator=generator) * inputs**-0.5, format)
    x = torch.randn(rows, inputs + 40, generator=generator).to(dtype)
    x[:, inputs:] = torch.nan
    bias = torch.randn(outputs, generator=generator).to(dtype) if biased else None
    expected = x[:, :inputs].double() @ weight.unpack().double().T + (bias if biased else 0)
    result = ops.linear(x[:, :inputs], weight, bias)
    tolerance = max(torch.finfo(dtype).eps * 2, 2e-5)
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), expected, atol=tolerance, rtol=tolerance)


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3, 17])
def test_linear_with_ragged_edges(format, dtype, rows):
    check_linear(format, dtype, rows, outputs=70, inputs=136, biased=dtype != torch.float16)


@every_format
def test_one_row_longer_than_a_tile(format):
    check_linear(format, torch.bfloat16, rows=1, outputs=9, inputs=4096 + 96)


@every_format
@pytest.mark.parametrize("biased", [False, True])
def test_inputs_are_split_to_fill_a_large_gpu(pretend_gpu, monkeypatch, format, biased):
    sums = []
    monkeypatch.setattr(matmul._matmul, "pre_run_hooks", [lambda *a, **k: sums.append(a[4:6])])
    pretend_gpu("nvidia", 132, capability=(9, 0))
    check_linear(format, torch.float16, rows=17, outputs=10, inputs=1024 + 96, biased=biased)
    [(partial_sums, counters)] = sums
    assert len(partial_sums) == 2
    assert not counters.any()


@pytest.mark.parametrize(
    ("format", "biased"), [("int4", True), pytest.param("int8", False, marks=pytest.mark.slow)]
)
def test_many_rows_multiply_slab_by_slab(monkeypatch, format, biased):
    monkeypatch.setattr(matmul, "_SLAB", 128 * 32)
    check_linear(format, torch.float32, rows=513, outputs=130, inputs=32, biased=biased)


@every_format
@pytest.mark.parametrize("inputs", [72, 4096 + 32])
def test_embedding_is_exactly_the_unpacked_rows(format, inputs):
    ops = TritonOps(torch.bfloat16, CPU)
    weight = ops.pack(torch.randn(5, inputs, generator=torch.Generator().manual_seed(0)), format)
    ids = torch.tensor([4, 0, 4], dtype=torch.int32)
    assert torch.equal(ops.embed(ids, weight), weight.unpack()[ids].bfloat16())
