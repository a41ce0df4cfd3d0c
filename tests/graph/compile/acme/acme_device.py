import math
import os
import sys
import time
from collections import Counter
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.plugin import Attention, Bucket, Compiler, Device, GraphWrapper, Ops

EVENTS = Counter()
"""What has happened in this process."""

FUSED = (
    *("add_rms_norm", "add_rms_norm_linear", "gated_act_linear"),
    *("rms_norm_rope", "rope_write_kv", "all_reduce_add_rms_norm"),
)


class AcmeOps(Ops):
    def __init__(self, dtype, fused):
        super().__init__(dtype, torch.device("cpu"))
        self._fused = frozenset(fused)
        for op in fused:
            setattr(self, op, self._counted(op))

    def native(self):
        return self._fused

    def _counted(self, op):
        def run(*args, **kwargs):
            EVENTS[op] += 1
            return getattr(Ops(self.dtype, self.device), op)(*args, **kwargs)

        return run

    def soft_cap(self, x):
        EVENTS["soft_cap"] += 1
        return 2 * torch.sigmoid(2 * x) - 1


def use_soft_cap(recording):
    """Its own op in place of tanh."""
    calls = [
        replace(call, op="soft_cap", args={"x": call.args["x"]})
        if call.op == "unary" and call.args["kind"] == "tanh"
        else call
        for call in recording.calls
    ]
    return replace(recording, calls=tuple(calls)), sum(call.op == "soft_cap" for call in calls)


class AcmeCompiler(Compiler):
    name = "acmecc"

    def passes(self):
        return [use_soft_cap]

    def factors(self):
        return {"firmware": os.environ.get("ACME_FIRMWARE", "1")}

    def compile(self, graph, inputs):
        EVENTS["compiled"] += 1
        if os.environ.get("ACME_STALL"):  # Until it is killed.
            print("stalled", file=sys.stderr, flush=True)
            time.sleep(600)
        shapes = [[n if isinstance(n, int) else None for n in each.shape] for each in inputs]
        return f"SHAPES = {shapes}\n{graph.code}".encode()

    def load(self, code):
        names = {"torch": torch, "device": torch.device, "inf": math.inf}
        exec(code, names)

        def run(*inputs):
            for tensor, shape in zip(inputs, names["SHAPES"], strict=True):
                assert tensor.is_contiguous()
                assert all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
            EVENTS["ran", names["SHAPES"][0][0]] += 1
            return names["forward"](None, *inputs)

        return run


class _Tape(TorchDispatchMode):
    """Like a device graph, it keeps the launches and their addresses, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.launches.append((op, args, kwargs or {}, tree_leaves(result)))
        return result

    def replay(self):
        for op, args, kwargs, targets in self.launches:
            for target, result in zip(targets, tree_leaves(op(*args, **kwargs)), strict=True):
                target.copy_(result)


class AcmeGraphs(GraphWrapper):
    captures_compiled = True

    def __init__(self, ops):
        self._ops = ops

    def buckets(self, limits):
        sizes = (n for n in (1, 4, 16) if n <= limits.max_seqs)
        return [Bucket(n, n, n, 1, limits.max_model_len) for n in sizes]

    def capture(self, step, bucket):
        with _Tape() as tape:
            result = step.run(self._ops)
        kind = "full" if step.inputs else "piecewise", "mixed" if bucket.query_len > 1 else "decode"

        def replay():
            EVENTS[kind] += 1
            tape.replay()
            return result

        return replay


class DenseAttention(Attention):
    """It reads every length on the device."""

    capturable = True

    def __init__(self, spec, mixed):
        self.spec, self.capturable_mixed, self.block_size = spec, mixed, spec.block_size or 16
        self._slot = spec.num_kv_heads, spec.head_size
        self.block_bytes = 8 * spec.num_layers * self.block_size * math.prod(self._slot)

    def allocate(self, num_blocks):
        slots = num_blocks * self.block_size + 1  # Padding goes to the last.
        self._cache = torch.zeros(self.spec.num_layers, 2, slots, *self._slot)

    def write(self, layer, keys, values):
        self._cache[layer][:, self.batch.device.slots.long()] = torch.stack([keys, values])

    def forward(self, layer, queries):
        arrays, size = self.batch.device, self.block_size
        rows, ends = torch.arange(len(queries)), arrays.query_starts[1:]
        seqs = (rows[:, None] >= ends).sum(1).clamp(max=len(ends) - 1)
        places = torch.arange(arrays.block_tables.shape[1] * size)
        visible = places <= (rows + (arrays.seq_lens - ends)[seqs]).clamp(min=0)[:, None]
        slots = arrays.block_tables[seqs][:, places // size] * size + places % size
        keys, values = self._cache[layer][:, slots].where(visible[..., None, None], 0)
        grouped = queries.unflatten(1, (self.spec.num_kv_heads, -1))
        scores = torch.einsum("tkgd,tpkd->tkgp", grouped, keys) * self.spec.scale
        weights = scores.where(visible[:, None, None], -math.inf).softmax(-1)
        return torch.einsum("tkgp,tpkd->tkgd", weights, values).flatten(1, 2)


class AcmeDevice(Device):
    def __init__(self, options):
        self.options = options

    def free_memory(self):
        return 4 << 30

    def ops(self, dtype):
        return AcmeOps(getattr(torch, dtype), FUSED if self.options.fused else ())

    def attention_priority(self, spec):
        return ["reference" if self.options.captures == "nothing" else "acme"]

    def graph_wrapper(self, ops, attentions):
        return AcmeGraphs(ops) if self.options.graphs else GraphWrapper()

    def compiler(self):
        return AcmeCompiler()
