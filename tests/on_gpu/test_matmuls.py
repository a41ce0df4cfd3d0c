"""The float matmuls and the router at real widths, under every tile that the tuner may choose."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine.plugin import Ops
from engine_attention.tuning import Tuner
from engine_triton.ops import TritonOps

GPU = torch.accelerator.current_accelerator()
REFERENCE = Ops(torch.float32, GPU)


class Comparing(Tuner):
    """Runs every candidate, and holds their results to the same bits."""

    def choose(self, key, candidates, launch):
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(launch, candidates)
        for candidate, result in zip(candidates[1:], others, strict=True):
            assert torch.equal(result, first), candidate
        return candidates[0]


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return TritonOps(torch.bfloat16, GPU, Comparing(invariant=True))


def random(*shape, scale=1.0):
    return (torch.randn(shape, device=GPU) * scale).bfloat16()


def assert_close(result, expected):
    assert ((result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 1e-2


@pytest.mark.parametrize("kind", [None, "silu"])
def test_a_row_has_the_same_bits_in_every_batch(ops, kind):
    x, weight = random(2100, 2880), ops.pack(random(5008, 2880, scale=0.02), "bfloat16")
    expected = REFERENCE.linear(x.float(), weight)
    expected = REFERENCE.gated_act(kind, expected) if kind else expected

    def run(x):
        return ops.linear_gated_act(kind, x, weight, None) if kind else ops.linear(x, weight)

    assert_close(whole := run(x), expected)
    for rows in 1, 50, 130:
        assert torch.equal(run(x[-rows:]), whole[-rows:])


def test_experts_give_a_row_the_same_bits_in_every_batch(ops):
    x, logits = random(600, 2048), random(600, 32)
    gate_up = ops.pack(random(32 * 1536, 2048, scale=0.02), "bfloat16")
    down = ops.pack(random(32 * 2048, 768, scale=0.04), "bfloat16")
    experts, shares = ops.route(logits, 4, "softmax", True, 1.0, None, None)
    wanted = REFERENCE.route(logits.float(), 4, "softmax", True, 1.0, None, None)
    assert torch.equal(experts, wanted[0])
    whole = ops.moe("silu", x, experts, shares, gate_up, down)
    assert_close(whole, REFERENCE.moe("silu", x.float(), *wanted, gate_up, down))
    for rows in 1, 9:
        part = ops.moe("silu", x[:rows], experts[:rows], shares[:rows], gate_up, down)
        assert torch.equal(part, whole[:rows])
