import pytest
import torch

from engine.plugin import COMPOSITES, Communicator, Fusion, Ops, Step, fuse, record, split

OPS = Ops(torch.float32, torch.device("cpu"))
RANDOM = torch.Generator().manual_seed(0)
X, GAIN, BIAS = (torch.randn(shape, generator=RANDOM) for shape in ((3, 8), (8,), (8,)))
WEIGHT = OPS.pack(torch.randn(8, 8, generator=RANDOM), "float32")


def recorded(model):
    return record(Step(model, {"x": X}, {"x": "tokens"}, torch.empty(0)), OPS, COMPOSITES)


def fused_ops(model, *definitions):
    """The ops that are left, having checked that they still compute the model."""
    kernels = {each.__name__: each for each in definitions}
    recording = fuse(recorded(model), [Fusion(*each) for each in kernels.items()])

    def execute(call, args):
        return (
            kernels[call.op](OPS, **args) if call.op in kernels else getattr(OPS, call.op)(**args)
        )

    values = {recording.inputs["x"]: X}
    for section in split(recording):
        section.run(values, execute)
    assert torch.equal(values[recording.outputs[0]], model(OPS, X))
    return " ".join(call.op for call in recording.calls)


def unbiased(ops, x, weight):
    return ops.unary("relu", ops.linear(x, weight))


def activated(ops, kind, **linear):
    return ops.unary(kind, ops.linear(**linear))


def add_norm(ops, x, residual, gain, eps):
    total = ops.binary("add", x, residual)
    return ops.rms_norm(total, gain, eps), total


def doubled(ops, x):
    return ops.concat([ops.unary("exp", x), x])


@pytest.mark.parametrize(
    ("kind", "bias", "left"),
    [("relu", None, "unbiased"), ("relu", BIAS, "activated"), ("silu", None, "activated")],
)
def test_constants_and_defaults_must_match_but_a_wildcard_takes_any(kind, bias, left):
    def model(ops, x):
        return ops.unary(kind, ops.linear(x, WEIGHT, bias))

    assert fused_ops(model, unbiased, activated) == left


def test_the_items_of_a_list_are_matched():
    def model(ops, x):
        y = doubled(ops, x)
        return ops.concat([y, ops.unary("exp", y)])

    assert fused_ops(model, doubled) == "doubled unary concat"


def test_a_value_that_another_call_reads_is_not_hidden():
    def model(ops, x):
        y = ops.linear(x, WEIGHT)
        return ops.binary("mul", ops.unary("relu", y), y)

    assert fused_ops(model, unbiased) == "linear unary binary"


@pytest.mark.parametrize(
    ("reads_sum", "makes_gain", "left"),
    [
        (True, False, "add_norm unary concat"),
        (False, True, "unary add_norm concat"),
        (True, True, "binary unary rms_norm concat"),
    ],
)
def test_a_fused_call_follows_what_it_reads_and_precedes_its_readers(reads_sum, makes_gain, left):
    def model(ops, x):
        total = ops.binary("add", x, x)
        between = ops.unary("tanh", total if reads_sum else x)
        return ops.concat([ops.rms_norm(total, between if makes_gain else GAIN, 1e-5), between])

    assert fused_ops(model, add_norm) == left


def test_a_parameter_cannot_stand_for_a_value_of_the_same_match():
    def gated(ops, x, up):
        return ops.binary("mul", ops.unary("relu", x), up)

    def squared(ops, x):
        y = ops.unary("relu", x)
        return ops.binary("mul", y, y)

    def scaled_by_the_sum(ops, x):
        total = ops.binary("add", x, x)
        return ops.rms_norm(total, total, 1e-5)

    assert fused_ops(squared, gated) == "unary binary"
    assert fused_ops(scaled_by_the_sum, add_norm) == "binary rms_norm"


def test_calls_that_use_a_communicator_keep_their_order():
    peers = Communicator.__new__(Communicator)

    def twice(ops, x, peers):
        return ops.all_reduce(ops.all_reduce(x, peers), peers)

    def model(ops, x):
        first, between = ops.all_reduce(x, peers), ops.all_reduce(x, peers)
        return ops.binary("add", ops.all_reduce(first, peers), between)

    def left(model):
        return [call.op for call in fuse(recorded(model), [Fusion("twice", twice)]).calls]

    assert left(lambda ops, x: twice(ops, x, peers)) == ["twice"]
    assert left(model) == [*3 * ["all_reduce"], "binary"]


def test_a_call_that_keeps_its_name_is_not_fused_twice():
    recording = recorded(lambda ops, x: ops.unary("exp", ops.unary("relu", ops.linear(x, WEIGHT))))
    calls = fuse(recording, 2 * [Fusion("linear", activated)]).calls
    assert [(call.op, call.args["kind"]) for call in calls] == [
        ("linear", "relu"),
        ("unary", "exp"),
    ]


def test_sections_say_what_crosses_their_borders():
    def model(ops, x):
        y = ops.linear(ops.unary("exp", x), WEIGHT)
        return ops.binary("add", ops.rms_norm(y, GAIN, 1e-5), x)

    recording = recorded(model)
    first, second = split(recording, lambda call, _: call.op == "linear")
    x, (y,) = recording.inputs["x"], recording.calls[1].outputs
    assert (first.reads, first.outputs) == ((x, WEIGHT), (y,))
    assert (second.reads, second.outputs) == ((y, GAIN, x), recording.outputs)
