"""Compile, for a GPU that is not there, the kernels that the ops and the attention would launch.

    python -m tests.triton_ops.compile_for TARGET WORKLOAD...

prints each compiled kernel's resources as JSON. The real launchers run on tensors without data,
so the tiles and the specialisation are those of a real launch, and reading a tensor back raises.
It is a program of its own because a process either interprets Triton or compiles it.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.plugin import AttentionSpec, Bucket, Limits
from engine.worker.buffers import Addressing, StepBuffers
from engine_attention import hardware
from engine_attention.backends import TritonBackend
from engine_attention.triton_attention import TritonAttention
from engine_attention.tuning import Tuner
from engine_triton.ops import TritonOps
from tests.support.stored_weights import random_stored
from tools.gpu_check.shapes import LAYERS

_EXPERT = (1536, 2048), (2048, 768)
ENCODERS = {
    "modernbert": (12, 12, 64, {"kind": "encoder", "window": 65}),
    "mpnet": (12, 12, 64, {"kind": "encoder", "bias_reach": 128}),
}
META = torch.device("meta")
DEVICE = SimpleNamespace(
    torch_device=META, largest_allocation=None, upload=lambda source, target: None
)


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=META)


def attention(dtype, kv_dtype, heads, kv_heads, head_size, mode=None):
    heads, kv_heads, head_size = int(heads), int(kv_heads), int(head_size)
    ops = TritonOps(getattr(torch, dtype), META)
    spec = AttentionSpec(1, heads, kv_heads, head_size, 0.1, dtype, kv_dtype)
    cache = TritonAttention(spec, DEVICE)
    cache.tuner.invariant = mode == "invariant"
    cache.allocate(1000)
    buffers = StepBuffers(DEVICE, Limits(8192, 256, 256, 8192), [Addressing(cache.block_size)])
    table = empty(8192, head_size, dtype=torch.float32)
    decodes = [Bucket(n, n, n, 1, context) for n in (1, 3, 16, 256) for context in (1, 300, 8192)]
    for bucket in [*decodes, Bucket(2, 1, 1, 2, 4096), Bucket(8192, 32, 32, 4001, 4001)]:
        view = buffers.view(bucket)
        cache.prepare(view.batch)
        qkv = empty(bucket.tokens, heads + 2 * kv_heads, head_size, dtype=ops.dtype)
        q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
        ops.write_kv(ops.rope(k, view.inputs["positions"], table), v, cache, 0)
        q = ops.rope_write_kv(q, k, v, view.inputs["positions"], table, cache, 0)
        ops.rms_norm_rope(q, empty(head_size, dtype=q.dtype), 1e-6, view.inputs["positions"], table)
        ops.attend(q, cache, 0)


def layer(dtype, name):
    heads, groups, size, rest = (LAYERS | ENCODERS)[name]
    spec = AttentionSpec(1, heads, groups, size, 0.1, dtype, dtype, **rest)
    cache, dtype, wide = TritonBackend().create(spec, DEVICE), getattr(torch, dtype), torch.float32
    cache.share(empty(1000, cache.block_bytes + 256, dtype=torch.uint8)[:, 256:])
    limits, extras = Limits(8192, 256, 256, 8192), ["lookahead"] * spec.lookahead
    buffers = StepBuffers(DEVICE, limits, [Addressing(cache.block_size)], extras)
    for bucket in Bucket(1, 1, 1, 1, 8192), Bucket(4001, 32, 32, 4001, 4001):
        cache.prepare(buffers.view(bucket).batch)
        rows = bucket.tokens
        queries, keys = (
            empty(rows, heads, size, dtype=dtype),
            empty(rows, groups, size, dtype=dtype),
        )
        if spec.kind == "conv":
            cache.convolve(0, keys[:, 0], empty(spec.state_size + 1, size, dtype=wide))
        elif spec.kind == "ssm":
            b = empty(rows, groups, spec.state_size, dtype=wide)
            cache.scan(0, queries.float(), empty(rows, heads, dtype=wide), b, b)
        elif spec.kind == "delta":
            for decays in 1, spec.state_size:
                logs = empty(rows, heads, decays, dtype=wide)
                cache.delta_rule(0, keys, keys, queries, logs, empty(rows, heads, dtype=wide))
        elif spec.kind == "compressor":
            cache.compress(0, keys, keys)
        elif spec.kind == "indexer":
            cache.select(0, queries, empty(rows, heads, dtype=dtype))
        elif spec.bias_reach:
            cache.write(0, keys, keys)
            cache.forward_with_bias(0, queries, empty(heads, 2 * spec.bias_reach + 1, dtype=wide))
        else:
            cache.write(0, keys, keys)
            sinks = empty(heads, dtype=wide) if spec.sinks else None
            selected = empty(rows, spec.top_k, dtype=torch.int32) if spec.top_k else None
            cache.forward(0, queries, sinks, selected)


class EveryCandidate(Tuner):
    def choose(self, key, candidates, launch):
        for candidate in candidates:
            launch(candidate)
        return candidates[0]


def experts(dtype, format):
    """Qwen3-30B-A3B's, with all that is before and after them."""
    ops = TritonOps(getattr(torch, dtype), META, EveryCandidate())
    gate_up, down = (quantized(ops, format, 16 * outputs, inputs) for outputs, inputs in _EXPERT)
    for count in 1, 3, 4096:
        x, logits = empty(count, 2048, dtype=ops.dtype), empty(count, 256, dtype=ops.dtype)
        correction = empty(256, dtype=torch.float32)
        chosen, shares = ops.route(logits, 8, "sigmoid", True, 2.5, correction, (8, 4))
        outputs = ops.experts("silu", x[:, None], chosen, gate_up, down, 1536)
        ops.mix_rms_norm(outputs, shares, x, x[0], 1e-6, x)
        ops.weighted_sum(outputs, shares)
        ops.sinkhorn(empty(count, 4, 4, dtype=torch.float32), 20, 1e-6)


def dense(dtype):
    ops = TritonOps(getattr(torch, dtype), META, EveryCandidate(invariant=True))
    weight = ops.pack(empty(28672, 4096, dtype=ops.dtype), dtype)
    for count in 1, 3, 16, 64, 200, 1000, 4096:
        ops.linear_gated_act("silu", empty(count, 4096, dtype=ops.dtype), weight, None)
    for count in 1, 4096:
        ops.linear_float32(empty(count, 4096, dtype=ops.dtype), weight, None)


def quantized(ops, format, outputs, inputs):
    """`format` may be a kind of stored weight, such as Q4_K or FP8_blocks."""
    if format in (*ops.quantizations, "bfloat16"):
        return ops.pack(empty(outputs, inputs, dtype=ops.dtype), format)
    sample = ops.pack_stored([random_stored(format.replace("8_", "8 "), 16, inputs)])
    return replace(sample, shape=(outputs, inputs))


def linear(dtype, format, outputs, inputs):
    ops = TritonOps(getattr(torch, dtype), META)
    weight = quantized(ops, format, int(outputs), int(inputs))
    for rows in 1, 2, 15, 16, 17, 64, 256, 257, 4096:
        ops.linear(ops.embed(empty(rows, dtype=torch.int32), weight), weight)


def linear_tiles(dtype, format, outputs, inputs):
    """All that the tuner may try."""
    ops = TritonOps(getattr(torch, dtype), META, EveryCandidate())
    weight = quantized(ops, format, int(outputs), int(inputs))
    for rows in 1, 8, 16, 32, 64, 256, 4096:
        ops.linear(empty(rows, int(inputs), dtype=ops.dtype), weight)


def rows(dtype, hidden, intermediate):
    ops = TritonOps(getattr(torch, dtype), META)
    for count in 1, 3, 16, 4096:
        x, gain = empty(count, int(hidden), dtype=ops.dtype), empty(int(hidden), dtype=ops.dtype)
        ops.add_rms_norm(ops.rms_norm(x, gain, 1e-5), x, gain, 1e-5)
        ops.layer_norm(x, gain, gain, 1e-5)
        for kind in "silu", "gelu", "gelu_tanh", "relu":
            ops.gated_act(kind, empty(count, 2 * int(intermediate), dtype=ops.dtype))


def sample(vocabulary):
    ops = TritonOps(torch.bfloat16, META)
    for count in 1, 3, 16:
        logits = empty(count, int(vocabulary), dtype=torch.float32)
        ops.sample(logits, None)
        ops.sample(logits, empty(count, 5, dtype=torch.float32))
        ints = partial(empty, count, dtype=torch.int32)
        ops.edit_logits(logits, ints(2), empty(count, 2, dtype=torch.float32))
        ops.edit_logits_from(logits, ints(8192, 3), ints(3), count)
        ops.mask_logits(logits, ints(), ints(-(-int(vocabulary) // 32)))
        ops.feed_tokens(ints(), ints())


def spilled(kernel):
    """Bytes of stack on NVIDIA; spilled vector registers on AMD."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def is_staged(kernel):
    """Whether a thread writes to shared memory on the way to the tensor cores."""
    before = re.split(r"mma(?:\.sync|_async)", kernel.asm.get("ptx", ""))[:-1]
    return any("st.shared" in part or "stmatrix" in part for part in before)


def compile_workloads(name, workloads):
    """Yield (workload, compiled kernel) pairs."""
    if name.startswith("sm_"):
        target = GPUTarget("cuda", int(name[3:]), 32)
        gpu = hardware.Gpu("nvidia", 132, capability=divmod(target.arch, 10))
    else:
        target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
        gpu = hardware.Gpu("amd", 304, gfx=name)
    hardware.identify = lambda device: gpu
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    launched = {}

    def compile_only(function, grid):
        def launch(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            launched[kernel.hash] = kernel

        return launch

    triton.JITFunction.__getitem__ = compile_only
    for workload in workloads:
        kind, *arguments = workload.split(":")
        kinds = dense, attention, layer, experts, linear, linear_tiles, rows, sample
        {each.__name__: each for each in kinds}[kind](*arguments)
        yield from ((workload, kernel) for kernel in launched.values())
        launched.clear()


if __name__ == "__main__":
    report = [
        {
            "workload": workload,
            "name": k.name,
            "triton": triton.__version__,
            "shared": k.metadata.shared,
            "spilled": spilled(k),
            "staged": is_staged(k),
            "pipelined": "async_copy" in k.asm["ttgir"],
        }
        for workload, k in compile_workloads(sys.argv[1], sys.argv[2:])
    ]
    json.dump(report, sys.stdout)
