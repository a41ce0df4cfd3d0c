"""The fused recording gives what the model's own calls give on the reference ops."""

from collections import Counter

import pytest
import torch

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.layers.experts import Experts
from engine.models.layers.mlp import GatedMlp
from engine.models.layers.norm import Norm
from engine.models.layers.router import ExpertRouter
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import Ops, Step, split
from engine_attention.tuning import Tuner
from engine_triton.graphs import fused
from engine_triton.ops import TritonOps

pytestmark = pytest.mark.usefixtures("interpreter")
CPU, HIDDEN = torch.device("cpu"), 64
ROUTER, MLP, NORM = (
    ExpertRouter("router", 4, 2),
    GatedMlp("mlp", 40, "gelu_tanh", True),
    Norm("n", 1e-6),
)
STACKED = {"matrices": ("up", "down"), "layout": "interleaved"}


def layer(ops, spec, norm):
    """A block, and the norm after it, as a function of ops."""
    parts, random = Parts("float32", 8), torch.Generator().manual_seed(0)
    block, after = spec.build(parts, HIDDEN), norm.build(parts, HIDDEN)

    def read(name, shape):
        return torch.randn(shape, generator=random) * 0.15

    load_weights(parts, read, ops, Formats(1, str(ops.dtype).removeprefix("torch."), None))

    def function(ops, x):
        rows = Rows(ops, {})
        return ops.concat(after.add(rows, block.finish(rows, x), x))

    return function


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("spec", "norm", "dtype", "expected"),
    [
        (MLP, NORM, torch.float32, ["linear_gated_act", "linear", "add_rms_norm"]),
        (
            MLP,
            Norm("n", 1e-6, unit_offset=True),
            torch.bfloat16,
            ["linear_gated_act", "linear", "add_rms_norm"],
        ),
        (
            Experts("e", ROUTER, 32, "silu", shared=MLP),
            NORM,
            torch.float32,
            ["linear", "route", "experts", "linear_gated_act", "linear", "mix_rms_norm"],
        ),
        (
            Experts("e", ROUTER, 32, "silu", bias=True, clamped=(1.7, 0.8), **STACKED),
            NORM,
            torch.float32,
            ["linear", "route", "clamped_experts", "mix_rms_norm"],
        ),
        (
            Experts("e", ROUTER, 32, "silu", cap=0.8, cap_first=True),
            NORM,
            torch.float32,
            ["linear", "route", "capped_experts", "mix_rms_norm"],
        ),
    ],
)
def test_a_block_is_fused_and_unchanged(spec, norm, dtype, expected, rows):
    ops, reference = TritonOps(dtype, CPU, Tuner(invariant=True)), Ops(dtype, CPU)
    x = torch.randn(rows, HIDDEN, generator=torch.Generator().manual_seed(1)).to(dtype)
    step = Step(layer(ops, spec, norm), {"x": x}, {"x": "tokens"}, torch.empty(0))
    recording = fused(step, ops)
    launched = [call.op for call in recording.calls if call.op not in ("reshape", "concat")]
    assert Counter(launched) == Counter(expected)

    values, (everything,) = {recording.inputs["x"]: x}, split(recording)
    everything.run(values, lambda call, args: getattr(ops, call.op)(**args))
    assert tuple(values) == recording.outputs  # All else has been freed.
    tolerance = 2e-5 if dtype == torch.float32 else 0.04
    wanted = layer(reference, spec, norm)(reference, x)
    torch.testing.assert_close(values[recording.outputs[0]], wanted, atol=tolerance, rtol=tolerance)
