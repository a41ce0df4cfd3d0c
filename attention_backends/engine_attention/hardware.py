"""The little that kernels need to know about the GPU that they run on."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Gpu:
    """A device as torch describes it. `vendor` is None for anything that is not a GPU."""

    vendor: Literal["nvidia", "amd", "intel", "other"] | None
    processors: int
    """Streaming multiprocessors, compute units or Xe cores."""
    capability: tuple[int, int] = (0, 0)
    """NVIDIA's compute capability."""
    gfx: str = ""
    """AMD's architecture, such as "gfx942"."""

    @property
    def fp8(self) -> torch.dtype | None:
        """The 8-bit float that it converts in hardware, if any."""
        if self.gfx == "gfx942":
            return torch.float8_e4m3fnuz
        if self.vendor == "amd" and not self.gfx.startswith(("gfx95", "gfx12")):
            return None
        if self.vendor == "nvidia" and self.capability < (8, 9):
            return None
        return torch.float8_e4m3fn


def identify(device: torch.device) -> Gpu:
    """Describe a device that is already open."""
    if device.type == "xpu":
        return Gpu("intel", torch.xpu.get_device_properties(device).gpu_subslice_count)
    if device.type == "cpu":
        return Gpu(None, 1)
    if device.type != "cuda":  # A plugin's own, whose module need not describe it.
        describe = getattr(getattr(torch, device.type, None), "get_device_properties", None)
        return Gpu("other", getattr(describe and describe(device), "multi_processor_count", 1))
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu("amd", found.multi_processor_count, gfx=found.gcnArchName.partition(":")[0])
    return Gpu("nvidia", found.multi_processor_count, capability=(found.major, found.minor))
