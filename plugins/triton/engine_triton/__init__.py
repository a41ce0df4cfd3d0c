"""What all GPU platforms share: Triton kernels, graph capture and the device around them.

A vendor subclasses `GpuPlatform`. The names here are public, and import neither torch nor Triton.
"""

from engine_triton.pci import gpu_vendors
from engine_triton.platform import TRITON_ATTENTION, GpuPlatform, hidden_by
from engine_triton.toolchain import Fault, TorchBuild
from engine_triton.vendor import Abilities, GpuOptions, Runtime, system_memory

__all__ = [
    "TRITON_ATTENTION",
    "Abilities",
    "Fault",
    "GpuOptions",
    "GpuPlatform",
    "Runtime",
    "TorchBuild",
    "gpu_vendors",
    "hidden_by",
    "system_memory",
]
