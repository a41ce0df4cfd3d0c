"""Adapters for the libraries that have only a part of MLA: decoding, or the sparse form."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import AttentionSpec, Batch, Device, SubBatch
from engine_attention.library_attention import LibraryAttention
from engine_attention.paged import PagedAttention, Part, in_parts, is_decode
from engine_attention.sparse_attention import find_slots
from engine_attention.triton_attention import triton_attend

_LATENT, _ROPE = 512, 64
_WORKSPACE_BYTES = 128 << 20
_SPARSE_QUERIES = 1024  # At a time: each is padded to as many as 128 heads, of 1 KiB twice.


class _Decoder(LibraryAttention):
    """The library takes a step's decodes, and our Triton kernel its extends and prefills."""

    decodes_apart = True

    def attend(self, batch: Batch, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        if not is_decode(batch):
            return triton_attend(self, batch, layer, queries)
        lens = batch.device.seq_lens.clamp(min=1)  # A padding row attends to one slot of any block.
        return self.decode(batch, self.pages(layer)[0], queries.contiguous(), lens)

    def decode(self, batch: Batch, pages: Tensor, queries: Tensor, lens: Tensor) -> Tensor:
        raise NotImplementedError


class FlashMla(_Decoder):
    block_size = 64
    _layer = math.inf

    def attend(self, batch: Batch, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        if is_decode(batch):
            # A step's first call plans, on the device. From `prepare`, a graph would not replan.
            if layer <= self._layer:
                self._plan, _ = self.library.get_mla_metadata()
            self._layer = layer
        return super().attend(batch, layer, queries, sinks)

    def decode(self, batch: Batch, pages: Tensor, queries: Tensor, lens: Tensor) -> Tensor:
        out_and_log_sums: tuple[Tensor, Tensor] = self.library.flash_mla_with_kvcache(
            queries[:, None],
            pages,
            batch.device.block_tables,
            lens,
            _LATENT,
            self._plan,
            softmax_scale=self.spec.scale,
        )
        return out_and_log_sums[0][:, 0]


class _FlashInferDecoder(_Decoder):
    def __init__(self, spec: AttentionSpec, device: Device, library: ModuleType) -> None:
        super().__init__(spec, device, library)
        self.workspace = device.pages(_WORKSPACE_BYTES)  # It must begin as zeros.


class FlashInferMla(_FlashInferDecoder):
    block_size = 64

    def decode(self, batch: Batch, pages: Tensor, queries: Tensor, lens: Tensor) -> Tensor:
        out: Tensor = self.library.trtllm_batch_decode_with_kv_cache_mla(
            query=queries[:, None],
            kv_cache=pages[:, :, 0],
            workspace_buffer=self.workspace,
            qk_nope_head_dim=128,  # Before absorption: it plays no part in dense attention.
            kv_lora_rank=_LATENT,
            qk_rope_head_dim=_ROPE,
            block_tables=batch.device.block_tables.contiguous(),
            seq_lens=lens,
            max_seq_len=batch.bucket.context,
            bmm1_scale=self.spec.scale,
            backend="trtllm-gen",
        )
        return out[:, 0]


class CutlassMla(_FlashInferDecoder):
    """Its kernel has DeepSeek V3's 128 heads and unscaled softmax built in."""

    block_size = 128
    _HEADS, _SCALE = 128, (128 + _ROPE) ** -0.5

    def __init__(self, spec: AttentionSpec, device: Device, library: ModuleType) -> None:
        super().__init__(spec, device, library)
        self._wrappers: dict[int, Any] = {}

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        for _, part in self.parts:
            if is_decode(part) and part.bucket.seqs not in self._wrappers:
                self._wrappers[part.bucket.seqs] = self._planned(part.bucket.seqs)

    def decode(self, batch: Batch, pages: Tensor, queries: Tensor, lens: Tensor) -> Tensor:
        seqs, heads, _ = queries.shape
        scaled = queries * (self.spec.scale / self._SCALE)
        out: Tensor = self._wrappers[seqs].run(
            query=functional.pad(scaled, (0, 0, 0, self._HEADS - heads)),
            kv_cache=pages[:, :, 0],
            kv_len=lens,
            page_table=batch.device.block_tables.contiguous(),
        )
        return out[:, :heads].contiguous()

    def _planned(self, seqs: int) -> Any:
        """A plan fixes only the batch size: each run brings its own lengths and tables."""
        ones = torch.ones(seqs, dtype=torch.int32)
        starts = torch.arange(seqs + 1, dtype=torch.int32)
        wrapper = self.library.BatchMLAPagedAttentionWrapper(self.workspace, backend="cutlass")
        wrapper.plan(
            metadata=self.library.MLAPlanMetadata.dense(starts, ones[:, None] - 1, ones),
            num_heads=self._HEADS,
            head_dim_ckv=_LATENT,
            head_dim_kpe=_ROPE,
            page_size=self.block_size,
            causal=False,
            sm_scale=self._SCALE,
            q_data_type=self.kv_dtype,
            kv_data_type=self.kv_dtype,
        )
        return wrapper


class FlashMlaSparse(PagedAttention):
    """Its prefill kernel serves decodes too: the other one needs a cache in its own fp8 format."""

    block_size = 64
    capturable = True

    def __init__(self, spec: AttentionSpec, device: Device, library: ModuleType) -> None:
        super().__init__(spec, device)
        self._library = library

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        self._parts: list[Part] = [(slice(None), batch)]
        if batch.host.counts[0] > _SPARSE_QUERIES and not is_decode(batch):
            pieces = SubBatch.of(batch).cut_to_fit(_SPARSE_QUERIES)
            self._parts = [piece.upload(self.device) for piece in pieces]

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        assert selected is not None
        heads, keys = self.spec.num_heads, self.pages(layer)[0].flatten(0, 1)

        def run(batch: Batch, queries: Tensor, selected: Tensor) -> Tensor:
            slots = find_slots(batch, selected, self.block_size)
            results: tuple[Tensor, ...] = self._library.flash_mla_sparse_fwd(
                functional.pad(queries, (0, 0, 0, -heads % 64)),
                keys,
                functional.pad(slots, (0, -slots.shape[1] % 128), value=-1)[:, None],
                self.spec.scale,
            )
            return results[0][:, :heads].contiguous()

        return in_parts(self._parts, run, (heads, _LATENT), queries, selected)
