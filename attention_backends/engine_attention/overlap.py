"""Letting a kernel start while the one before it ends: NVIDIA's programmatic dependent launch.

Launch a kernel with `**options(gpu)`, which gives it the constant OVERLAP. Each of its programs
calls `wait_for_inputs` first. Before that call it may read weights and `Batch.device`, and touch no
other memory. So a kernel that writes either of those is not launched this way.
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
def wait_for_inputs(OVERLAP: tl.constexpr, BRIEF: tl.constexpr = True) -> None:
    """Wait until the kernel before is done. A brief kernel lets the next one take its place on the
    device at once. One that streams weights calls `let_next_start` when it has read them."""
    if OVERLAP:
        if BRIEF:
            gdc_launch_dependents()
        gdc_wait()


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Bring the 128-byte lines at these addresses to the L2 cache, without waiting for them."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )
