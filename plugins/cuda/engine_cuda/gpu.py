"""What NVIDIA's two libraries say about a machine."""

from dataclasses import dataclass

from engine_triton import Fault

MISMATCH = Fault(
    "NVIDIA's libraries and its kernel driver have a version mismatch",
    "Reboot, or reload the nvidia kernel modules, to finish the driver's update.",
)
CHECK_DRIVER = "Run nvidia-smi and read the kernel's log; reinstall the driver if they show errors."


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG slice of one."""

    name: str
    uuid: str  # "GPU-..." or "MIG-..."
    memory_bytes: int | None  # None where the GPU shares the host's memory
    capability: tuple[int, int]
    nvlink_peers: frozenset[str] = frozenset()  # UUIDs
    parent: str = ""  # a slice's GPU, by UUID


@dataclass(frozen=True)
class Report:
    """The answer of a library that is installed."""

    has_gpu: bool = False
    """Whether the answer shows that there is a GPU. Some errors do."""
    gpus: tuple[Gpu, ...] = ()
    fault: Fault | None = None
    partitioned: bool = False
    """Some GPU is in MIG mode."""
    cuda_version: tuple[int, int] | None = None
    """The newest CUDA that the driver runs."""
