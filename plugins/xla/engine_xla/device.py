"""JAX's first device. The runner's buffers stay host tensors, so `torch_device` is the default."""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import torch

from engine.plugin import Attention, AttentionSpec, Device, DType, GraphWrapper, Ops, host_resources
from engine_xla.graphs import XlaGraphs
from engine_xla.ops import XlaOps

_HOST_CACHE_BYTES = 2**30


class XlaDevice(Device):
    dtypes = ("bfloat16", "float32")

    def __init__(self, jax_platform: str) -> None:
        # Left to choose, JAX tries every backend, and the TPU's may query a cloud metadata server.
        jax.config.update("jax_platforms", jax_platform)  # type: ignore[no-untyped-call]
        self._device = jax.devices(jax_platform)[0]

    def ops(self, dtype: DType) -> Ops:
        return XlaOps(getattr(torch, dtype), self.torch_device)

    def describe(self) -> str:
        return f"XLA on {self._device.device_kind} (JAX {jax.__version__})"

    def free_memory(self) -> int:
        if self._device.platform == "cpu":
            return host_resources().free_bytes
        stats = self._device.memory_stats()
        return int(stats["bytes_limit"] - stats["bytes_in_use"])

    def cache_budget(self, rehearse: Callable[[], None]) -> int:
        budget = super().cache_budget(rehearse)
        # JAX touches all of a new array, so a host's cache costs its full size from the start.
        return min(budget, _HOST_CACHE_BYTES) if self._device.platform == "cpu" else budget

    def attention_priority(self, spec: AttentionSpec) -> Sequence[str]:
        return ["xla"]

    def graph_wrapper(self, ops: Ops, attentions: Sequence[Attention]) -> GraphWrapper:
        return XlaGraphs(cast(XlaOps, ops))
