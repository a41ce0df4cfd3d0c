"""Whether the installed torch and Triton can drive a GPU, learnt without importing either."""

import os
import runpy
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_PICK_A_BUILD = "https://pytorch.org/get-started/locally/"


class Fault(NamedTuple):
    """One thing that keeps a GPU from working, and how to mend it."""

    reason: str
    remedy: str


@dataclass(frozen=True)
class TorchBuild:
    """The installed torch, and the GPU runtime that it was built for."""

    version: str
    runtime: str  # "CUDA", "ROCm", "XPU" or "CPU"
    runtime_version: str = ""

    @classmethod
    def installed(cls) -> "TorchBuild":
        """Read `torch/version.py` alone: importing torch takes seconds."""
        spec = find_spec("torch")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError("torch is not installed")
        values = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
        for key, runtime in (("hip", "ROCm"), ("cuda", "CUDA"), ("xpu", "XPU")):
            if values.get(key):
                return cls(values["__version__"], runtime, values[key])
        return cls(values["__version__"], "CPU")

    def faults(self, runtime: str, *, triton: bool) -> list[Fault]:
        """What is missing for a GPU of that runtime, which runs Triton kernels or does not. For a
        GPU that an extension adds to torch, name the build that the extension needs."""
        if self.runtime != runtime:
            return [
                Fault(
                    f"torch {self.version} is a {self.runtime} build",
                    f"Install a {runtime} build of torch: see {_PICK_A_BUILD}.",
                )
            ]
        faults = []
        if triton and find_spec("triton") is None:
            remedy = "Reinstall torch with its dependencies, which include the Triton that fits it."
            faults.append(Fault("Triton is not installed", remedy))
        if triton and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            remedy = "Install gcc, or set CC."
            faults.append(Fault("Triton needs a C compiler and there is none", remedy))
        if triton and not _has_python_headers():
            remedy = f"Install python{sysconfig.get_python_version()}-dev, or its like."
            faults.append(Fault("Triton needs Python's headers and they are missing", remedy))
        return faults


def _has_python_headers() -> bool:
    """Whether the compiler will find Python.h when Triton builds its launcher."""
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    return any(Path(folder, "Python.h").exists() for folder in folders)
