"""The reference backend's cache and computation. Lengths come from the host, so it never syncs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Attention, AttentionSpec


class ReferenceAttention(Attention):
    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        self.spec = spec
        self._device = device
        fp8 = spec.kv_dtype == "fp8"
        self._dtype: torch.dtype = torch.float8_e4m3fn if fp8 else getattr(torch, spec.kv_dtype)
        self.block_size = spec.block_size or 16 * spec.compression
        self._keys = self.block_size // spec.compression  # in a block
        # Kept as bytes, since torch cannot index fp8 on every device.
        halves = 1 if spec.kind in ("mla", "indexer") else 2
        head_bytes = spec.head_size * self._dtype.itemsize
        self._block = spec.num_layers, self._keys, halves, spec.num_kv_heads, head_bytes
        self.block_bytes = int(np.prod(self._block))

    def allocate(self, num_blocks: int) -> None:
        shape = num_blocks, self.block_bytes
        self.share(torch.empty(shape, dtype=torch.uint8, device=self._device))

    def share(self, memory: Tensor) -> None:
        self.memory = memory
        self._cache = memory.unflatten(1, self._block)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        host, every = self.batch.host, self.spec.compression
        rows: slice | Tensor = slice(host.counts[0])
        if self.spec.partial or every > 1:  # This waits for the device, as nothing else here does.
            kept = (host.slots >= 0) & ((host.slots + 1) % every == 0)
            rows = torch.from_numpy(np.flatnonzero(kept)).to(self._device)
        slots = self.batch.device.slots[rows].long() // every
        # fp8 has no infinity: what is too large would become NaN.
        largest = torch.finfo(self._dtype).max if self._dtype.itemsize == 1 else torch.inf
        new = torch.stack([keys, values][: self._block[2]], dim=1)[rows]
        stored = new.float().clamp(-largest, largest).to(self._dtype).view(torch.uint8)
        self._cache[:, layer][slots // self._keys, slots % self._keys] = stored

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        return self._attend(layer, queries, sinks, selected, None)

    def forward_with_bias(self, layer: int, queries: Tensor, bias: Tensor) -> Tensor:
        return self._attend(layer, queries, None, None, bias)

    def _attend(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None,
        selected: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        spec = self.spec
        size = spec.value_size or spec.head_size
        output = queries.new_zeros(*queries.shape[:2], size + spec.partial, dtype=torch.float32)
        for rows, positions, stored, visible in self._sequences(layer):
            if selected is not None:
                groups = positions // spec.selected_group
                chosen = (selected[rows, :, None] == groups).any(dim=1)
                if spec.selected_group > 1:  # The queries are at the last of the positions.
                    chosen |= groups == (positions[-len(chosen) :, None] + 1) // spec.selected_group
                visible = visible & chosen
            scores = self._scores(queries[rows], stored)
            if bias is not None:  # An encoder's queries are at all of the positions.
                reach = bias.shape[1] // 2
                places = (positions - positions[:, None]).clamp(-reach, reach) + reach
                scores = scores + bias[:, places].view(scores.shape)
            if spec.soft_cap:
                scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
            scores = scores.masked_fill(~visible, -torch.inf)
            total = scores.logsumexp(dim=-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.view(spec.num_kv_heads, -1, 1, 1))
            weights = (scores - total.clamp(min=torch.finfo().min)).exp()
            mixed = torch.einsum("kgqt,tkd->kgqd", weights, stored[:, -1, :, :size])
            mixed = torch.cat([mixed, total], dim=-1) if spec.partial else mixed
            output[rows] = mixed.flatten(0, 1).transpose(0, 1)
        return output if spec.partial else output.to(queries.dtype)

    def select(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        assert self.spec.top_k is not None
        output = queries.new_full((len(queries), self.spec.top_k), -1, dtype=torch.int32)
        for rows, positions, stored, visible in self._sequences(layer):
            by_head = functional.relu(self._scores(queries[rows], stored)[0])
            scores = torch.einsum("hqt,qh->qt", by_head, weights[rows].float())
            ranked = scores.masked_fill(~visible, -torch.inf).sort(descending=True, stable=True)
            best = ranked.indices[:, : self.spec.top_k].sort().values
            output[rows, : best.shape[1]] = positions[best].where(visible.gather(1, best), -1).int()
        return output

    def compress(self, layer: int, scores: Tensor, values: Tensor) -> Tensor:
        self.write(layer, scores, values)
        window, output = self.spec.window or 0, scores.new_zeros(scores.shape[::2])
        group = window // self.spec.num_heads
        for (rows, positions, stored, _), length in zip(
            self._sequences(layer), self.batch.host.seq_lens.tolist(), strict=False
        ):
            first, begin = length - (rows.stop - rows.start), length - len(positions)
            for end in range(first // group * group + group, length + 1, group):
                at = torch.arange(max(end - window, 0), end, device=self._device)
                own = stored[at - begin, :, (at - end + window) // group]
                output[rows.stop - length + end - 1] = (own[:, 0].softmax(0) * own[:, 1]).sum(0)
        return output

    def _scores(self, queries: Tensor, stored: Tensor) -> Tensor:
        """[kv_heads, heads in a group, queries, keys]"""
        grouped = queries.float().unflatten(1, (self.spec.num_kv_heads, -1))
        return torch.einsum("qkgd,tkd->kgqt", grouped, stored[:, 0]) * self.spec.scale

    def _sequences(self, layer: int) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """For each: its rows, the positions that any of them may see, those positions' keys and
        values, [positions, halves, kv_heads, head_size], and which row sees which."""
        spec, host, arrays = self.spec, self.batch.host, self.batch.device
        starts = host.query_starts.tolist()
        for seq, length in enumerate(host.seq_lens[: host.counts[1]].tolist()):
            rows = slice(starts[seq], starts[seq + 1])
            first = length - (rows.stop - rows.start)
            begin = max(first + 1 - spec.window, 0) if spec.window else 0
            begin = max(begin, first - first % spec.chunk) if spec.chunk else begin
            positions = torch.arange(begin, length // spec.compression, device=self._device)
            blocks = arrays.block_tables[seq, positions // self._keys].long()
            stored = self._cache[:, layer][blocks.clamp(min=0), positions % self._keys]
            held = blocks >= 0
            own = torch.arange(first + 1, length + 1, device=self._device)[:, None]
            own = own // spec.compression - 1
            last = own if arrays.lookahead is None else own + arrays.lookahead[rows, None]
            visible = held & ((positions <= last) | (spec.kind == "encoder"))
            if spec.window:
                visible &= positions > own - spec.window
            if spec.window and spec.kind == "encoder":
                visible &= positions < own + spec.window
            if spec.chunk:
                visible &= positions // spec.chunk == own // spec.chunk
            stored = stored.view(self._dtype).float().where(held[:, None, None, None], 0)
            yield rows, positions, stored, visible
