"""Adapters for the three generations of FlashAttention, which page their caches differently."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import AttentionSpec, Batch, Bucket, Device
from engine_attention.library_attention import LibraryAttention
from engine_attention.paged import is_decode
from engine_attention.triton_attention import triton_attend

# FlashAttention 4's usual tile on Hopper: rows of one KV head's queries, and keys.
_TILE_ROWS = _TILE_KEYS = 128


def _options(spec: AttentionSpec, unbounded: int | None = -1) -> dict[str, Any]:
    return {
        "softmax_scale": spec.scale,
        "causal": spec.kind != "encoder",
        "window_size": (spec.window - 1 if spec.window else unbounded, unbounded),
        "softcap": spec.soft_cap or 0.0,
    }


class FlashAttention2(LibraryAttention):
    block_size = 256  # It takes only multiples of this.
    decodes_apart = True  # Only their kernel splits the keys.

    def attend(self, batch: Batch, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        arrays, bucket = batch.device, batch.bucket
        if is_decode(batch):
            decoded: Tensor = self.library.flash_attn_with_kvcache(
                queries[:, None],
                *self.pages(layer),
                cache_seqlens=arrays.seq_lens,
                block_table=arrays.block_tables,
                **_options(self.spec),
            )
            return decoded[:, 0]
        out: Tensor = self.library.flash_attn_varlen_func(
            queries,
            *self.pages(layer),
            cu_seqlens_q=arrays.query_starts,
            cu_seqlens_k=functional.pad(arrays.seq_lens.cumsum(0, dtype=torch.int32), (1, 0)),
            # Told 1, it assumes one token for every sequence, which padding breaks.
            max_seqlen_q=max(bucket.query_len, 2),
            max_seqlen_k=bucket.context,
            block_table=arrays.block_tables,
            **_options(self.spec),
        )
        return out


class FlashAttention3(LibraryAttention):
    """It serves MLA too: the part of a query that meets the latent goes in as `qv`."""

    def attend(self, batch: Batch, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        arrays, (keys, values), latent = batch.device, self.pages(layer), None
        if size := self.spec.value_size:
            latent, queries = queries[..., :size], queries[..., size:]
            values, keys = keys[..., :size], keys[..., size:]
        out: Tensor = self.library.flash_attn_with_kvcache(
            queries,
            keys,
            values,
            qv=latent,
            cache_seqlens=arrays.seq_lens,
            page_table=arrays.block_tables,
            cu_seqlens_q=arrays.query_starts,
            max_seqlen_q=batch.bucket.query_len,
            **_options(self.spec),
        )
        return out


class FlashAttention4(LibraryAttention):
    """It splits keys only on Blackwell. On Hopper one processor reads a KV head's whole context, so
    a step with few sequences would leave most of them idle. Such steps go to our own kernel."""

    def __init__(self, spec: AttentionSpec, device: Device, library: ModuleType) -> None:
        super().__init__(spec, device, library)
        self._never_splits = self.gpu.capability[0] == 9
        if self._never_splits:
            self.layout = "HND"  # Ours needs it, and theirs takes any strides.

    def attend(self, batch: Batch, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        arrays, bucket = batch.device, batch.bucket
        if self._never_splits and self._needs_splits(bucket):
            return triton_attend(self, batch, layer, queries, sinks)
        out_and_log_sums: tuple[Tensor, Tensor | None] = self.library.flash_attn_varlen_func(
            queries,
            *self.pages(layer),
            cu_seqlens_q=arrays.query_starts,
            max_seqlen_q=bucket.query_len,
            max_seqlen_k=bucket.context,
            seqused_k=arrays.seq_lens,
            page_table=arrays.block_tables,
            learnable_sink=sinks,
            num_splits=0,  # Its own choice; the default is never to split.
            **_options(self.spec, unbounded=None),
        )
        return out_and_log_sums[0]

    def _needs_splits(self, bucket: Bucket) -> bool:
        spec = self.spec
        context = min(each for each in (bucket.context, spec.window, spec.chunk) if each)
        one_tile = bucket.query_len * spec.num_heads <= _TILE_ROWS * spec.num_kv_heads
        idle = bucket.seqs * spec.num_kv_heads < self.gpu.processors
        return one_tile and idle and context > 4 * _TILE_KEYS


BY_MODULE: dict[str, type[LibraryAttention]] = {
    "flash_attn": FlashAttention2,
    "flash_attn_interface": FlashAttention3,
    "flash_attn.cute": FlashAttention4,
}
