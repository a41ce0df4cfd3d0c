from contextlib import closing

import psutil
import torch

from engine_cpu.device import CpuDevice
from tests.support.steps import start


def test_a_step_is_one_native_call(tiny_llama):
    with closing(start(tiny_llama)) as executor:
        assert executor.notes["kernels"].endswith("each step replayed in one native call")


def test_calls_without_a_kernel_are_named_at_start_up(tiny_llama):
    with closing(start(tiny_llama, attention_backend="reference")) as executor:
        assert executor.notes["kernels"].endswith("attend, write_kv run from Python")


def test_the_ops_with_kernels_include_sampling_but_no_view():
    native = CpuDevice("auto", 1).ops("float32").native()
    assert native >= {"linear", "moe", "sample", "logprobs", "edit_logits", "mask_logits"}
    assert native.isdisjoint({"narrow", "reshape", "cast"})


def test_closing_ends_the_threads():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    device = CpuDevice("auto", 4)
    ours = threads() - before
    device.close()
    assert len(ours) == 3
    assert not ours & threads()


def test_more_threads_than_cores_lose_no_task():
    ops = CpuDevice("auto", 16).ops("float32")
    matrix, x = torch.randn(700, 40), torch.randn(3, 40)
    weight = ops.pack(matrix, "float32")
    for scale in range(1, 300):
        torch.testing.assert_close(ops.linear(x * scale, weight) / scale, x @ matrix.T)


def test_quantising_keeps_zeros_constants_and_nans():
    ops = CpuDevice("auto", 1).ops("float32")
    matrix = torch.tensor([0.0, 0.5, -3.0, torch.nan])[:, None].repeat(1, 32)
    for format in ("int8", "int4"):
        unpacked = ops.pack(matrix, format).unpack()
        torch.testing.assert_close(unpacked, matrix, rtol=0.005, atol=0, equal_nan=True)
