"""How long an attention backend takes over one layer of a usual decode step and a usual prefill."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from engine.plugin import Attention, AttentionBackend, AttentionSpec, Device, Limits, StepPlan
from engine.worker.attention.trial import allocate_blocks
from engine.worker.buffers import Addressing, StepBuffers

_PROMPT = 2048  # tokens
_REPLY = 256  # tokens
_DECODING = 32  # sequences
_CACHE_BYTES = 256 << 20  # More than a device keeps close. Beyond it, sequences share blocks.

BATCHES = f"a decode of {_DECODING} x {_PROMPT:,} tokens and a prefill of {_PROMPT:,}"


class AttentionTiming(NamedTuple):
    """In nanoseconds."""

    decode: int
    prefill: int

    @property
    def cost(self) -> float:
        """Of one request: its prefill, and its share of the steps that write its reply."""
        return self.prefill + self.decode * _REPLY / _DECODING

    def describe(self) -> str:
        return f"{self.decode / 1e3:,.0f} and {self.prefill / 1e3:,.0f} us"


def time_backend(
    backend: AttentionBackend, spec: AttentionSpec, device: Device
) -> AttentionTiming | None:
    """None if it cannot be captured: every step would then pay for its launches, unseen here."""
    attention = backend.create(replace(spec, num_layers=1), device)
    if not attention.capturable:
        return None
    width = -(-_PROMPT // attention.block_size)
    blocks = min(_DECODING * width, max(width, _CACHE_BYTES // attention.block_bytes))
    allocate_blocks(attention, device, blocks)
    order = np.random.default_rng(0).permutation(_DECODING * width) % blocks
    tables = order.astype(np.int32).reshape(_DECODING, width)
    steps = [1] * _DECODING, [_PROMPT]
    return AttentionTiming(*(_time_step(attention, device, tables, counts) for counts in steps))


def _time_step(
    attention: Attention, device: Device, tables: np.ndarray, counts: Sequence[int]
) -> int:
    spec, seqs, tokens = attention.spec, len(counts), sum(counts)
    limits, extras = Limits(tokens, seqs, 1, _PROMPT), ["lookahead"] * spec.lookahead
    buffers = StepBuffers(device, limits, [Addressing(attention.block_size)], extras)
    ids, lens = np.zeros(tokens, np.int32), np.full(seqs, _PROMPT, np.int32)
    plan = StepPlan(ids, np.cumsum([0, *counts], dtype=np.int32), lens, (tables[:seqs],), ids[:0])
    attention.prepare(buffers.view(buffers.fill(plan)).batch)

    ops, shape = device.ops(spec.dtype), (tokens, spec.num_heads, spec.head_size)
    queries = torch.ones(shape, dtype=ops.dtype, device=device.torch_device)
    sinks = queries.new_zeros(spec.num_heads, dtype=torch.float32) if spec.sinks else None
    return round(1e9 * device.seconds(lambda: ops.attend(queries, attention, 0, sinks)))
