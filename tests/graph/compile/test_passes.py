"""Each pass fires where it should, and changes no number."""

from collections import Counter

import pytest
import torch

from engine.plugin import (
    Attention,
    AttentionSpec,
    Communicator,
    EngineError,
    Fusion,
    Group,
    Ops,
    Weight,
)
from tests.support.compiling import BUDGET, assert_like_eager, compile_function, counters
from tests.support.families import save_tiny

REFERENCE = Ops(torch.float32, torch.device("cpu"))


class Twins(Communicator):
    """Two ranks that hold the same."""

    def __init__(self):
        self.group = Group(0, 2, None)

    def all_reduce(self, x):
        return 2 * x


class LastWrite(Attention):
    spec = AttentionSpec(1, 2, 2, 4, 1.0, "float32", "float32")

    def allocate(self, num_blocks): ...

    def write(self, layer, keys, values):
        self.stored = keys * values

    def forward(self, layer, queries):
        return queries + self.stored


def models():
    """For each fusion, a function that holds its pattern once."""
    torch.manual_seed(0)
    scale, bias, table, small = (torch.randn(shape) for shape in (8, 6, (BUDGET, 4), 4))
    wide, narrow = (Weight((6, n), "float32", (torch.randn(6, n),)) for n in (8, 4))
    peers, attention = Twins(), LastWrite()

    def add_norm(ops, x, positions):
        total = ops.binary("add", x, ops.unary("exp", x))
        return ops.concat([ops.rms_norm(total, scale, 1e-5), total])

    def norm_linear(ops, x, positions):
        normed, total = ops.add_rms_norm(x, ops.unary("exp", x), scale, 1e-5)
        return ops.concat([ops.linear(normed, wide, bias), total])

    def act_linear(ops, x, positions):
        return ops.linear(ops.gated_act("gelu", x), narrow)

    def norm_rope(ops, x, positions):
        return ops.rope(ops.rms_norm(ops.reshape(x, (2, 4)), small, 1e-5), positions, table)

    def rope_write(ops, x, positions):
        q, k, v = (ops.reshape(ops.unary(kind, x), (2, 4)) for kind in ("relu", "exp", "silu"))
        ops.write_kv(ops.rope(k, positions, table), v, attention, 0)
        return ops.attend(ops.rope(q, positions, table), attention, 0)

    def reduce_norm(ops, x, positions):
        summed = ops.all_reduce(x, peers)
        return ops.concat(ops.add_rms_norm(summed, ops.unary("exp", x), scale, 1e-5))

    return {
        "add_rms_norm": add_norm,
        "add_rms_norm_linear": norm_linear,
        "gated_act_linear": act_linear,
        "rms_norm_rope": norm_rope,
        "rope_write_kv": rope_write,
        "all_reduce_add_rms_norm": reduce_norm,
    }


@pytest.fixture
def fired(acme, device):
    """Compile a function for a device with these fused ops, check it, and say what fired."""

    def run(model, fused):
        ops = acme.AcmeOps(torch.float32, fused)
        inputs = {"x": torch.randn(5, 8), "positions": torch.arange(5, dtype=torch.int32)}
        compiled, counts = compile_function(device, model, ops, inputs=inputs)
        torch.testing.assert_close(compiled(ops, **inputs), model(REFERENCE, **inputs))
        passes = {name: counts[name] for name in acme.FUSED if name in counts}
        assert passes == {name: acme.EVENTS[name] for name in acme.FUSED if acme.EVENTS[name]}
        return Counter(counts) if not fused else passes

    return run


@pytest.mark.parametrize("op", models())
def test_a_fusion_fires_only_on_a_device_that_has_the_op(op, acme, fired):
    assert fired(models()[op], ())[op] == 0
    assert fired(models()[op], acme.FUSED) == {op: 1}


def test_no_fusion_hides_a_value_that_is_needed_or_takes_a_bias_for_a_residual(acme, fired):
    scale, weight = torch.randn(8), Weight((6, 4), "float32", (torch.randn(6, 4),))

    def model(ops, x, positions):
        inner = ops.gated_act("silu", x)
        biased = ops.rms_norm(ops.binary("add", x, scale), scale, 1e-5)
        shifted = ops.rms_norm(ops.binary("add", x, 1.5), scale, 1e-5)
        return ops.concat([ops.linear(inner, weight), inner, biased, shifted])

    assert fired(model, acme.FUSED) == {}


def test_no_fusion_moves_a_write_past_a_read(acme, fired):
    table, attention = torch.randn(BUDGET, 4), LastWrite()

    def model(ops, x, positions):
        q = ops.reshape(x, (2, 4))
        ops.write_kv(ops.rope(q, positions, table), q, attention, 0)
        return ops.rope(ops.attend(q, attention, 0), positions, table)

    assert fired(model, acme.FUSED) == {}


def test_no_ops_are_removed(fired):
    def model(ops, x, positions):
        ops.unary("exp", x)
        same = ops.reshape(ops.narrow(ops.cast(x, torch.float32), 0, 8), (8,))
        same = ops.concat([ops.binary("add", ops.binary("mul", same, 1.0), 0)])
        return ops.binary("add", ops.binary("mul", ops.narrow(same, 0, 7), 2.0), 1.0)

    assert fired(model, ())["remove_no_ops"] == 7


def test_a_platforms_pass_puts_in_its_own_op(acme, fired):
    assert fired(lambda ops, x, positions: ops.unary("tanh", x), ())["use_soft_cap"] == 1
    assert acme.EVENTS["soft_cap"] == 1


def test_a_devices_own_fusion_fires_in_compiled_code(acme, device):
    def pattern(ops, x):
        return ops.binary("mul", x, ops.unary("sigmoid", x))

    class Fusing(acme.AcmeOps):
        fusions = (Fusion("swish", pattern),)

        def swish(self, x):
            acme.EVENTS["swish"] += 1
            return torch.nn.functional.silu(x)

    def model(ops, x):
        return ops.unary("exp", pattern(ops, x))

    ops, x = Fusing(torch.float32, ()), torch.randn(5, 8)
    compiled, counts = compile_function(device, model, ops)
    torch.testing.assert_close(compiled(ops, x=x), model(REFERENCE, x))
    assert counts["swish"] == acme.EVENTS["swish"] == 1


def test_the_cpu_fuses_its_quantised_matmuls(tiny_llama):
    settings = {"platform": "cpu", "quantization": "int8", "compile_backend": "eager"}
    counts = counters(assert_like_eager(tiny_llama, **settings)["compile"])
    assert (counts["add_rms_norm_linear"], counts["gated_act_linear"]) == (4, 2)
    assert counts["rope_write_kv"] == 2


@pytest.mark.slow
def test_a_models_query_and_key_norms_are_fused(tmp_path):
    notes = assert_like_eager(save_tiny("qwen3", tmp_path / "model"), acme_fused=True)
    assert counters(notes["compile"])["rms_norm_rope"] == 4


def test_torch_code_may_write_in_place_make_tensors_and_use_sizes(device):
    weight = Weight((8, 8), "float32", (torch.randn(8, 8),))

    def model(ops, x):
        y = ops.linear(x * torch.tensor([1.0, 2.0] * 4), weight)
        y[:, :2] += torch.arange(x.shape[0])[:, None]
        (whole,) = y.split(8, dim=1)
        halves = whole.view(x.shape[0] * 2, 4).T.contiguous().T
        return ops.top_k(halves.contiguous(), 2)[1].view(-1, 4) + y.max(1).values[:, None]

    compile_function(device, model, recordable=False)
    compiled, counts = compile_function(device, model, recordable=False)
    assert counts["cache hits"] == 1
    for x in (torch.randn(1, 8), torch.randn(BUDGET, 8)):
        torch.testing.assert_close(compiled(REFERENCE, x=x), model(REFERENCE, x))


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda ops, x: x + 1 if x.shape[0] > 9 else x - 1, "holds only if tokens > 9"),
        (lambda ops, x: x + 1 if x.shape[0] % 2 else x - 1, r"holds only if .*Mod\(tokens, 2"),
        (lambda ops, x: x[x > 0], "depends on the values in a tensor"),
    ],
)
def test_code_that_depends_on_its_input_is_refused(device, model, why):
    with pytest.raises(EngineError, match=why):
        compile_function(device, model, recordable=False)
