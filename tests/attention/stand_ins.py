"""Stand-ins for the vendors' libraries: their signatures and limits, and their documented results.

Signatures are those of flash-attn 2.8.3, its `hopper` folder, flash-attn-4 4.0.0b43,
flashinfer-python 0.7.8 and amd-aiter 0.1.7. An argument that is not modelled is left out, after the
last one that an adapter may pass by position, so passing it fails.
"""

from itertools import pairwise
from types import ModuleType

import torch

from engine_attention import hardware

HALVES = (torch.float16, torch.bfloat16)


def module(name, **members):
    made = ModuleType(name)
    vars(made).update(members)
    return made


def attend(q, k, v, starts, lens, tables, scale, causal, window=(-1, -1), softcap=0, sinks=None):
    """Pages are NHD; the masks end at the last key. Rows of no sequence are NaN."""
    assert q.dtype in HALVES
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert k.shape == (*v.shape[:3], q.shape[2])
    assert len(starts) - 1 == len(lens) == len(tables)
    scale, size = q.shape[2] ** -0.5 if scale is None else scale, k.shape[1]
    left, right = (torch.inf if side in (-1, None) else side for side in window)
    out = q.new_full((*q.shape[:2], v.shape[3]), torch.nan)
    for (begin, end), length, table in zip(pairwise(starts.tolist()), lens, tables, strict=True):
        assert len(table) * size >= length
        # They read whole tiles, here of two pages, and give the unseen values a weight of 0.
        tiles = table[: (length + 2 * size - 1) // (2 * size) * 2]
        keys, values = (
            x.float()[tiles].flatten(0, 1).repeat_interleave(q.shape[1] // x.shape[2], dim=1)
            for x in (k, v)
        )
        scores = torch.einsum("qhd,khd->qhk", q[begin:end].float(), keys) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        position, own = torch.arange(len(keys)), torch.arange(begin - end, 0)[:, None] + length
        seen = (position >= own - left) & (position <= own + (0 if causal else right))
        scores = scores.masked_fill(~(seen & (position < length))[:, None], -torch.inf)
        total = scores.logsumexp(dim=2, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks[:, None])
        out[begin:end] = torch.einsum("qhk,khd->qhd", (scores - total).exp(), values)
    return out


def check_indices(*tensors):
    assert all(x.dtype == torch.int32 and x.stride(-1) == 1 for x in tensors)


def check_flash(q, k, page_multiple=1):
    assert k.dtype == q.dtype
    assert k.shape[1] % page_multiple == 0
    assert q.shape[-1] % 8 == 0
    assert q.shape[-1] <= 256


def flash_attn_2():
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        *, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, block_table=None,
    ):  # fmt: skip
        check_flash(q, k, page_multiple=256)
        check_indices(cu_seqlens_q, cu_seqlens_k, block_table)
        lens = cu_seqlens_k.diff()
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        assert lens.max() <= max_seqlen_k
        assert max_seqlen_q > 1 or len(q) == len(lens), "it reshapes q to one token a sequence"
        options = softmax_scale, causal, window_size, softcap
        return attend(q, k, v, cu_seqlens_q, lens, block_table, *options)

    def flash_attn_with_kvcache(
        q, k_cache, v_cache,
        *, cache_seqlens=None, block_table=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        check_flash(q, k_cache, page_multiple=256)
        check_indices(cache_seqlens, block_table)
        seqs, length, _heads, _size = q.shape
        starts = torch.arange(seqs + 1) * length
        layout = starts, cache_seqlens, block_table
        options = softmax_scale, causal, window_size, softcap
        return attend(q.flatten(0, 1), k_cache, v_cache, *layout, *options).view_as(q)

    return module(
        "flash_attn",
        flash_attn_varlen_func=flash_attn_varlen_func,
        flash_attn_with_kvcache=flash_attn_with_kvcache,
    )


def flash_attn_3():
    def flash_attn_with_kvcache(
        q, k_cache, v_cache,
        *, qv=None, cache_seqlens=None, page_table=None, cu_seqlens_q=None, max_seqlen_q=None,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        check_flash(q, k_cache)
        check_indices(cache_seqlens, page_table, cu_seqlens_q)
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        layout = cu_seqlens_q, cache_seqlens, page_table
        if qv is not None:  # A score is q . k + qv . v
            assert q.shape[2] <= 64
            assert qv.shape[2] == v_cache.shape[3] >= 256
            q, k_cache = torch.cat([q, qv], dim=2), torch.cat([k_cache, v_cache], dim=3)
        return attend(q, k_cache, v_cache, *layout, softmax_scale, causal, window_size, softcap)

    return module(
        "flash_attn_interface",
        flash_attn_with_kvcache=flash_attn_with_kvcache,
        flash_attn_varlen_func=None,  # It takes no page table.
    )


def flash_attn_4():
    def flash_attn_varlen_func(
        q, k, v,
        *, cu_seqlens_q=None, max_seqlen_q=None, max_seqlen_k=None, seqused_k=None, page_table=None,
        softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None,
        softcap=0.0, num_splits=1,
    ):  # fmt: skip
        check_flash(q, k)
        check_indices(cu_seqlens_q, seqused_k, page_table)
        assert num_splits <= 1 or hardware.identify(q.device).capability[0] in (10, 11)
        assert all(stride * k.itemsize % 16 == 0 for stride in k.stride()[:-1]), "it would copy"
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        assert seqused_k.max() <= max_seqlen_k
        options = softmax_scale, causal, window_size, softcap, learnable_sink
        return attend(q, k, v, cu_seqlens_q, seqused_k, page_table, *options), None

    return module("flash_attn.cute", flash_attn_varlen_func=flash_attn_varlen_func)


def aiter(name="aiter.ops.triton.attention.unified_attention"):
    def unified_attention(
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
        window_size, block_table, softcap, q_descale, k_descale, v_descale, *, sinks=None,
    ):  # fmt: skip
        assert (causal, q_descale) == (True, None)
        check_indices(cu_seqlens_q, seqused_k, block_table)
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        assert seqused_k.max() <= max_seqlen_k
        if k.dtype.itemsize == 1:
            k, v = k.float() * k_descale, v.float() * v_descale
        options = softmax_scale, causal, window_size, softcap, sinks
        out.copy_(attend(q, k, v, cu_seqlens_q, seqused_k, block_table, *options))

    return module(name, unified_attention=unified_attention)


class BatchPrefillWithPagedKVCacheWrapper:
    """With `use_cuda_graph`, a plan is copied into the given buffers and `run` reads only those."""

    def __init__(
        self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False, qo_indptr_buf=None,
        paged_kv_indptr_buf=None, paged_kv_indices_buf=None, paged_kv_last_page_len_buf=None,
        *, backend="auto", max_total_num_rows=None,
    ):  # fmt: skip
        assert float_workspace_buffer.nbytes >= 128 << 20
        assert use_cuda_graph or max_total_num_rows is None
        assert backend in ("fa2", "fa3"), '"auto" may take cuDNN, which is not modelled'
        self.backend = backend
        self.layout, self.graph, self.max_rows = kv_layout, use_cuda_graph, max_total_num_rows
        self.arrays = (
            qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf
        )  # fmt: skip

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len,
        num_qo_heads, num_kv_heads, head_dim_qk, page_size,
        *, causal=False, sm_scale=None, window_left=-1, logits_soft_cap=None,
        q_data_type=torch.float16, kv_data_type=None,
    ):  # fmt: skip
        arrays = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        check_indices(*arrays)
        assert head_dim_qk in (64, 128, 256, 512)
        if self.backend == "fa3":
            assert hardware.identify(qo_indptr.device).capability[0] == 9
            assert head_dim_qk <= 256
            assert (kv_data_type or q_data_type) == q_data_type, "fp8 keys need fp8 queries"
        last = paged_kv_last_page_len[paged_kv_indptr.diff() > 0]
        assert ((last >= 1) & (last <= page_size)).all()
        if self.graph:
            self.max_rows = self.max_rows or qo_indptr[-1]
            assert qo_indptr[-1] <= self.max_rows
            assert len(qo_indptr) == len(self.arrays[0]), "the batch size is fixed"
            for buffer, array in zip(self.arrays, arrays, strict=True):
                buffer[: len(array)] = array
        else:
            self.arrays = arrays
        self.query = (int(qo_indptr[-1]), num_qo_heads, head_dim_qk), q_data_type
        self.page = (page_size, num_kv_heads, head_dim_qk), kv_data_type or q_data_type
        self.options = sm_scale, causal, (window_left, -1), logits_soft_cap

    def run(self, q, paged_kv_cache, *, out=None):
        k, v = (x.transpose(1, 2) if self.layout == "HND" else x for x in paged_kv_cache)
        assert (q.shape, q.dtype) == (out.shape, out.dtype) == self.query
        assert (k.shape[1:], k.dtype) == self.page
        starts, page_starts, pages, last = self.arrays
        tables = [pages[begin:end] for begin, end in pairwise(page_starts.tolist())]
        lens = (page_starts.diff() - 1).clamp(min=0) * k.shape[1] + last
        return out.copy_(attend(q, k, v, starts, lens, tables, *self.options))


def flashinfer():
    return module(
        "flashinfer", BatchPrefillWithPagedKVCacheWrapper=BatchPrefillWithPagedKVCacheWrapper
    )
