"""Each fault is one that a real port might have. With none, all of this is right."""

from dataclasses import dataclass, replace

import torch

from engine.plugin import (
    COMPOSITES,
    PRIMITIVES,
    Attention,
    Bucket,
    Communicator,
    Device,
    GraphWrapper,
    Ops,
    Weight,
    record,
)


@dataclass(frozen=True, eq=False)
class Quantised(Weight):
    def unpack(self):
        return self.tensors[0] * self.tensors[1]


@dataclass(frozen=True, eq=False)
class Misread(Weight):
    """It unpacks to its first tensor, and the kernel sees its second."""


def quantise(matrix, levels):
    scales = (matrix.float().abs().amax(dim=1, keepdim=True) / levels).clamp(min=1e-30)
    return (matrix / scales).round().to(torch.int8), scales


class FaultyOps(Ops):
    quantizations = ("int8",)
    stored_kinds = ("Q6_K", "FP8", "MXFP4", "NVFP4")

    def __init__(self, dtype, fault):
        super().__init__(dtype, torch.device("cpu"))
        self.fault = fault
        self.scratch = torch.empty(2**20, dtype=dtype)

    def native(self):
        own = ("rms_norm", "add_rms_norm", "gated_act", "rope", "rope_write_kv")
        return frozenset((*PRIMITIVES, *own, "edit_logits", "mask_logits", "sample", "logprobs"))

    def pack(self, matrix, format):
        if format != "int8":
            return super().pack(matrix, format)
        levels = 15 if self.fault == "coarse weights" else 127
        return Quantised(tuple(matrix.shape), format, quantise(matrix, levels))

    def pack_quantized(self, matrix):
        shifted = replace(matrix, zeros=matrix.zeros + 1).unpack()
        if self.fault == "kernel's zero points off by one" and matrix.bits == 8:
            return Misread(tuple(shifted.shape), "int8", (matrix.unpack(), shifted))
        wrong = self.fault == "zero points off by one"
        return self.pack(shifted if wrong else matrix.unpack(), "float32")

    def pack_stored(self, pieces):
        first = pieces[0]
        if self.fault == "rounded blocks" and first.kind == "Q6_K":
            return self.pack(torch.cat([piece.unpack() for piece in pieces]), "int8")
        if self.fault == "swapped nibbles" and first.kind == "NVFP4":
            pieces = [replace(first, values=first.values << 4 | first.values >> 4), *pieces[1:]]
        if self.fault == "one scale a row" and first.kind == "FP8":
            pieces = [replace(first, scales=first.scales[:, :1]), *pieces[1:]]
        if self.fault == "pieces sorted by kind":
            pieces = sorted(pieces, key=lambda piece: piece.kind)
        return super().pack_stored(pieces)

    def offload(self, weight):
        if self.fault == "offload rounds" and weight.format == "float32":
            weight = replace(weight, tensors=(weight.tensors[0].bfloat16().float(),))
        return super().offload(weight)

    def linear(self, x, weight, bias=None):
        if self.fault == "ragged tail":
            x = x.clone()
            x[:, x.shape[1] // 32 * 32 :] = 0
        if self.fault == "ignored strides":
            x = x.as_strided(x.shape, (x.shape[1], 1))
        if isinstance(weight, Misread):
            weight = replace(weight, tensors=weight.tensors[1:])
        if weight.format == "int8":
            x = torch.mul(*quantise(x, 127)).to(x.dtype)
        wide = super().linear(x.float(), weight, None if bias is None else bias.float())
        if self.fault == "lost tile":
            wide[128:] = 0
        if self.fault == "narrow router":
            wide = wide.to(self.dtype)
        return wide.to(x.dtype)

    def narrow(self, x, start, stop):
        if self.fault == "narrow from the start":
            start, stop = 0, stop - start
        return super().narrow(x, start, stop)

    def top_k(self, x, k):
        if self.fault == "last among equals":
            values, indices = super().top_k(x.flip(-1), k)
            return values, x.shape[-1] - 1 - indices
        return super().top_k(x, k)

    def segment_linear(self, x, weight, segments, outputs, bias=None):
        if self.fault == "absent expert computed":
            segments = segments.clamp(min=0)
        return super().segment_linear(x, weight, segments, outputs, bias)

    def layer_norm(self, x, weight, bias, eps):
        return super().layer_norm(x, weight, None if self.fault == "no shift" else bias, eps)

    def weighted_sum(self, x, weights):
        if self.fault == "reversed expert weights":
            weights = weights.flip(1)
        return super().weighted_sum(x, weights)

    def unary(self, kind, x):
        if self.fault == "wrong gelu" and kind == "gelu":
            kind = "gelu_tanh"
        return super().unary(kind, x)

    def rms_norm(self, x, weight, eps):
        if self.fault == "write past the row" and x.stride(0) > x.shape[1]:
            x.as_strided((1,), (1,), x.storage_offset() + x.shape[1]).zero_()
        return super().rms_norm(x, weight, 1e-6 if self.fault == "fixed eps" else eps)

    def gated_act(self, kind, x):
        if self.fault == "swapped halves":
            x = x.roll(x.shape[1] // 2, dims=1)
        if self.fault == "crash":
            raise ZeroDivisionError("no tiles")
        result = super().gated_act(kind, x)
        if self.fault == "shared scratch":
            return self.scratch[: result.numel()].view(result.shape).copy_(result)
        return result

    def rope(self, x, positions, table):
        if self.fault == "interleaved rope":
            x = torch.cat([x[..., ::2], x[..., 1::2]], dim=-1)
        return super().rope(x, positions, table)

    def rope_write_kv(self, queries, keys, values, positions, table, attention, layer):
        if self.fault == "unrotated keys":
            self.write_kv(keys, values, attention, layer)
            return self.rope(queries, positions, table)
        return super().rope_write_kv(queries, keys, values, positions, table, attention, layer)

    def mask_logits(self, logits, rows, bits):
        if self.fault == "ignored token mask":
            return logits
        if self.fault == "masks whole words":
            logits.as_strided((1,), (1,), logits.storage_offset() + logits.numel()).fill_(
                -torch.inf
            )
        return super().mask_logits(logits, rows, bits)

    def sample(self, logits, settings):
        if settings is not None and self.fault == "top-k off by one":
            settings = settings.clone()
            settings[:, 1] += settings[:, 1] > 0
        if settings is not None and self.fault == "ignored min-p":
            settings = settings * torch.tensor([1, 1, 1, 0, 1])
        return super().sample(logits, settings)


class FaultyAttention(Attention):
    def __init__(self, spec, fault):
        self.spec, self.fault = spec, fault
        self.block_size = spec.block_size or 16
        self.block_bytes = (
            8 * spec.num_layers * self.block_size * spec.num_kv_heads * spec.head_size
        )
        self.frozen_lengths = None

    def allocate(self, num_blocks):
        spec = self.spec
        slots = num_blocks * self.block_size
        self.cache = torch.zeros(spec.num_layers, 2, slots, spec.num_kv_heads, spec.head_size)

    def write(self, layer, keys, values):
        slots = self.batch.device.slots.long()
        if self.fault == "counts on room" and (slots >= 0).sum() > self.cache.shape[2]:
            raise IndexError("more tokens than slots")
        live = slice(None) if self.fault == "padding writes KV" else slots >= 0
        self.cache[layer, :, slots[live]] = torch.stack([keys, values])[:, live].float()

    def forward(self, layer, queries):
        host, block = self.batch.host, self.block_size
        lengths = host.seq_lens if self.frozen_lengths is None else self.frozen_lengths
        output = torch.zeros_like(queries)
        for seq in range(host.counts[1]):
            start, stop = host.query_starts[seq : seq + 2]
            length = max(int(lengths[seq]), 1)
            table = torch.tensor(host.block_tables[seq, : -(-length // block)])
            if self.fault == "sorted blocks":
                table = table.sort().values
            slots = (table[:, None] * block + torch.arange(block)).flatten()
            if self.fault != "reads past the length":
                slots = slots[:length]
            if self.fault == "short context":
                slots = slots[:512]
            stored = self.cache[0 if self.fault == "wrong layer" else layer, :, slots]
            keys, values = stored.repeat_interleave(queries.shape[1] // stored.shape[2], dim=2)
            scores = torch.einsum("qhd,thd->hqt", queries[start:stop].float(), keys)
            last = torch.arange(length - (stop - start), length).clamp(min=0)[:, None]
            if self.fault == "ignored causal mask":
                last = length - 1
            scores = scores.masked_fill(torch.arange(len(slots)) > last, -torch.inf)
            weights = (scores * self.spec.scale).softmax(dim=-1)
            if self.fault == "unshifted softmax":
                weights = (scores * self.spec.scale).exp()
                weights /= weights.sum(dim=-1, keepdim=True)
            output[start:stop] = torch.einsum("hqt,thd->qhd", weights, values)
        return output


class FaultyGraphs(GraphWrapper):
    def __init__(self, ops, attention):
        self.ops, self.attention, self.fault = ops, attention, ops.fault
        self.several_outputs = self.fault == "replay swaps outputs"

    def buckets(self, limits):
        largest = Bucket.largest(limits)
        return [largest, replace(largest, tokens=limits.max_seqs, query_len=1)]

    def capture(self, step, bucket):
        recording = record(step, self.ops, COMPOSITES)
        inputs = dict(step.inputs)
        if self.fault == "stale positions":
            inputs["positions"] = inputs["positions"].clone()
        first_lengths, kept = [], {}
        embedded = {call.outputs[0] for call in recording.calls if call.op == "embed"}

        def replay():
            first_lengths.append(self.attention.batch.host.seq_lens.copy())
            if self.fault == "stale length":
                self.attention.frozen_lengths = first_lengths[0]
            values = {value: inputs[name] for name, value in recording.inputs.items()}
            for call in recording.calls:
                args = call.bind(values.__getitem__)
                args |= self.misread(call, args, kept.setdefault(call, args))
                if self.fault == "fusion drops positions" and call.args.get("a") in embedded:
                    args["b"] = 0.0
                result = getattr(self.ops, call.op)(**args)
                results = result if isinstance(result, tuple) else (result,)
                values.update(zip(call.outputs, results, strict=False))
            self.attention.frozen_lengths = None
            outputs = tuple(values[value] for value in recording.outputs)
            if self.several_outputs and recording.calls[-1].op == "add_rms_norm":
                outputs = outputs[::-1]
            return outputs if len(outputs) > 1 else outputs[0]

        return replay

    def misread(self, call, args, first):
        """The arguments that the fault changes. `first` are those of the first replay."""
        x = args.get("x")
        match self.fault, call.op:
            case "fusion drops bias", "linear":
                return {"bias": None}
            case "replay ignores the row stride", "rms_norm" if x.dim() == 2:
                return {"x": x.as_strided(x.shape, (x.shape[1], 1))}
            case "replay loses a view's offset", "narrow":
                return {"x": x.as_strided(x.shape, x.stride(), 0)}
            case "replay reshapes in place", "reshape":
                return {"x": x.as_strided(x.shape, torch.empty(x.shape).stride())}
            case "replay keeps its first experts", "segment_linear":
                first["segments"] = first["segments"].clone()
                return {"segments": first["segments"]}
            case "replay joins backwards", "concat":
                return {"parts": args["parts"][::-1]}
        return {}


class Averaging(Communicator):
    def all_reduce(self, x):
        return super().all_reduce(x) / self.group.size


class FaultyDevice(Device):
    def __init__(self, fault):
        self.fault = fault
        if fault == "no driver":
            raise OSError("libfaulty.so is missing")

    def free_memory(self):
        return 2**30

    def ops(self, dtype):
        return FaultyOps(getattr(torch, dtype), self.fault)

    def attention_priority(self, spec):
        return ["elsewhere", "fualty" if self.fault == "misspelt backend" else "faulty"]

    def graph_wrapper(self, ops, attentions):
        return FaultyGraphs(ops, attentions[0])

    def communicator(self, group):
        return (Averaging if self.fault == "averaged sum" else Communicator)(group, "gloo")

    def fetch(self, tensor):
        return super().fetch(tensor.float() if self.fault == "fetch converts" else tensor)
