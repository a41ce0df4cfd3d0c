"""A scripted run of plain attention on a backend, beside the formula.

It is full of hazards. Lifting them one at a time shows which of them a backend trips on.
"""

from collections.abc import Collection, Iterator
from typing import Literal, get_args

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin import AttentionBackend, AttentionSpec, Bucket, Device, Limits, StepPlan
from engine.worker.buffers import Addressing, StepBuffers
from engine_conformance.case import Failed, expect, explain
from engine_conformance.checked_platform import Variant
from engine_conformance.comparison import expect_close, tolerance
from engine_conformance.guards import Guarded, Layout
from engine_conformance.plans import describe, flood, make_plan
from engine_conformance.reference import DenseAttention, ReferenceOps

Hazard = Literal[
    "padding rows",
    "NaN in unwritten slots",
    "shuffled blocks",
    "strided inputs",
    "very large scores",
    "the fused rope_write_kv",
    "several sequences in a step",
    "several new tokens in a sequence",
]
HAZARDS: tuple[Hazard, ...] = get_args(Hazard)

Wish = dict[int, int]
"""New tokens, by sequence."""

_SEQS = 6
_FP8_TOLERANCE = 0.15  # A kernel may round the attention weights to fp8 too.


def _script(block: int, long: bool) -> list[Wish]:
    """Sequence 1 begins with the first block of sequence 0, which is filled in the same step."""
    opening = [{0: block + 3, 1: 5, 2: 1}, {0: 1, 1: 1, 2: 1}, {2: 17, 0: 1, 3: 2}, {3: 1, 1: 1}]
    if not long:
        return opening
    everyone = dict.fromkeys(range(5), 1)
    # Sequence 3 then decodes at lengths 511, 512 and 513.
    growth = [{3: 137, 4: 7}, {1: 1, 3: 150}, {3: 150}, {0: 2, 3: 70, 4: 33}]
    return [*opening, *growth, everyone, {3: 1}, {3: 1, 0: 1}, {3: 40}, everyone]


class HazardRun:
    def __init__(
        self,
        device: Device,
        backend: AttentionBackend,
        spec: AttentionSpec,
        long: bool,
        mixed: bool,
        hazards: Collection[Hazard] = HAZARDS,
    ) -> None:
        self._device = device
        self._spec = spec
        self._long = long
        self._hazards = hazards
        self._ops = device.ops(spec.dtype)
        self._reference = ReferenceOps()
        self._random = torch.Generator().manual_seed(0)
        self._attention = backend.create(spec, device)
        block = self._attention.block_size
        expect(spec.block_size in (None, block), f"its block size is {block}")
        expect(self._attention.block_bytes > 0, "its block_bytes is not positive")
        self._dense = DenseAttention(spec, block)
        self._script = _script(block, long)
        self._lengths = [0, block, 0, 0, 0]
        ends = [n + sum(w.get(seq, 0) for w in self._script) for seq, n in enumerate(self._lengths)]
        self._tables = self._assign_blocks([-(-end // block) for end in ends])
        context = self._tables.shape[1] * block
        self._limits = Limits(max(160 if long else 32, block + 12), _SEQS, 1, context)
        self._mixed = mixed and "several sequences in a step" in hazards
        # Quarter turns, which rotate exactly: the two caches then hold the same numbers.
        angles = torch.randint(4, (context, spec.head_size // 2), generator=self._random)
        angles = angles * torch.pi / 2
        self._rope = torch.cat([angles.cos(), angles.sin()], dim=1).round()

    def run(self) -> None:
        """Raises `Failed` at the first step that is wrong."""
        spec, blocks = self._spec, int(self._tables.max()) + 1
        filler = torch.nan if "NaN in unwritten slots" in self._hazards else 0.0

        def contents(slots: int) -> list[Tensor]:
            shape = 2, slots, spec.num_kv_heads, spec.head_size
            return [torch.full(shape, filler, dtype=self._ops.dtype)] * spec.num_layers

        flood(self._device, self._attention, blocks, contents)
        self._dense.allocate(blocks)
        buffers = StepBuffers(self._device, self._limits, [Addressing(self._attention.block_size)])
        steps = list(self._steps())
        for index, (seqs, plan) in enumerate(steps):
            bucket = buffers.fill(plan)
            # The short script ends unpadded, as when a runner has no bucket for a step.
            if "padding rows" in self._hazards and (self._long or index < len(steps) - 1):
                bucket = self._padded(bucket)
            view = buffers.view(bucket)
            self._attention.prepare(view.batch)
            self._dense.prepare(view.batch)
            for layer in range(spec.num_layers):
                try:
                    self._layer(layer, plan, seqs, view.inputs["positions"])
                except Exception as error:
                    step = f"step {index} ({describe(plan)})"
                    raise Failed(f"{step}, layer {layer}: {explain(error)}") from error

    def rehearse(self) -> None:
        """A long step on a cache of one block, as a device that measures its memory runs it."""
        spec, ops, block = self._spec, self._ops, self._attention.block_size
        length = min(self._limits.max_tokens, self._limits.max_model_len)
        plan = make_plan([length], [length], np.zeros((1, -(-length // block))))
        buffers = StepBuffers(self._device, self._limits, [Addressing(block)])
        self._attention.allocate(1)
        self._attention.prepare(buffers.view(buffers.fill(plan)).batch)
        queries, keys, values = (
            torch.zeros(length, heads, spec.head_size, dtype=ops.dtype, device=ops.device)
            for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
        )
        ops.write_kv(keys, values, self._attention, 0)
        ops.attend(queries, self._attention, 0).cpu()  # A device reports its errors on a copy.

    def _layer(self, layer: int, plan: StepPlan, seqs: list[int], positions: Tensor) -> None:
        ops, spec, live = self._ops, self._spec, len(plan.token_ids)
        heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        qkv = torch.randn(len(positions), sum(heads), spec.head_size, generator=self._random)
        qkv[:, : spec.num_heads] *= 2  # Sharper attention shows more.
        if "very large scores" in self._hazards and layer == 0 and 2 in seqs:
            start, stop = plan.query_starts[seqs.index(2) :][:2]
            qkv[start:stop, : -spec.num_kv_heads, -1] = (110 / spec.scale) ** 0.5
        stored = torch.float8_e4m3fn if spec.kv_dtype == "fp8" else getattr(torch, spec.kv_dtype)
        qkv = qkv.to(stored).float()
        qkv[live:] = torch.nan
        q, k, v = qkv.split(heads, dim=1)
        layout: Layout = "strided" if "strided inputs" in self._hazards else "contiguous"
        guarded = [Guarded(x.to(ops.dtype), ops.device, layout) for x in (q, k, v)]
        queries, keys, values = (each.tensor for each in guarded)

        limit = _FP8_TOLERANCE if spec.kv_dtype == "fp8" else 2 * tolerance(Variant(spec.dtype))
        fused = "the fused rope_write_kv" in self._hazards and "rope_write_kv" in ops.native()
        if fused and layer == 1:
            table = self._rope.to(ops.device)
            queries = ops.rope_write_kv(
                queries, keys, values, positions, table, self._attention, layer
            )
            q = self._reference.rope_write_kv(
                q, k, v, positions.cpu(), self._rope, self._dense, layer
            )
            expect_close("rope_write_kv's result", queries[:live], q[:live], limit)
        else:
            ops.write_kv(keys, values, self._attention, layer)
            self._dense.write(layer, k, v)
        got, want = ops.attend(queries, self._attention, layer), self._dense.forward(layer, q)
        expect(got.dtype == ops.dtype, f"attend gives {got.dtype}, not {ops.dtype}")
        expect(got.shape == want.shape, f"attend gives {list(got.shape)}, not {list(want.shape)}")
        expect_close("attend's result", got[:live], want[:live], limit)
        expect(all(each.intact() for each in guarded), "write_kv or attend writes to an input")

    def _assign_blocks(self, counts: list[int]) -> ndarray:
        """Stray writes of padding land in the last slot or the first, so both are kept in use."""
        total = sum(counts) + 1
        order = np.arange(total)
        if "shuffled blocks" in self._hazards:
            order = np.array([total - 1, 0, *np.random.default_rng(0).permutation(order[1:-1])])
        tables = np.full((len(counts), max(counts) + 1), order[-1])  # That block is never written.
        for seq, blocks in enumerate(np.split(order[:-1], np.cumsum(counts)[:-1])):
            tables[seq, : len(blocks)] = blocks
        if "shuffled blocks" in self._hazards:
            tables[1, 0] = tables[0, 0]
        else:
            self._lengths[1] = 0
        return tables

    def _steps(self) -> Iterator[tuple[list[int], StepPlan]]:
        for wish in self._script:
            for step in self._divide(wish):
                for seq, count in step.items():
                    self._lengths[seq] += count
                seqs, lengths = [*step], [self._lengths[seq] for seq in step]
                yield seqs, make_plan([*step.values()], lengths, self._tables[seqs])

    def _divide(self, wish: Wish) -> list[Wish]:
        """Cut a step into those that the device's limits and the hazards allow."""
        if "several new tokens in a sequence" not in self._hazards:
            return [{seq: 1} for seq, count in wish.items() for _ in range(count)]
        if self._mixed or (
            max(wish.values()) == 1 and "several sequences in a step" in self._hazards
        ):
            return [wish]
        return [{seq: count} for seq, count in wish.items()]

    def _padded(self, least: Bucket) -> Bucket:
        context, tokens = self._limits.max_model_len, self._limits.max_tokens
        if least.query_len == 1:
            return Bucket(_SEQS, _SEQS, 1, 1, context)
        return Bucket(tokens, _SEQS if self._mixed else 1, 1, min(tokens, context), context)
