"""Our Triton attention beside dense attention, for any features and on any torch device."""

from types import SimpleNamespace

import numpy as np
import torch

from engine.plugin import AttentionSpec, Batch, BatchArrays, Bucket
from engine_attention.triton_attention import TritonAttention

TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
LONGEST = 2**20  # A bucket's context, which says nothing of the sequences'.


def spec_of(heads=8, kv_heads=2, size=128, dtype="bfloat16", kv_dtype=None, **features):
    scale = 1.3 * size**-0.5
    return AttentionSpec(1, heads, kv_heads, size, scale, dtype, kv_dtype or dtype, **features)


class Contexts:
    """Random sequences, all cached already, in shuffled blocks. Every other slot holds NaN."""

    def __init__(self, spec, lengths, device, tuner=None):
        self.spec, self.lengths, self.device = spec, lengths, device
        holder = SimpleNamespace(torch_device=device, tuner=tuner, largest_allocation=None)
        self.attention = attention = TritonAttention(spec, holder)
        self.dtype, self.size = getattr(torch, spec.dtype), attention.block_size
        self._random = random = torch.Generator().manual_seed(0)
        widths = [-(-length // self.size) for length in lengths]
        attention.allocate(sum(widths) + 1)
        blocks = (torch.randperm(sum(widths), generator=random, dtype=torch.int32) + 1).split(
            widths
        )
        self.tables = torch.nn.utils.rnn.pad_sequence(list(blocks), batch_first=True)
        if spec.partial:
            self.tables[:, 1::3] = -1
        for pages in attention.pages(0):
            pages.copy_(torch.full(pages.shape, torch.nan, device=device))
        self.queries = [self._normal(n, spec.num_heads) for n in lengths]
        self.keys = [self._normal(n, spec.num_kv_heads) for n in lengths]
        self.values = [self._normal(n, spec.num_kv_heads) for n in lengths]
        self.sinks = torch.linspace(-2, 6, spec.num_heads, device=device) if spec.sinks else None
        for seq, length in enumerate(lengths):
            self._store(seq, torch.arange(length))

    def step(self, pieces, tokens=None, seqs=None, query_len=None):
        """A batch of (sequence, first position, stop) and its inputs, with NaN as padding."""
        counts = [stop - first for _, first, stop in pieces]
        tokens = tokens or sum(counts)
        batch = self._batch(pieces, tokens, seqs or len(pieces), query_len or max(counts))
        shape = tokens, 2, self.spec.num_heads, self.spec.head_size
        queries = torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)[:, 1]
        queries[: sum(counts)] = torch.cat([self.queries[seq][a:b] for seq, a, b in pieces])
        selected = None
        if self.spec.top_k:
            chosen = torch.cat([self._selected(first, stop) for _, first, stop in pieces])
            selected = torch.nn.functional.pad(chosen, (0, 0, 0, tokens - len(chosen)))
        return batch, queries, selected

    def attend(self, pieces, **bucket):
        batch, queries, selected = self.step(pieces, **bucket)
        self.attention.prepare(batch)
        return self.attention.forward(0, queries, self.sinks, selected)

    def check(self, pieces, result=None, **bucket):
        result = self.attend(pieces, **bucket) if result is None else result
        expected, tolerance = torch.cat([self._dense(*p) for p in pieces]), TOLERANCE[self.dtype]
        live = result[: len(expected)].double()
        torch.testing.assert_close(live, expected, atol=tolerance, rtol=tolerance)
        # Long contexts average their values to less than the tolerance.
        size = self.spec.value_size or self.spec.head_size
        errors, norms = ((x[..., :size]).norm(dim=-1) for x in (live - expected, expected))
        assert (errors <= 2 * tolerance * norms).all()
        assert not result[len(expected) :].any()
        assert not self.attention.counters.any()

    def _store(self, seq, positions):
        held = positions[self.tables[seq, positions // self.size] >= 0]
        at, bits = (self.tables[seq, held // self.size], held % self.size), torch.uint8
        values = self.keys if self.attention.keys_only else self.values
        for pages, rows in zip(self.attention.pages(0), (self.keys, values), strict=True):
            pages.view(bits)[at] = rows[seq][held].to(pages.dtype).view(bits)

    def _normal(self, rows, heads):
        drawn = torch.randn(rows, heads, self.spec.head_size, generator=self._random)
        return drawn.to(self.device, self.dtype)

    def _selected(self, first, stop):
        """Every other position, back from a token's own."""
        back = 2 * torch.arange(self.spec.top_k).flip(0)
        chosen = torch.arange(first, stop)[:, None] - back
        chosen = torch.where(chosen < 0, LONGEST, chosen).sort().values
        return torch.where(chosen == LONGEST, -1, chosen).to(self.device, torch.int32)

    def _ahead(self, first, stop):
        own = torch.arange(first, stop)
        return torch.minimum(stop - 1 - own, 99 - own % 100) * self.spec.lookahead

    def _batch(self, pieces, tokens, seqs, query_len):
        spec, size = self.spec, self.size
        starts = np.cumsum([0] + [stop - first for _, first, stop in pieces]).tolist()
        tables, slots = torch.zeros(seqs, self.tables.shape[1]), []
        for row, (seq, first, stop) in zip(tables, pieces, strict=False):
            begin = max(first + 1 - spec.window, 0) if spec.window else 0
            begin = first - first % spec.chunk if spec.chunk else begin
            seen = slice(begin // size, -(-stop // size))
            row[seen], own = self.tables[seq, seen], torch.arange(first, stop)
            slots.append((self.tables[seq, own // size] * size + own % size).clamp(min=-1))
        padding = torch.zeros(tokens - starts[-1])
        arrays = (
            [starts[-1], len(pieces), 1],
            starts + starts[-1:] * (seqs - len(pieces)),
            [stop for _, _, stop in pieces] + [0] * (seqs - len(pieces)),
            torch.cat([*slots, padding - 1]),
            tables,
            torch.cat([*(self._ahead(first, stop) for _, first, stop in pieces), padding]),
        )
        moved = (torch.as_tensor(each).to(self.device, torch.int32) for each in arrays)
        return Batch(Bucket(tokens, seqs, 1, query_len, LONGEST), BatchArrays(*moved), None)

    def _dense(self, seq, first, stop):
        spec, stored = self.spec, self.attention.kv_dtype
        keys, values = (x[seq][:stop].to(stored).double() for x in (self.keys, self.values))
        values = keys[..., : spec.value_size] if spec.value_size else values
        queries = self.queries[seq][first:stop].double().unflatten(1, (spec.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->qhgk", queries, keys).flatten(1, 2) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        own, key = torch.arange(first, stop)[:, None], torch.arange(stop)
        seen = (key <= own + self._ahead(first, stop)[:, None]) | (spec.kind == "encoder")
        seen &= self.tables[seq, key // self.size] >= 0
        if spec.window:
            seen &= key > own - spec.window
        if spec.chunk:
            seen &= key // spec.chunk == own // spec.chunk
        if spec.top_k:
            seen &= ((own - key) % 2 == 0) & (own - key < 2 * spec.top_k)
        scores = scores.masked_fill(~seen.to(self.device)[:, None], -torch.inf)
        log_total = scores.logsumexp(-1, keepdim=True)
        if spec.sinks:
            log_total = torch.logaddexp(log_total, self.sinks.double()[:, None])
        weights = (scores - log_total).exp().nan_to_num().unflatten(1, (spec.num_kv_heads, -1))
        result = torch.einsum("qhgk,khd->qhgd", weights, values).flatten(1, 2)
        return torch.cat([result, log_total], -1) if spec.partial else result
