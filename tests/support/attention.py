"""Checking an attention backend against dense attention."""

import numpy as np
import torch

from engine.plugin import AttentionSpec, Bucket, Limits, StepPlan
from engine.worker.buffers import Addressing, StepBuffers
from tests.support.interpreter import HostDevice

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def make_spec(heads=6, kv_heads=2, head_size=64, dtype="float16", kv_dtype=None, block_size=None):
    scale = 1.3 * head_size**-0.5  # Not the default, so that a backend must pass it on.
    return AttentionSpec(
        2, heads, kv_heads, head_size, scale, dtype, kv_dtype or dtype, block_size=block_size
    )


class Sequences:
    """Random sequences in shuffled blocks of a cache that is otherwise full of NaN."""

    def __init__(self, backend, spec, count, context):
        self.device = HostDevice()
        assert backend.refusal(spec, self.device) is None
        self.attention = attention = backend.create(spec, self.device)
        self.spec, self.dtype = spec, getattr(torch, spec.dtype)
        width = -(-context // attention.block_size)
        attention.allocate(count * width)
        order = np.random.default_rng(0).permutation(count * width)
        self.tables = order.astype(np.int32).reshape(count, width)
        room = count * width * attention.block_size
        limits = Limits(room, count + 8, 1, 2 * width * attention.block_size)
        self.buffers = StepBuffers(self.device, limits, [Addressing(attention.block_size)])
        self.heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        shape = count, context, sum(self.heads), spec.head_size
        self.qkv = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.dtype)
        self.lens = np.zeros(count, np.int32)
        if hasattr(attention, "pages"):
            # Quicker than `write`, and for the vendors no worse than what it can leave behind.
            stale = torch.nan, torch.nan if backend.name == "triton" else 200.0
            for pages, value in zip(attention.pages(1), stale, strict=True):
                pages.copy_(torch.full(pages.shape, value))
        else:
            self.begin([room // count] * count)
            nans = torch.full((room, spec.num_kv_heads, spec.head_size), torch.nan)
            attention.write(1, nans, nans)
            self.lens[:] = 0

    def begin(self, counts, bucket=None):
        """Prepare a step that gives each of the first sequences so many more tokens."""
        seqs = len(counts)
        self.spans = [slice(n, n + count) for n, count in zip(self.lens, counts, strict=False)]
        self.lens[:seqs] += np.array(counts, np.int32)
        starts = np.cumsum([0, *counts], dtype=np.int32)
        ids = np.zeros(starts[-1], np.int32)
        tight = self.buffers.fill(
            StepPlan(ids, starts, self.lens[:seqs], (self.tables[:seqs],), ids[:0])
        )
        self.view = self.buffers.view(bucket or tight)
        self.attention.prepare(self.view.batch)

    def inputs(self):
        """The step's queries, keys and values: strided views, with NaN in the padding rows."""
        live = torch.cat([self.qkv[i, span] for i, span in enumerate(self.spans)])
        rows = live.new_full((self.view.batch.bucket.tokens, *live.shape[1:]), torch.nan)
        rows[: len(live)] = live
        return rows.split(self.heads, dim=1)

    def fill(self, counts):
        """Cache tokens without attending."""
        self.begin(counts)
        self.attention.write(1, *self.inputs()[1:])

    def check_step(self, counts, bucket=None):
        self.begin(counts, bucket)
        queries, keys, values = self.inputs()
        self.attention.write(1, keys, values)
        result = self.attention.forward(1, queries)
        assert (result.shape, result.dtype) == (queries.shape, queries.dtype)
        self.check(result)

    def check(self, result):
        expected = torch.cat([self._dense(i, span) for i, span in enumerate(self.spans)])
        tolerance = TOLERANCE[self.dtype]
        live = result[: len(expected)].double()
        torch.testing.assert_close(live, expected, atol=tolerance, rtol=tolerance)

    def _dense(self, seq, span):
        queries, keys, values = self.qkv[seq, : span.stop].split(self.heads, dim=1)
        stored = getattr(self.attention, "kv_dtype", self.dtype)
        group = self.spec.num_heads // self.spec.num_kv_heads
        keys, values = (x.to(stored).double().repeat_interleave(group, 1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries[span].double(), keys) * self.spec.scale
        future = torch.arange(span.stop) > torch.arange(span.start, span.stop)[:, None]
        weights = scores.masked_fill(future, -torch.inf).softmax(dim=-1)
        return torch.einsum("hqk,khd->qhd", weights, values)


def check_prefill_mixed_and_decode(backend, spec):
    """Tight and padded buckets of each kind, with lengths that cross blocks and tiles."""
    sequences = Sequences(backend, spec, count=3, context=48)
    sequences.check_step([35])
    sequences.check_step([1, 14, 1], Bucket(20, 4, 1, 16, 48))
    sequences.check_step([1, 1, 1])
    sequences.check_step([1, 1], Bucket(3, 3, 3, 1, 48))
    return sequences
