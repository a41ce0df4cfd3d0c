"""One kernel, an attention with a cache of its own, and a replay of the recording."""

import torch

from engine.plugin import Attention, Bucket, Device, GraphWrapper, Ops, host_resources, record


class HooksOps(Ops):
    def rms_norm(self, x, weight, eps):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class GatheringAttention(Attention):
    def __init__(self, spec):
        self.spec = spec
        self.block_size = spec.block_size or 16
        self._shape = (spec.num_kv_heads, spec.head_size)
        self.block_bytes = (
            2 * spec.num_layers * self.block_size * self._shape[0] * self._shape[1] * 4
        )

    def allocate(self, num_blocks):
        self._cache = torch.zeros(
            self.spec.num_layers, 2, num_blocks * self.block_size, *self._shape
        )

    def write(self, layer, keys, values):
        slots = self.batch.device.slots.long()
        live = slots >= 0
        self._cache[layer, 0, slots[live]] = keys[live]
        self._cache[layer, 1, slots[live]] = values[live]

    def forward(self, layer, queries):
        host, size = self.batch.host, self.block_size
        result = torch.zeros_like(queries)
        for seq in range(host.counts[1]):
            first, end = host.query_starts[seq : seq + 2].tolist()
            positions = torch.arange(int(host.seq_lens[seq]))
            blocks = self.batch.device.block_tables[seq, positions // size].long()
            cached = self._cache[layer][:, blocks * size + positions % size]
            keys, values = cached.repeat_interleave(self.spec.num_heads // self._shape[0], dim=2)
            scores = torch.einsum("qhd,khd->hqk", queries[first:end], keys) * self.spec.scale
            scores.masked_fill_(positions > positions[first - end :, None], -torch.inf)
            result[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return result


class Interpreter(GraphWrapper):
    def __init__(self, ops):
        self._ops = ops

    def buckets(self, limits):
        seqs = min(limits.max_seqs, 4)
        return [Bucket(seqs, seqs, seqs, 1, limits.max_model_len)]

    def capture(self, step, bucket):
        recording = record(step, self._ops, keep={"rms_norm"})

        def replay():
            tensors = {value: step.inputs[name] for name, value in recording.inputs.items()}
            for call in recording.calls:
                result = getattr(self._ops, call.op)(**call.bind(tensors.__getitem__))
                results = result if isinstance(result, tuple) else [result]
                tensors.update(zip(call.outputs, results, strict=False))  # `write_kv` gives None.
            return tensors[recording.outputs[0]]

        return replay

    def describe(self):
        return "interpreted"


class HooksDevice(Device):
    dtypes = ("float32",)

    def ops(self, dtype):
        return HooksOps(getattr(torch, dtype), self.torch_device)

    def free_memory(self):
        return host_resources().free_bytes

    def attention_priority(self, spec):
        return ["gathering"]

    def graph_wrapper(self, ops, attentions):
        return Interpreter(ops)
