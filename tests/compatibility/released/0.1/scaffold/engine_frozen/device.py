"""The opened device and its kernels."""

import torch

from engine.plugin import Device, DType, Ops, host_resources


class FrozenOps(Ops):
    """Override an op to make it yours. The others run on the reference."""


class FrozenDevice(Device):
    torch_device = torch.device("cpu")

    def ops(self, dtype: DType) -> Ops:
        return FrozenOps(getattr(torch, dtype), self.torch_device)

    def free_memory(self) -> int:
        return host_resources().free_bytes
