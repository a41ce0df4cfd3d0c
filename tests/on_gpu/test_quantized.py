"""Products with quantised weights, on what only a GPU has: paired arithmetic, and races."""

from dataclasses import replace

import pytest
import torch

from engine_attention import hardware
from engine_attention.tuning import Tuner
from engine_triton.kernels import matmul
from engine_triton.quantized_ops import QuantizedOps
from tests.support.stored_weights import KINDS, random_stored

DEVICE = torch.accelerator.current_accelerator()
OUTPUTS, INPUTS = 400, 2304


def random(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)


def pack(ops, kind):
    """The weight, and its values as the host reads them."""
    if kind in ops.quantizations:
        weight = ops.pack(random(OUTPUTS, INPUTS, dtype=torch.float32), kind)
        return weight, weight.unpack()
    matrix = random_stored(kind, OUTPUTS, INPUTS)
    on_host = QuantizedOps(ops.dtype, torch.device("cpu")).pack_stored([matrix])
    return ops.pack_stored([matrix]), on_host.unpack().to(DEVICE)


def check(ops, kind, counts):
    (weight, values), bias = pack(ops, kind), random(OUTPUTS, dtype=ops.dtype)
    for rows in counts:
        x = random(rows, INPUTS, dtype=ops.dtype)
        expected = x.float() @ values.T + bias
        result = ops.linear(x, weight, bias)
        rounds_rows = kind.startswith("FP8") and rows > 64
        limit = 0.04 if rounds_rows else 0.6 * torch.finfo(ops.dtype).eps + 1e-4
        assert (result - expected).norm() < limit * expected.norm(), f"{rows} rows"


@pytest.mark.parametrize("kind", [*(k for k in KINDS if k != "GGUF MXFP4"), "int4", "int8"])
def test_every_kind(kind):
    check(QuantizedOps(torch.bfloat16, DEVICE), kind, [1, 3, 40])


@pytest.mark.parametrize("kind", ["Q4_K", "MXFP4"])
def test_float16(kind):
    check(QuantizedOps(torch.float16, DEVICE), kind, [1, 3, 40])


@pytest.mark.parametrize("kind", ["FP8 blocks", "FP8 spans", "FP8 rows", "Q6_K"])
def test_many_rows(kind):
    check(QuantizedOps(torch.bfloat16, DEVICE), kind, [1100])


@pytest.mark.parametrize("kind", ["FP8 spans", "Q6_K"])
def test_the_layouts_of_an_a100(monkeypatch, kind):
    gpu = hardware.identify(DEVICE)
    if gpu.capability <= (8, 0):
        pytest.skip("needs an NVIDIA GPU that is newer")
    monkeypatch.setattr(hardware, "identify", lambda device: replace(gpu, capability=(8, 0)))
    check(QuantizedOps(torch.bfloat16, DEVICE), kind, [1, 3, 40])


def test_split_inputs_give_the_same_bits_every_time():
    ops = QuantizedOps(torch.bfloat16, DEVICE)
    (weight, values), counters = pack(ops, "Q4_K"), matmul.new_counters(DEVICE)
    x = random(2, 40, INPUTS, dtype=ops.dtype)
    outs = x.new_empty(100, 2, 40, OUTPUTS)
    for pair in outs:  # By turns, so that the last launch's partial sums are wrong ones.
        for rows, out in zip(x, pair, strict=True):
            matmul.multiply(
                rows, weight, None, out, counters, ops.gpu, matmul.Tile(64, 64, 4, 4, 3, 6)
            )
    expected = x.float() @ values.T
    assert (outs[0] - expected).norm() < 0.005 * expected.norm()
    assert (outs == outs[0]).all()


def test_invariant_rows_do_not_depend_on_the_batch():
    ops = QuantizedOps(torch.bfloat16, DEVICE, Tuner(invariant=True))
    (weight, _), x = pack(ops, "Q4_K"), random(1100, INPUTS, dtype=ops.dtype)
    whole = ops.linear(x, weight)
    for rows in 1, 40:
        assert torch.equal(ops.linear(x[:rows], weight), whole[:rows])
