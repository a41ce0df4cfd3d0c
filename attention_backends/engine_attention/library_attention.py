"""What the adapters for vendors' libraries share: shaping a step into batches that they take."""

from dataclasses import replace
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from engine.plugin import AttentionSpec, Batch, Device, SubBatch
from engine_attention.paged import PagedAttention, Part, in_parts, is_decode

_LONGEST_TILE = 256  # Keys. A kernel may read this far past a sequence's end.


class LibraryAttention(PagedAttention):
    """A subclass adds `attend`. It gets chunks as virtual batches, and never meets a stale NaN."""

    capturable = True
    decodes_apart = False
    """Decodes have a kernel of their own, so a mixed step is split."""

    def __init__(self, spec: AttentionSpec, device: Device, library: ModuleType) -> None:
        super().__init__(spec, device)
        self.library = library
        # Libraries give unseen slots a weight of 0, which a NaN survives.
        self._stale_nans = spec.shared_pages or self.keys_only
        self._reshapes = bool(spec.chunk or self._stale_nans)
        self.capturable_mixed = not (self._reshapes or self.decodes_apart)
        self._buffers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self.parts: list[Part] = []

    def attend(self, batch: Batch, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        """Attention for one of `parts`."""
        raise NotImplementedError

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        decode = is_decode(batch)
        self.parts = [(slice(None), batch)]
        if not self._reshapes and (decode or not self.decodes_apart):
            return
        live = SubBatch.of(batch)
        if len(live):
            width = -(-int(live.seq_lens.max()) // self.block_size)
            live = replace(live, block_tables=live.block_tables[:, :width])
            if self.spec.chunk:
                live = live.within_chunks(self.spec.chunk, self.block_size)
            if self._stale_nans:
                live = self._among_own_blocks(live)
        if decode:
            self.parts = [(slice(None), self._refilled(batch, live))]
        elif len(live):
            groups = live.by_phase() if self.decodes_apart else [live]
            self.parts = [group.upload(self.device) for group in groups if len(group)]

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        shape = self.spec.num_heads, self.spec.value_size or self.spec.head_size
        return in_parts(self.parts, lambda at, q: self.attend(at, layer, q, sinks), shape, queries)

    def _among_own_blocks(self, live: SubBatch) -> SubBatch:
        """Zero each last block that this step begins, and point the tables' unseen entries at the
        nearest block that is seen. Whatever a kernel then reads is finite."""
        size, cached = self.block_size, live.seq_lens - live.query_lens
        last = (live.seq_lens - 1) // size
        begun = np.flatnonzero(last * size >= cached)
        if len(begun):
            blocks = self.integers(live.block_tables[begun, last[begun]])
            self.zero_blocks(blocks)
        window = self.spec.window
        first = np.maximum(cached + 1 - window, 0) // size if window else np.zeros_like(last)
        columns = np.arange(live.block_tables.shape[1] + _LONGEST_TILE // size)
        columns = np.clip(columns, first[:, None], last[:, None])
        return replace(live, block_tables=np.take_along_axis(live.block_tables, columns, axis=1))

    def _refilled(self, batch: Batch, live: SubBatch) -> Batch:
        """The step with these lengths and tables, at addresses that a graph may have captured."""
        seqs, width = batch.host.block_tables.shape
        shape = 1 << (seqs - 1).bit_length(), batch.device.block_tables.stride(0)
        if shape not in self._buffers:
            where = self.device.torch_device
            tables = torch.zeros(shape, dtype=torch.int32, device=where)
            self._buffers[shape] = tables.new_zeros(shape[0]), tables
        lens, tables = self._buffers[shape][0][:seqs], self._buffers[shape][1][:seqs, :width]
        padding = 0, seqs - len(live)
        host_lens = np.pad(live.seq_lens, padding).astype(np.int32)
        host_tables = np.pad(live.block_tables[:, :width], (padding, (0, 0)))
        self.device.upload(host_lens, lens)
        tables[:, : host_tables.shape[1]].copy_(self.integers(host_tables))
        return Batch(
            batch.bucket,
            replace(batch.device, seq_lens=lens, block_tables=tables),
            replace(batch.host, seq_lens=host_lens, block_tables=host_tables),
        )
