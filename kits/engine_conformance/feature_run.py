"""A scripted run of one attention feature on a backend, beside the reference backend."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin import (
    AttentionBackend,
    AttentionSpec,
    Bucket,
    Device,
    DType,
    Limits,
    StepPlan,
)
from engine.worker.attention.choice import refusal
from engine.worker.buffers import Addressing, StepBuffers
from engine_conformance.case import Failed, expect, explain
from engine_conformance.checked_platform import Variant
from engine_conformance.comparison import expect_close, tolerance
from engine_conformance.guards import Guarded
from engine_conformance.plans import describe, make_plan
from engine_conformance.reference import HostDevice, ReferenceOps

_SEQS = 3
_SPAN = 5  # tokens that see each other, under "lookahead"


def feature_specs(dtype: DType) -> dict[str, AttentionSpec]:
    """A spec that needs each feature, and as few others as may be."""
    plain = AttentionSpec(2, 4, 2, 64, 0.1, dtype, dtype)
    mla = replace(plain, kind="mla", num_kv_heads=1, head_size=576, value_size=512, scale=0.04)
    state = replace(plain, block_size=8, scale=1)
    return {
        "shared_pages": replace(plain, shared_pages=True),
        "block_copies": replace(plain, block_copies=True),
        "window": replace(plain, window=11),
        "chunk": replace(plain, chunk=24),
        "soft_cap": replace(plain, soft_cap=1.5),
        "sinks": replace(plain, sinks=True),
        "lookahead": replace(plain, lookahead=True),
        "partial": replace(plain, partial=True),
        "encoder": replace(plain, kind="encoder", num_kv_heads=4),
        "encoder_window": replace(plain, kind="encoder", num_kv_heads=4, window=11),
        "distance_bias": replace(plain, kind="encoder", num_kv_heads=4, bias_reach=40),
        "mla": mla,
        "sparse": replace(mla, top_k=7),
        "sparse_groups": replace(plain, top_k=2, selected_group=4),
        "indexer": replace(plain, kind="indexer", num_kv_heads=1, top_k=7, scale=0.125),
        "compression": replace(mla, compression=4, block_size=8),
        "compressor": replace(plain, kind="compressor", num_heads=2, head_size=77, window=6),
        "conv": replace(
            state, kind="conv", num_heads=1, num_kv_heads=1, head_size=77, state_size=3
        ),
        "ssm": replace(state, kind="ssm", head_size=10, state_size=20),
        "delta": replace(state, kind="delta", head_size=40, state_size=20),
    }


class FeatureRun:
    """Steps are padded, inputs strided, and whatever a step must not read belongs to others."""

    def __init__(
        self,
        device: Device,
        backend: AttentionBackend,
        reference: AttentionBackend,
        spec: AttentionSpec,
        mixed: bool,
    ) -> None:
        shared = replace(spec, shared_pages=True)  # That is how NaNs get into the cache.
        if not spec.block_copies and not refusal(backend, shared, device):
            spec = shared
        self._device, self._spec, self._mixed = device, spec, mixed
        self._ops = device.ops(spec.dtype)
        self._tested = backend.create(spec, device)
        self._block = block = self._tested.block_size
        exact = replace(spec, dtype="float32", kv_dtype="float32", block_size=block)
        self._reference = reference.create(exact, HostDevice())
        self._random = torch.Generator().manual_seed(0)
        self._script = [
            {0: block + 3, 1: 5, 2: 1},
            {0: 1, 1: 1, 2: 1},
            {2: 17, 0: block + 9},
            {1: 1, 0: 1},
        ]
        if spec.kind == "encoder":
            self._script = [{0: 2 * block + 3, 1: 5, 2: 1}]
        self._width = 2 + -(-20 // block)
        order = np.random.default_rng(0).permutation(_SEQS * self._width)
        self._tables: ndarray = order.reshape(_SEQS, -1)
        self._spare = order.size  # Never written.

    def run(self) -> None:
        """Raises `Failed` at the first step that is wrong."""
        spec, tested, blocks = self._spec, self._tested, self._spare + 1
        size = tested.block_bytes
        stride = (size // 256 + 3) * 256
        memory = self._device.pages(blocks * stride).view(blocks, stride).fill_(0xFF)
        if spec.shared_pages:
            tested.share(memory[:, 256 : 256 + size])
        else:
            tested.allocate(blocks)
        self._reference.allocate(blocks)
        limits = Limits(2 * self._block + 32, _SEQS + 1, 1, self._width * self._block)
        addressing, extras = [Addressing(self._block)], ["lookahead"] * spec.lookahead
        sides = [
            (each, StepBuffers(device, limits, addressing, extras))
            for each, device in ((tested, self._device), (self._reference, HostDevice()))
        ]
        for index, plan in enumerate(self._plans()):
            for attention, buffers in sides:
                least = buffers.fill(plan)
                seqs = least.seqs + (self._mixed or least.query_len == 1)
                tokens = seqs if least.query_len == 1 else least.tokens + 3
                length = 1 if least.query_len == 1 else tokens
                view = buffers.view(Bucket(tokens, seqs, 1, length, limits.max_model_len))
                attention.prepare(view.batch)
            try:
                for layer in range(spec.num_layers):
                    self._layer(layer, view.inputs["positions"], len(plan.token_ids))
            except Exception as error:
                raise Failed(f"step {index} ({describe(plan)}): {explain(error)}") from error
            if spec.block_copies:
                self._move_blocks()
        beside = torch.cat([memory[:, :256], memory[:, 256 + size :]], dim=1).cpu()
        expect(bool((beside == 0xFF).all()), "it writes outside its part of a shared page")

    def _plans(self) -> Iterator[StepPlan]:
        spec, lengths = self._spec, [0] * _SEQS
        for wish in self._script:
            together = self._mixed or max(wish.values()) == 1
            for step in [wish] if together else [{seq: count} for seq, count in wish.items()]:
                tables = np.stack([self._table(s, lengths[s], n) for s, n in step.items()])
                for seq, count in step.items():
                    lengths[seq] += count
                plan = make_plan([*step.values()], [lengths[seq] for seq in step], tables)
                ahead = [
                    np.minimum(_SPAN - 1 - np.arange(n) % _SPAN, np.arange(n)[::-1])
                    for n in step.values()
                ]
                inputs = {"lookahead": np.concatenate(ahead)} if spec.lookahead else {}
                yield replace(plan, token_inputs=inputs)

    def _table(self, seq: int, first: int, count: int) -> ndarray:
        spec, block, table = self._spec, self._block, np.array(self._tables[seq])
        if spec.window:
            table[: max(first + 1 - spec.window, 0) // block] = self._spare
        if spec.chunk:
            table[: (first - first % spec.chunk) // block] = self._spare
        if spec.partial and spec.compression == 1:
            table[seq % 2 :: 2] = -1
        if spec.recurrent and seq == 2:  # One block is handed along, and no other state is kept.
            own, table[:] = table[0], -1
            table[[max(first - 1, 0) // block, (first + count - 1) // block]] = own
        return table

    def _move_blocks(self) -> None:
        """Take every block to the host, and bring it back to another's place."""
        old = self._tables.flatten().astype(np.int32)
        new = np.roll(old, 1)
        for attention in (self._tested, self._reference):
            data = attention.read_blocks(old)
            right = (len(old), attention.block_bytes), torch.uint8, "cpu"
            found = tuple(data.shape), data.dtype, data.device.type
            expect(found == right, f"read_blocks gives {found}, not {right}")
            attention.write_blocks(new, data)
        self._tables = new.reshape(_SEQS, -1)

    def _layer(self, layer: int, positions: Tensor, live: int) -> None:
        spec, ops = self._spec, self._ops
        heads, groups, size = spec.num_heads, spec.num_kv_heads, spec.head_size
        activations = torch.float32 if spec.kind == "ssm" else ops.dtype

        def rows(*shape: int) -> Tensor:
            x = torch.randn(len(positions), *shape, generator=self._random)
            # An indexer gets small whole numbers, whose scores are exact and often equal.
            x = x.round() if spec.kind == "indexer" else x.to(getattr(torch, spec.dtype)).float()
            x[live:] = torch.nan
            return x

        def both(op: str, *arguments: Tensor, **constants: Tensor | None) -> tuple[Any, Any]:
            guarded = [Guarded(x.to(activations), ops.device, "strided") for x in arguments]
            placed = {name: x if x is None else x.to(ops.device) for name, x in constants.items()}
            inputs = (each.tensor for each in guarded)
            got = getattr(ops, op)(*inputs, attention=self._tested, layer=layer, **placed)
            expect(all(each.intact() for each in guarded), f"{op} writes to an input")
            exact = getattr(ReferenceOps(), op)
            return got, exact(*arguments, attention=self._reference, layer=layer, **constants)

        if spec.kind == "conv" and layer and "hash_ngrams" in ops.native():
            got, want = self._hashes(layer, len(positions))
            expect(torch.equal(got[:live].cpu(), want[:live]), "hash_ngrams gives other hashes")
            return
        if spec.kind == "conv":
            got, want = both(
                "convolve", rows(size), taps=torch.randn(4, size, generator=self._random)
            )
        elif spec.kind == "compressor":
            got, want = both("compress", 2 * rows(heads, size), rows(heads, size))
        elif spec.kind == "ssm":
            b, c = (rows(groups, spec.state_size or 0) for _ in range(2))
            got, want = both("scan", rows(heads, size), rows(heads).sigmoid(), b, c)
        elif spec.kind == "delta":  # One layer has a decay for each head, and one for each column.
            q, k = (rows(groups, spec.state_size or 0) for _ in range(2))
            logs = rows(heads, q.shape[2] if layer else 1).abs() / -8
            strengths = rows(heads).sigmoid().to(activations).float()
            got, want = both("delta_rule", q, k, 16 * rows(heads, size), logs, strengths)
        else:
            keys = rows(groups, size)
            both("write_kv", keys, keys if spec.kind in ("mla", "indexer") else rows(groups, size))
            if spec.kind == "indexer":
                got, want = both("select_keys", rows(heads, size), rows(heads))
            elif spec.bias_reach:
                bias = 2 * torch.randn(heads, 2 * spec.bias_reach + 1, generator=self._random)
                got, want = both("attend_with_bias", 2 * rows(heads, size), bias=bias)
            else:
                sinks = torch.linspace(-1, 4, heads) if spec.sinks else None
                selected = self._selected(positions, spec.top_k) if spec.top_k else None
                got, want = both("attend", 2 * rows(heads, size), sinks=sinks, selected=selected)
        dtype = torch.float32 if spec.partial else activations
        dtype = torch.int32 if spec.kind == "indexer" else dtype
        expect(got.dtype == dtype, f"the result is {got.dtype}, not {dtype}")
        expect(got.shape == want.shape, f"the result is {list(got.shape)}, not {list(want.shape)}")
        got, want = got[:live].cpu(), want[:live]
        expect(torch.equal(got.isneginf(), want.isneginf()), "its minus infinities are misplaced")
        got, want = (x.float().masked_fill(want.isneginf(), 0) for x in (got, want))
        limit = 0 if spec.kind == "indexer" else 2 * tolerance(Variant(spec.dtype))
        expect_close(f"layer {layer}'s result", got, want, limit)

    def _hashes(self, layer: int, rows: int) -> tuple[Tensor, Tensor]:
        """Of few tokens, so that many are separators."""
        ids = 70_000 * torch.randint(5, (rows,), generator=self._random, dtype=torch.int32)
        multipliers = torch.randint(1 << 44, (4,), generator=self._random)
        moduli = torch.tensor([[7, 20_000_003], [11, 13], [2**31 - 1, 17]], dtype=torch.int32)
        a, b, c = (each.to(self._ops.device) for each in (ids, multipliers, moduli))
        return (
            self._ops.hash_ngrams(a, b, c, 70_000, self._tested, layer),
            ReferenceOps().hash_ngrams(ids, multipliers, moduli, 70_000, self._reference, layer),
        )

    def _selected(self, positions: Tensor, count: int) -> Tensor:
        selected = torch.full((len(positions), count), -1, dtype=torch.int32)
        for row, position in zip(selected, positions.tolist(), strict=True):
            seen = (position + 1) // (self._spec.compression * self._spec.selected_group)
            chosen = torch.randperm(seen, generator=self._random)[:count].sort().values
            row[: len(chosen)] = chosen
        return selected
