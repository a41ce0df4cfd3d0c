"""What a plugin is held to. It all runs on the host."""

import torch
from torch import Tensor

from engine.plugin import Attention, AttentionSpec, Device, Ops, Weight, WeightFormat


class HostDevice(Device):
    def free_memory(self) -> int:
        return 0


class ReferenceOps(Ops):
    """Core's own, in float32. Given `tested`, a quantised matrix has the values that it packs."""

    def __init__(self, tested: Ops | None = None) -> None:
        super().__init__(torch.float32, torch.device("cpu"))
        self._tested = tested

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        if self._tested and format in self._tested.quantizations:
            return super().pack(self._tested.pack(matrix, format).unpack(), "float32")
        return super().pack(matrix.to(getattr(torch, format)), "float32")


class DenseAttention(Attention):
    """The textbook formula, in float64. It takes the layout from `batch.host`, so it can follow
    an attention on any device."""

    def __init__(self, spec: AttentionSpec, block_size: int) -> None:
        self.spec = spec
        self.block_size = block_size

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        shape = spec.num_layers, 2, num_blocks * self.block_size, spec.num_kv_heads, spec.head_size
        self._cache = torch.zeros(shape, dtype=torch.float64)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        live = int(self.batch.host.counts[0])
        slots = torch.tensor(self.batch.host.slots[:live], dtype=torch.int64)
        self._cache[layer, :, slots] = torch.stack([keys[:live], values[:live]]).double()

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        host, spec = self.batch.host, self.spec
        output = torch.zeros_like(queries)
        for seq in range(host.counts[1]):
            start, stop = host.query_starts[seq : seq + 2].tolist()
            positions = torch.arange(int(host.seq_lens[seq]))
            blocks = torch.tensor(host.block_tables[seq])[positions // self.block_size]
            slots = blocks * self.block_size + positions % self.block_size
            keys, values = self._cache[layer, :, slots]
            grouped = queries[start:stop].double().unflatten(1, (spec.num_kv_heads, -1))
            scores = torch.einsum("qkgd,tkd->kgqt", grouped, keys) * spec.scale
            future = positions > positions[start - stop :, None]
            weights = scores.masked_fill(future, -torch.inf).softmax(dim=-1)
            output[start:stop] = torch.einsum("kgqt,tkd->qkgd", weights, values).flatten(1, 2)
        return output
