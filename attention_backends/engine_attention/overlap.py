"""Letting a kernel start while the one before it ends: NVIDIA's programmatic dependent launch.

Launch a kernel with `**options(gpu)`, which gives it the constant OVERLAP. Each of its programs
calls `wait_for_inputs` first. Before that call it may read weights, and touch no other memory.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from engine_attention.hardware import Gpu


def options(gpu: Gpu) -> dict[str, Any]:
    """The launch's keyword arguments."""
    if gpu.vendor == "nvidia" and gpu.capability >= (9, 0) and not triton.knobs.runtime.interpret:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel take its place on the device, then wait until the last one is done."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
