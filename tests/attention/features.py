"""Running a backend and the reference through the same steps, for any spec."""

from dataclasses import replace

import numpy as np
import torch

from engine.plugin import Bucket, Limits, StepPlan
from engine.worker.attention.choice import refusal
from engine.worker.buffers import Addressing, StepBuffers
from engine_attention.reference import ReferenceBackend
from tests.support.attention import TOLERANCE
from tests.support.interpreter import HostDevice

# A prefill; an extend, a decode and a prefill in a padded bucket; decodes in a padded bucket.
STEPS = [([21, 3], None), ([14, 1, 2], Bucket(19, 4, 1, 16, 48)), ([1, 1], Bucket(3, 3, 3, 1, 48))]


class Comparison:
    """Shared pages start as NaN, and every table entry that a step cannot see names block 0,
    which stays so."""

    decays = 1  # For each head of the delta rule.

    def __init__(self, backend, spec, context=48, seqs=3):
        self.spec, self.device = spec, HostDevice()
        assert refusal(backend, spec, self.device) is None
        self.attention = backend.create(spec, self.device)
        self.size = size = self.attention.block_size
        self.reference = ReferenceBackend().create(replace(spec, block_size=size), self.device)
        width = -(-context // size)
        self.blocks = seqs * width + 1
        order = np.random.default_rng(0).permutation(seqs * width) + 1
        self.tables = order.astype(np.int32).reshape(seqs, width)
        if spec.partial and spec.compression == 1:
            self.tables[::2, 1::2] = self.tables[1::2, ::2] = -1
        self.reference.allocate(self.blocks)
        self.renew(self.attention)
        limits = Limits(seqs * context, seqs + 1, 3, context)
        extras = ["lookahead"] * spec.lookahead
        self.buffers = StepBuffers(self.device, limits, [Addressing(size)], extras)
        self.lens = np.zeros(seqs, np.int32)
        self.generator = torch.Generator().manual_seed(0)

    def renew(self, attention):
        if not self.spec.shared_pages:
            return attention.allocate(self.blocks)
        size = attention.block_bytes
        self.pages = torch.full((self.blocks, size // 256 * 256 + 768), 255, dtype=torch.uint8)
        attention.share(self.pages[:, 256 : 256 + size])
        self.others = self.pages[:, :256], self.pages[:, 256 + size :]

    def run(self, steps=STEPS):
        for counts, bucket in steps:
            if self.spec.kind == "encoder":
                self.lens[:] = 0
            self.step(counts, bucket)
        if self.spec.shared_pages:
            assert all((part == 255).all() for part in self.others)
        if self.spec.block_copies:
            self.move_blocks()
            self.step([2, 1])
        return self

    def move_blocks(self):
        """Out to the host, and back to other places in a new cache."""
        saved = self.attention.read_blocks(np.arange(1, self.blocks))
        assert (saved.shape, saved.dtype) == (
            (self.blocks - 1, self.attention.block_bytes),
            torch.uint8,
        )
        self.renew(self.attention)
        self.attention.write_blocks(np.arange(self.blocks - 1, 0, -1), saved)
        self.reference.memory[1:] = self.reference.memory[1:].flip(0)
        self.tables = np.where(self.tables < 0, -1, self.blocks - self.tables)

    def step(self, counts, bucket=None):
        spec, seqs = self.spec, len(counts)
        cached = self.lens[:seqs].copy()
        self.lens[:seqs] += np.array(counts, np.int32)
        first = np.maximum(cached + 1 - spec.window, 0) if spec.window else 0 * cached
        first = cached - cached % spec.chunk if spec.chunk else first
        starts = np.arange(self.tables.shape[1]) * self.size
        seen = (starts + self.size > first[:, None]) & (starts < self.lens[:seqs, None])
        self.positions = np.concatenate([*map(np.arange, cached, self.lens[:seqs])])
        left = self.lens[:seqs].repeat(counts) - 1 - self.positions
        ids = np.zeros(len(left), np.int32)
        plan = StepPlan(
            ids,
            np.cumsum([0, *counts], dtype=np.int32),
            self.lens[:seqs],
            (np.where(seen, self.tables[:seqs], 0),),
            ids[:0],
            token_inputs={"lookahead": np.minimum(left, 18 - self.positions % 19)},
        )
        tight = self.buffers.fill(plan)
        self.batch = self.buffers.view(bucket or tight).batch
        call, results = self._call(), []
        for attention in self.attention, self.reference:
            attention.prepare(self.batch)
            results.append(call(attention)[: len(ids)])
        tolerance = TOLERANCE[getattr(torch, spec.dtype)] * results[1].is_floating_point()
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)

    def _random(self, *shape, dtype=None):
        """Strided rows, with NaN in the padding ones."""
        rows = torch.randn(self.batch.bucket.tokens, 2, *shape, generator=self.generator)
        rows[len(self.positions) :] = torch.nan
        return rows.to(dtype or getattr(torch, self.spec.dtype))[:, 1]

    def _call(self):
        spec, random = self.spec, self._random
        heads, groups, size = spec.num_heads, spec.num_kv_heads, spec.head_size
        if spec.kind == "conv":
            x, taps = random(size), torch.randn(spec.state_size + 1, size, generator=self.generator)
            return lambda attention: attention.convolve(1, x, taps)
        if spec.kind == "ssm":
            x, decay = random(heads, size), random(heads).sigmoid()
            b, c = random(groups, spec.state_size), random(groups, spec.state_size)
            return lambda attention: attention.scan(1, x, decay, b, c)
        if spec.kind == "delta":
            q, k = random(groups, spec.state_size), random(groups, spec.state_size)
            logs = random(heads, self.decays, dtype=torch.float32).abs() / -8
            rest = 8 * random(heads, size), logs, random(heads, dtype=torch.float32).sigmoid()
            return lambda attention: attention.delta_rule(1, q, k, *rest)

        if spec.kind == "compressor":
            scores, values = random(heads, size), random(heads, size)
            return lambda attention: attention.compress(1, scores, values)
        queries, keys, weights = random(heads, size), random(groups, size), random(heads)
        if spec.kind == "indexer":  # Small integers: sums are exact, and many are equal.
            queries, keys, weights = queries.round(), keys.round(), weights.round()
        values = keys if spec.kind in ("mla", "indexer") else random(groups, size)
        sinks = torch.linspace(-2, 4, heads) if spec.sinks else None
        selected = None
        if spec.top_k:
            selected = torch.full((len(queries), spec.top_k), -1, dtype=torch.int32)
            for row, position in zip(selected, self.positions, strict=False):
                seen = (position + 1) // (spec.compression * spec.selected_group)
                picked = torch.randperm(seen, generator=self.generator)[: spec.top_k]
                row[: len(picked)] = picked.sort().values

        def call(attention):
            lent = [torch.stack([each, each], dim=1)[:, 1] for each in (keys, values)]
            attention.write(1, *lent)
            for each in lent:  # Piecewise graphs reuse this memory at once.
                each.fill_(torch.nan)
            if spec.kind == "indexer":
                return attention.select(1, queries, weights)
            if spec.bias_reach:
                bias = torch.arange(heads * (2 * spec.bias_reach + 1)).view(heads, -1).sin()
                return attention.forward_with_bias(1, queries, 2 * bias)
            if sinks is None and selected is None:
                return attention.forward(1, queries)
            return attention.forward(1, queries, sinks, selected)

        return call
