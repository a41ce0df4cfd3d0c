"""A device whose buffers are not tensors, and which has only a few ops."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from engine.plugin import Bucket, Fusion, LoweredGraphs, LoweredOps, Ops, Step

CPU, ROWS = torch.device("cpu"), 6
REFERENCE = Ops(torch.float32, CPU)
RANDOM = torch.Generator().manual_seed(0)
MATRIX, GAIN = torch.randn(8, 8, generator=RANDOM), torch.randn(4, generator=RANDOM)


@dataclass
class Buffer:
    data: np.ndarray


def linear_relu(ops, x, weight):
    return ops.unary("relu", ops.linear(x, weight))


def two_products(ops, a, b, c):
    return ops.binary("mul", ops.binary("mul", a, b), c)


class FewOps(LoweredOps):
    fusions = (Fusion("linear_relu", linear_relu), Fusion("not_lowered", two_products))

    def __init__(self):
        super().__init__(torch.float32, CPU)
        self.events, self.rows = Counter(), set()
        self.lowerings = {
            "linear": lambda x, weight, bias: self._made("linear", x.data @ weight.data.T),
            "linear_relu": lambda x, weight: self._made("fused", (x.data @ weight.data.T).clip(0)),
            "unary": lambda kind, x: self._made("relu", x.data.clip(0)),
            "binary": lambda kind, a, b: self._made("mul", a.data * b.data),
            "narrow": lambda x, start, stop: Buffer(x.data[..., start:stop]),
        }

    def accepts(self, call):
        return super().accepts(call) and call.args.get("kind") in (None, "relu", "mul")

    def to_device(self, tensor):
        assert tensor.is_contiguous()
        self.events["up"] += 1
        return Buffer(tensor.numpy().copy())

    def to_host(self, buffer):
        self.events["down"] += 1
        return torch.from_numpy(buffer.data.copy())

    def _made(self, name, data):
        self.events[name] += 1
        self.rows.add(len(data))
        return Buffer(data)


def model_on(ops, kind):
    weight = ops.pack(MATRIX, "float32")

    def model(ops, x):
        y = ops.unary("relu", ops.linear(x, weight))
        z = ops.gated_act(kind, ops.linear(y, weight))
        return ops.binary("mul", ops.binary("mul", z, ops.narrow(y, 2, 6)), GAIN)

    return model


def captured(kind, static_shapes=False):
    ops, counts = FewOps(), torch.zeros(3, dtype=torch.int32)
    step = Step(model_on(ops, kind), {"x": torch.zeros(ROWS, 8)}, {"x": "tokens"}, counts)
    graphs = LoweredGraphs(ops)
    graphs.static_shapes = static_shapes
    replay = graphs.capture(step, Bucket(ROWS, 1, 1, ROWS, ROWS))

    def check(live):
        ops.events.clear()
        ops.rows.clear()
        counts[0], x = live, step.inputs["x"].normal_(generator=RANDOM)
        torch.testing.assert_close(replay()[:live], model_on(REFERENCE, kind)(REFERENCE, x[:live]))
        return ops

    return check, graphs


def test_a_replay_copies_only_its_input_and_its_result():
    check, graphs = captured("relu")
    for _ in range(2):
        assert check(4).events == {"up": 1, "fused": 1, "linear": 1, "relu": 1, "mul": 3, "down": 1}
    assert graphs.describe() == "replayed on the device"


def test_a_call_that_the_device_lacks_runs_on_the_host_and_is_named():
    check, graphs = captured("gelu")
    assert check(4).events == {"up": 2, "fused": 1, "linear": 1, "mul": 3, "down": 2}
    assert graphs.describe().endswith("with unary on the host")


@pytest.mark.parametrize(
    ("static", "live", "rows"), [(False, 2, 2), (False, 0, 1), (True, 2, ROWS)]
)
def test_lowerings_get_the_live_rows_unless_shapes_are_static(static, live, rows):
    check, _ = captured("gelu", static)
    assert check(live).rows == {rows}


def test_eager_ops_come_from_the_same_lowerings():
    ops, x = FewOps(), torch.randn(8, 3, generator=RANDOM).T
    assert ops.native() == {"linear", "unary", "binary", "narrow"}
    expected = model_on(REFERENCE, "gelu")(REFERENCE, x)
    torch.testing.assert_close(model_on(ops, "gelu")(ops, x), expected)
    assert (ops.events["linear"], ops.events["relu"], ops.events["mul"]) == (2, 1, 3)


def test_a_packed_matrix_is_on_the_device_alone():
    weight = FewOps().pack(MATRIX, "float16")
    assert (weight.tensors, weight.nbytes) == ((), 128)
    assert torch.equal(weight.unpack(), MATRIX.half())
