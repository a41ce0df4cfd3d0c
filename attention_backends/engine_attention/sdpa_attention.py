"""Encoders through torch's fused attention. A sequence is wholly in its step: nothing is kept."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import functional

from engine.plugin import Attention, AttentionSpec, Batch, Device, SubBatch


class SdpaAttention(Attention):
    """One call for all the sequences whose lengths are within a power of two of each other."""

    def __init__(self, spec: AttentionSpec, device: Device) -> None:
        self.spec, self._device = spec, device
        self.block_size = spec.block_size or 16
        # What the blocks would take, so that no more of them are planned than for other backends.
        elements = 2 * spec.num_layers * self.block_size * spec.num_kv_heads * spec.head_size
        self.block_bytes = elements * getattr(torch, spec.dtype).itemsize

    def allocate(self, num_blocks: int) -> None:
        pass

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        live = SubBatch.of(batch)
        classes = np.ceil(np.log2(live.query_lens))
        self._groups = []
        for members in (classes == each for each in np.unique(classes)):
            firsts, lens = live.first_rows[members, None], live.query_lens[members, None]
            places = np.arange(lens.max())
            # Padding repeats a sequence's last row, and so repeats that row's result.
            rows = self._upload(firsts + np.minimum(places, lens - 1))
            mask = None if lens.min() == lens.max() else self._upload(places < lens)[:, None, None]
            self._groups.append((rows, mask))

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        # Copies: the caller may reuse their memory before `forward`.
        self._stored = [(keys[rows], values[rows]) for rows, _ in self._groups]

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        stored, self._stored = self._stored, []
        out = queries.new_zeros(queries.shape)
        for (rows, mask), pair in zip(self._groups, stored, strict=True):
            q, k, v = (each.transpose(1, 2) for each in (queries[rows], *pair))
            out[rows] = functional.scaled_dot_product_attention(
                q, k, v, mask, scale=self.spec.scale, enable_gqa=q.shape != k.shape
            ).transpose(1, 2)
        return out

    def _upload(self, array: ndarray) -> Tensor:
        tensor = torch.empty_like(torch.from_numpy(array), device=self._device.torch_device)
        self._device.upload(array, tensor)
        return tensor
