"""The native attention, offered as any other backend is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.plugin import Attention, AttentionBackend, AttentionSpec

if TYPE_CHECKING:
    from engine.plugin import Device

_MOST_HEAD_SIZE = 1024  # As in native/kernels/rope.h.


class CpuBackend(AttentionBackend):
    name = "cpu"
    batch_invariant = True
    features = frozenset(
        {"gqa", "window", "chunk", "soft_cap", "sinks", "lookahead", "sparse", "partial"}
        | {"encoder", "mla", "indexer", "conv", "ssm", "delta", "compression", "compressor"}
        | {"shared_pages", "block_copies", "fp8_kv", "sparse_groups"}
        | {"encoder_window", "distance_bias"}
    )

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        from engine_cpu.attention import CpuAttention
        from engine_cpu.device import CpuDevice

        if not isinstance(device, CpuDevice):
            return "it runs on the cpu platform only"
        if spec.recurrent:
            return None
        if spec.kind == "indexer" and spec.kv_dtype == "fp8":
            return "an indexer's keys cannot be fp8"
        if "sparse_groups" in spec.features:
            if spec.selected_group not in (2, 4, 8, 16, 32):
                return f"it selects groups of 2, 4, 8, 16 or 32 tokens, not {spec.selected_group}"
            if spec.window or spec.chunk or spec.lookahead or spec.partial:
                return "it selects groups in plain causal attention only"
        if spec.head_size > _MOST_HEAD_SIZE:
            return f"head size {spec.head_size} is more than {_MOST_HEAD_SIZE}"
        if spec.compression == 1 and spec.block_size not in (None, CpuAttention.block_size):
            return f"its block size is {CpuAttention.block_size}, not {spec.block_size}"
        return None

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_cpu.attention import CpuAttention

        return CpuAttention(spec, device.ops(spec.dtype))
