import pytest
import torch

from engine.plugin import COMPOSITES, PRIMITIVES, Ops, Step, record

OPS = Ops(torch.bfloat16, torch.device("cpu"))
WEIGHT = OPS.pack(torch.randn(32, 8, generator=torch.Generator().manual_seed(0)), "bfloat16")
TABLE = torch.linspace(-1, 1, 256).view(32, 8)


def model(ops, ids, rows):
    gains = torch.ones(8, dtype=torch.bfloat16)
    x = ops.embed(ids, WEIGHT)
    x, _ = ops.add_rms_norm(x, x, gains, eps=1e-5)
    x = ops.gated_act("silu", ops.linear(x, WEIGHT))
    return ops.take_rows(ops.rope(ops.reshape(x, (2, 8)), ids, TABLE), rows)


def step_of(function):
    inputs = {"ids": torch.tensor([3, 1, 4]).int(), "rows": torch.tensor([2, 0]).int()}
    return Step(function, inputs, {"ids": "tokens", "rows": "logit_rows"}, torch.tensor([3, 1, 2]))


@pytest.mark.parametrize("keep", [(), ("rms_norm",), COMPOSITES])
def test_a_recording_replays_to_the_eager_result_with_the_declared_shapes(keep):
    step = step_of(model)
    recording = record(step, OPS, keep)
    tensors = {value: step.inputs[name] for name, value in recording.inputs.items()}
    for call in recording.calls:
        assert call.op in (*PRIMITIVES, *keep)
        results = getattr(OPS, call.op)(**call.bind(tensors.__getitem__))
        results = results if isinstance(results, tuple) else (results,)
        for value, result in zip(call.outputs, results, strict=True):
            assert (value.shape, value.dtype) == (result.shape, result.dtype)
            tensors[value] = result
    (output,) = recording.outputs
    assert output.axis == "logit_rows"
    assert torch.equal(tensors[output], step.run(OPS))


@pytest.mark.parametrize("stray", [torch.tanh, lambda x: x + 1, lambda x: x[0], lambda x: x.sum()])
def test_a_stray_torch_op_cannot_be_recorded(stray):
    with pytest.raises((TypeError, AttributeError)):
        record(step_of(lambda ops, ids, rows: stray(ops.embed(ids, WEIGHT))), OPS)
