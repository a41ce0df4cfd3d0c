"""The adapter for FlashInfer, which plans each step on the host.

Decodes use its prefill wrapper too. That is the kernel of its tensor-core decode, it takes any
GQA group, and it alone keeps its plan safe while the host runs a step ahead of the device.

Its `fa3` kernels, for Hopper, are the faster on prompts. They neither split keys nor pack a group's
heads into a tile, so decodes and a few tokens after a long context stay with `fa2`.
"""

from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin import AttentionSpec, Batch, Device
from engine_attention.library_attention import LibraryAttention
from engine_attention.paged import is_decode

_FEW_QUERIES = 64  # Half of a tile of `fa3`.
_WORKSPACE_BYTES = 256 << 20  # For the partial results of split keys.
# It holds nothing between calls, and a device runs those in order, so all its layers share it.
_workspaces: WeakValueDictionary[Device, Tensor] = WeakValueDictionary()


class FlashInferAttention(LibraryAttention):
    """A graph can be captured for decode buckets only: `prepare` refills the buffers it reads."""

    layout = "HND"

    def __init__(self, spec: AttentionSpec, device: Device, library: ModuleType) -> None:
        super().__init__(spec, device, library)
        self.capturable_mixed = False
        # With an fp8 cache, `fa3` wants fp8 queries too.
        self.decodes_apart = self._has_fa3 = self.gpu.capability[0] == 9 and spec.kv_dtype != "fp8"
        self._make_wrapper = library.BatchPrefillWithPagedKVCacheWrapper
        if (workspace := _workspaces.get(device)) is None:
            workspace = _workspaces[device] = device.pages(_WORKSPACE_BYTES)
        self._workspace = workspace
        self._eager: dict[tuple[int, str], Any] = {}  # A wrapper holds one part's plan.
        self._replayable: dict[tuple[int, int], Any] = {}
        self._plans: dict[int, tuple[Any, int]] = {}  # By a part's id: its wrapper and live rows.

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        self._plans = {
            id(part): self._plan(part, place, is_decode(batch))
            for place, (_, part) in enumerate(self.parts)
        }

    def _plan(self, part: Batch, place: int, replayable: bool) -> tuple[Any, int]:
        host, bucket = part.host, part.bucket
        if replayable:
            # A wrapper takes 24 MB and has a fixed batch size, so buckets share powers of two.
            seqs = 1 << (bucket.seqs - 1).bit_length()
            wrapper = self._replayable_wrapper(seqs, part.device.block_tables.stride(0))
            starts = np.minimum(np.arange(seqs + 1), bucket.seqs)
            lens = np.maximum(host.seq_lens, 1)  # A padding row attends to one slot of any block.
        else:
            seqs = int(host.counts[1])
            starts, lens = host.query_starts[: seqs + 1], host.seq_lens[:seqs]
            wrapper = self._eager_wrapper(place, np.diff(starts), lens)
        if not (rows := int(starts[-1])):
            return wrapper, 0

        pages = -(-lens // self.block_size)
        tables = host.block_tables[: len(lens), : pages.max()]
        used = tables[np.arange(tables.shape[1]) < pages[:, None]]
        page_ids = self.integers(used)  # Given host memory, the wrapper would wait for this copy.
        spare = (0, seqs - len(lens))  # Sequences with no queries and no pages.
        wrapper.plan(
            _on_host(starts),
            _on_host(np.pad(np.pad(pages, spare).cumsum(), (1, 0))),
            page_ids,
            _on_host(np.pad((lens - 1) % self.block_size + 1, spare)),
            self.spec.num_heads,
            self.spec.num_kv_heads,
            self.spec.head_size,
            self.block_size,
            causal=self.spec.kind != "encoder",
            window_left=(self.spec.window or 0) - 1,
            logits_soft_cap=self.spec.soft_cap,
            sm_scale=self.spec.scale,
            q_data_type=getattr(torch, self.spec.dtype),
            kv_data_type=self.kv_dtype,
        )
        return wrapper, rows

    def attend(self, batch: Batch, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        out, (wrapper, rows) = queries.new_empty(queries.shape), self._plans[id(batch)]
        if rows:
            cache = tuple(pages.transpose(1, 2) for pages in self.pages(layer))
            wrapper.run(queries[:rows], cache, out=out[:rows])
        return out

    def _eager_wrapper(self, place: int, query_lens: ndarray, lens: ndarray) -> Any:
        """Not its "auto", which may take cuDNN and then builds a graph for each new shape."""
        whole_prompts = query_lens.max(initial=0) > 1 and (query_lens == lens).all()
        long = query_lens.sum() > _FEW_QUERIES * len(lens)
        kernels = "fa3" if self._has_fa3 and (whole_prompts or long) else "fa2"
        if (place, kernels) not in self._eager:
            wrapper = self._make_wrapper(self._workspace, self.layout, backend=kernels)
            self._eager[place, kernels] = wrapper
        return self._eager[place, kernels]

    def _replayable_wrapper(self, seqs: int, table_width: int) -> Any:
        if (seqs, table_width) not in self._replayable:
            self._replayable[seqs, table_width] = self._make_wrapper(
                self._workspace,
                self.layout,
                use_cuda_graph=True,
                qo_indptr_buf=self._buffer(seqs + 1),
                paged_kv_indptr_buf=self._buffer(seqs + 1),
                paged_kv_indices_buf=self._buffer(seqs * table_width),
                paged_kv_last_page_len_buf=self._buffer(seqs),
                backend="fa2",
                max_total_num_rows=seqs,
            )
        return self._replayable[seqs, table_width]

    def _buffer(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=self.device.torch_device)


def _on_host(array: ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32))
