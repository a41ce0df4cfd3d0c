"""Attention in plain torch, one sequence at a time. It runs on any torch device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.plugin import Attention, AttentionBackend, AttentionSpec
from engine_attention.requirements import unless_invariant

if TYPE_CHECKING:
    from engine.plugin import Device


class ReferenceBackend(AttentionBackend):
    name = "reference"
    features = frozenset(
        {"gqa", "fp8_kv", "window", "chunk", "soft_cap", "sinks", "lookahead", "sparse", "partial"}
        | {"encoder", "mla", "indexer", "conv", "ssm", "delta", "shared_pages", "block_copies"}
        | {"sparse_groups"}
        | {"encoder_window", "distance_bias", "compression", "compressor"}
    )

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        return unless_invariant(device)

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_attention.reference_attention import ReferenceAttention
        from engine_attention.reference_recurrence import ReferenceRecurrence

        kind = ReferenceRecurrence if spec.recurrent else ReferenceAttention
        return kind(spec, device.torch_device)
