"""The paged cache that the native kernels read: keys and values, or recurrent states."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from engine.plugin import Attention, AttentionSpec
from engine_cpu._native import PANEL, Format, KvCache, Scoring, Sequences, States, group_bytes
from engine_cpu.kernels import ABSENT, groups_in, rows_of
from engine_cpu.pages import map_pages

if TYPE_CHECKING:
    from engine.plugin import Ops


class CpuAttention(Attention):
    """A block holds all layers, so a short request touches a few huge pages, not one a layer."""

    block_size = PANEL
    capturable = in_order = True

    def __init__(self, spec: AttentionSpec, ops: Ops) -> None:
        self.spec = spec
        self._ops = ops
        self._keys_only = spec.kind in ("mla", "indexer")
        self._fp8 = spec.kv_dtype == "fp8"
        self._format = Format.bfloat16 if self._fp8 else Format[spec.kv_dtype]
        if spec.recurrent:
            self.block_size = spec.block_size or PANEL
            self._layer_bytes = 4 * spec.num_heads * spec.head_size * (spec.state_size or 0)
        else:
            half = groups_in(spec.head_size) * group_bytes(self._format) >> self._fp8
            if spec.compression > 1:
                self.block_size = spec.block_size or PANEL * spec.compression
            self._columns = self.block_size // spec.compression
            halves = spec.num_kv_heads * (1 if self._keys_only else 2)
            self._layer_bytes = halves * half * self._columns // PANEL
        self.block_bytes = spec.num_layers * self._layer_bytes

    def allocate(self, num_blocks: int) -> None:
        self.share(map_pages(num_blocks * self.block_bytes).view(num_blocks, self.block_bytes))

    # NumPy, since a torch copy of this size would wake torch's own threads.

    def read_blocks(self, blocks: np.ndarray) -> Tensor:
        return torch.from_numpy(self.memory.numpy()[blocks])

    def write_blocks(self, blocks: np.ndarray, data: Tensor) -> None:
        self.memory.numpy()[blocks] = data.numpy()

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._ops.write_kv(keys.float(), values.float(), self, layer)

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        sinks = None if sinks is None else sinks.float()
        selected = None if selected is None else selected.int()
        result = self._ops.attend(queries.float(), self, layer, sinks, selected)
        return result if self.spec.partial else result.to(queries.dtype)

    def forward_with_bias(self, layer: int, queries: Tensor, bias: Tensor) -> Tensor:
        return self._ops.attend_with_bias(queries.float(), bias, self, layer).to(queries.dtype)

    def select(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        return self._ops.select_keys(queries.float(), weights.float(), self, layer)

    def compress(self, layer: int, scores: Tensor, values: Tensor) -> Tensor:
        return self._ops.compress(scores.float(), values.float(), self, layer).to(scores.dtype)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        return self._ops.convolve(x.float(), taps.float(), self, layer).to(x.dtype)

    def scan(self, layer: int, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return self._ops.scan(x.float(), decay.float(), b.float(), c.float(), self, layer)

    def delta_rule(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        strengths: Tensor,
    ) -> Tensor:
        q, k, v, logs, gains = (x.float() for x in (queries, keys, values, log_decay, strengths))
        return self._ops.delta_rule(q, k, v, logs, gains, self, layer).to(values.dtype)

    # What the kernels are given

    def cache(self, layer: int) -> KvCache:
        spec = self.spec
        stored = self._format, spec.num_kv_heads, spec.head_size, self._keys_only, self._fp8
        data, stride = self._place(layer)
        return KvCache(data, stride, *stored, spec.compression, self._columns)

    def context(self, layer: int) -> tuple[KvCache, Sequences, Scoring]:
        spec = self.spec
        mask = spec.window or 0, spec.chunk or 0, spec.kind != "encoder"
        groups = spec.compression, spec.selected_group
        scoring = Scoring(spec.scale, spec.soft_cap or 0, *mask, spec.partial, *groups)
        return self.cache(layer), self._sequences(), scoring

    def states(self, layer: int) -> tuple[States, Sequences]:
        return States(*self._place(layer), self.block_size), self._sequences()

    def _place(self, layer: int) -> tuple[int, int]:
        return self.memory.data_ptr() + layer * self._layer_bytes, self.memory.stride(0)

    def _sequences(self) -> Sequences:
        batch = self.batch.device
        return Sequences(
            rows_of(batch.query_starts),
            rows_of(batch.seq_lens, live=batch.counts[1].data_ptr()),
            rows_of(batch.block_tables),
            ABSENT if batch.lookahead is None else rows_of(batch.lookahead),
        )
