"""Steps whose views, broadcasts and fusions the op cases cannot show, since those are one call."""

import gc
import time

import psutil
import pytest
import torch

from engine.plugin import Bucket, Ops, Step, record
from engine_cpu._native import kernel_sets
from engine_cpu.arena import Arena, heap_bytes
from engine_cpu.coverage import has_kernel
from engine_cpu.device import CpuDevice
from engine_cpu.fusion import rewrite
from engine_cpu.replay import Replay

ROWS, WIDTH = 70, 96
REFERENCE = Ops(torch.float32, torch.device("cpu"))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def views(ops, matrix, x, ids):
    heads = ops.narrow(ops.reshape(x, (4, 24)), 3, 19)
    normed = ops.rms_norm(heads, normal(16), 1e-5)
    turned = ops.rope(ops.narrow(normed, 8, 16), ids, normal(4, 8))
    best, _ = ops.top_k(ops.cast(heads, torch.float32), 3)
    joined = ops.concat([turned, best, ops.reduce("max", heads), ops.gated_act("relu", heads)])
    return ops.concat([ops.reshape(joined, (80,)), ops.reshape(heads, (64,))])


def broadcasts(ops, matrix, x, ids):
    y = ops.reshape(x, (2, 3, 16))
    for shape in ((2, 1, 16), (1, 3, 1), (2, 1, 1), (1, 1, 1)):
        size = shape[0] * shape[1] * shape[2]
        y = ops.binary("add", y, ops.reshape(ops.narrow(x, 5, 5 + size), shape))
    for shape in ((16,), (3, 1), (2, 1, 16), (1, 2, 3, 16), ()):
        y = ops.binary("mul", y, normal(*shape))
    looked_up = ops.take_rows(normal(4), ops.take_rows(torch.tensor([3, 1, 0, 2]).int(), ids))
    y = ops.binary("sub", ops.reshape(y, (WIDTH,)), ops.reshape(looked_up, (1,)))
    return ops.binary("div", y, ops.unary("exp", normal(WIDTH)))


def norm_without_a_kernel(ops, matrix, x, ids):
    normed = ops.layer_norm(ops.reshape(x, (3, 32)), normal(3, 1), normal(32), 1e-5)
    return ops.unary("tanh", ops.linear(normed, matrix(75, 32), normal(75)))


def encoder_mlp(ops, matrix, x, ids):
    y = ops.layer_norm(ops.binary("add", x, ops.unary("silu", x)), normal(96), normal(96), 1e-5)
    inner = ops.unary("gelu", ops.linear(y, matrix(75, WIDTH), normal(75)))
    return ops.binary("add", ops.linear(inner, matrix(WIDTH, 75)), y)


def experts(ops, matrix, x, ids):
    x = ops.rms_norm(x, normal(WIDTH), 1e-5)
    weights, chosen = ops.top_k(ops.narrow(x, 0, 5), 2)
    mixed = ops.moe("silu", x, chosen, weights, matrix(5 * 64, WIDTH), matrix(5 * WIDTH, 32))
    return ops.binary("add", mixed, ops.linear(x, matrix(WIDTH, WIDTH)))


def adapters(ops, matrix, x, ids):
    def adapted(x, outputs, padded):
        base = ops.linear(x, matrix(outputs, x.shape[1]), normal(outputs))
        down, up = matrix(96, x.shape[1], adapter=True), matrix(3 * padded, 32, adapter=True)
        return ops.lora(base, x, ops.take_rows(torch.arange(-1, 3).int(), ids), down, up)

    return adapted(ops.gated_act("silu", adapted(x, 128, 128)), 75, 96)


STEPS = views, broadcasts, norm_without_a_kernel, encoder_mlp, experts, adapters


class Captured:
    def __init__(self, function, format="float32", isa="auto", threads=2):
        self.device = CpuDevice(isa, threads)
        self.ops, self.weights = self.device.ops("float32"), {}
        self.inputs = {"x": torch.zeros(ROWS, WIDTH), "ids": torch.zeros(ROWS, dtype=torch.int32)}

        def matrix(*shape, adapter=False):
            if shape not in self.weights:
                values = normal(*shape) / shape[1] ** 0.5
                if adapter and shape[1] == 32:  # A padded rank, and modules along the diagonal.
                    values[:32], values[32:64, :17], values[64:128, 9:] = 0, 0, 0
                self.weights[shape] = self.ops.pack(
                    values, "bfloat16" if adapter and format == "int8" else format
                )
            return self.weights[shape]

        self.step = Step(
            lambda ops, **inputs: function(ops, matrix, **inputs),
            self.inputs,
            dict.fromkeys(self.inputs, "tokens"),
            torch.zeros(3, dtype=torch.int32),
        )
        self.wrapper = self.device.graph_wrapper(self.ops, [])
        self.replay = self.wrapper.capture(self.step, Bucket(ROWS, 1, 1, ROWS, ROWS))

    def __call__(self, x, ids):
        self.step.counts[0] = live = len(x)
        self.inputs["x"][:live], self.inputs["x"][live:] = x, torch.nan
        self.inputs["ids"][:live] = ids
        return self.replay()[:live].clone()


@pytest.mark.parametrize("isa", [kernels.name for kernels in kernel_sets()])
@pytest.mark.parametrize(
    ("function", "format"),
    [(each, "float32") for each in STEPS]
    + [(each, format) for each in STEPS[2:] for format in ("bfloat16", "float16", "int8", "int4")],
)
def test_a_step_is_one_call_that_is_right_and_batch_invariant(function, format, isa):
    run = Captured(function, format, isa, threads=3)
    x, ids = normal(ROWS, WIDTH), (normal(ROWS) * 9).int() % 4
    got = run(x, ids)
    assert "one native call" in run.wrapper.describe()
    assert torch.equal(got, run.step.run(run.ops)), "fusing changed the bits"
    expected = run.step.run(REFERENCE)
    assert (got - expected).norm() / expected.norm() < (
        1e-6 if format in ("float32", "float16") else 0.02
    )
    for rows in (slice(0, 1), slice(5, 8), slice(20, 41)):
        assert torch.equal(got[rows], run(x[rows], ids[rows]))
    run.device.close()


@pytest.mark.parametrize(
    ("function", "stages"),
    [
        (encoder_mlp, "unary layer_norm linear linear binary"),
        (experts, "rms_norm top_k segment_linear segment_linear weighted_sum linear binary"),
        (adapters, "take_rows lora linear linear take_rows lora linear"),  # One encodes the input.
    ],
)
def test_a_profile_names_each_stage_that_fusion_leaves(function, stages):
    run = Captured(function, "int8")
    run(normal(3, WIDTH), 1)
    stop = run.device.profile()
    before = time.monotonic_ns()
    for _ in range(2):
        run(normal(3, WIDTH), 1)
    spans = stop()
    assert [span.name for span in spans] == 2 * stages.split()
    moments = [before, *(at for s in spans for at in (s.start, s.start + s.duration))]
    assert moments == sorted(moments)
    assert moments[-1] <= time.monotonic_ns()
    run(normal(3, WIDTH), 1)
    assert stop() == []


def test_values_of_many_sizes_share_a_few_buffers():
    def growing(ops, matrix, x, ids):
        for _ in range(300):
            x = ops.concat([x, ops.reduce("mean", x)])
        return x

    run, sizes = Captured(growing), []
    arena = Arena(lambda size: sizes.append(size) or heap_bytes(size), run.step.counts)
    recording = rewrite(record(run.step, run.ops, has_kernel))
    Replay(run.device._kernels, run.ops, recording, run.inputs, arena)
    assert sum(sizes) < 16 * max(sizes)


def test_dropping_a_step_and_its_weights_unmaps_them_although_the_ops_remain():
    run = Captured(encoder_mlp)
    ops, mapped = run.ops, psutil.Process().memory_info
    gc.collect()
    before = mapped().vms
    device = run.device  # noqa: F841 - its threads' stacks stay mapped
    del run
    gc.collect()
    assert before - mapped().vms > 2 * 60 << 20  # A slab of weights, and one of activations.
    assert torch.equal(ops.pack(normal(5, 7), "float32").unpack(), normal(5, 7))
