"""Looking for what a backend needs, without importing torch until it is asked."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.plugin import Device
    from engine_attention.hardware import Gpu


def gpu_of(device: Device) -> Gpu:
    """What kind of GPU the device is."""
    from engine_attention import hardware

    return hardware.identify(device.torch_device)


def without_triton() -> str | None:
    """The refusal of a backend that needs Triton, if it is missing."""
    return None if find_spec("triton") else "Triton is not installed (torch's GPU builds bring it)"


def unless_invariant(device: Device) -> str | None:
    """The refusal of every backend but our Triton ones, if the user asked for batch invariance."""
    from engine_attention.tuning import tuner_of

    if tuner_of(device).invariant:
        return "its results depend on the batch, and batch-invariant ones were asked for"
    return None


def version_of(library: ModuleType | str) -> str:
    """For a timing key. A build from source may keep its version, so its date counts too."""
    assert not isinstance(library, str), library
    package = sys.modules.get(library.__name__.partition(".")[0])
    version = getattr(library, "__version__", None) or getattr(package, "__version__", "")
    file = getattr(library, "__file__", None)
    return f"{library.__name__} {version}" + (f" of {os.stat(file).st_mtime:.0f}" if file else "")


def flashinfer_must_compile() -> bool:
    """Whether it builds its kernels with nvcc, for want of the package that has them ready."""
    return find_spec("flashinfer_jit_cache") is None


def find_library(modules: list[str], attribute: str, remedy: str) -> ModuleType | str:
    """The first of these modules that has the attribute, or why there is none."""
    failure = None
    for name in modules:
        try:
            module = import_module(name)
        except Exception as error:  # A build for another torch or driver may fail in any way.
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if not f"{name}.".startswith(f"{missing}."):
                failure = failure or f"importing {name} raised {type(error).__name__}: {error}"
        else:
            if hasattr(module, attribute):
                return module
    return failure or f"it is not installed ({remedy})"
