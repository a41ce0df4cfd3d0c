"""Finding AMD GPUs, and what each architecture can do."""

import os
from collections.abc import Mapping, Sequence

from engine.plugin import Detection, DeviceInfo
from engine_rocm import masks
from engine_rocm.gpu import Gpu
from engine_rocm.kfd import ask_kfd, kfd_loaded
from engine_rocm.smi import ask_amdsmi
from engine_triton import (
    TRITON_ATTENTION,
    Abilities,
    Fault,
    GpuOptions,
    GpuPlatform,
    Runtime,
    TorchBuild,
    gpu_vendors,
    hidden_by,
)

_PCI_VENDOR = 0x1002

_ATTENTION = TRITON_ATTENTION | {"standard": ("aiter", "triton", "flex", "reference")}

# Prefixes of architectures.
_FP8 = {"gfx942": "float8_e4m3fnuz", "gfx95": "float8_e4m3fn", "gfx12": "float8_e4m3fn"}
_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c", "gfx10")

_NO_DRIVER = Fault(
    "the machine has an AMD GPU, but the amdgpu driver's compute interface (KFD) is not loaded",
    "Install the amdgpu driver and load it with modprobe amdgpu.",
)
_NO_ACCESS = Fault(
    "this process may not open /dev/kfd and the GPU's node in /dev/dri",
    "Join the render and video groups or, in a container, pass "
    "--device /dev/kfd --device /dev/dri.",
)


class RocmPlatform(GpuPlatform):
    name = "rocm"
    priority = 250
    options = GpuOptions

    def detect(self) -> Detection:
        gpus, in_hip_order = ask_amdsmi(self.root)
        if not (gpus and in_hip_order):
            gpus = ask_kfd(self.root) or gpus
        if not gpus and _PCI_VENDOR not in gpu_vendors(self.root):
            return Detection("absent", "no AMD GPU was found")

        hip_variable = masks.hip_variable(os.environ)
        runtime_gpus = masks.rocr_visible(gpus, os.environ.get(masks.ROCR))
        visible = masks.hip_visible(runtime_gpus, os.environ.get(hip_variable))
        for variable, left in ((masks.ROCR, runtime_gpus), (hip_variable, visible)):
            mask = os.environ.get(variable)
            if mask is not None and (not left if gpus else masks.hides_any_machine(mask)):
                return hidden_by(variable, mask)

        if not gpus:
            return self.verdict([], [_NO_ACCESS if kfd_loaded(self.root) else _NO_DRIVER])
        devices = [_describe(gpu, runtime_gpus.index(gpu), visible) for gpu in visible]
        faults = TorchBuild.installed().faults("ROCm", triton=self.abilities(devices[0]).triton)
        if kfd_loaded(self.root) and not os.access(self.root / "dev/kfd", os.R_OK | os.W_OK):
            faults.insert(0, _NO_ACCESS)
        return self.verdict(devices, faults)

    def abilities(self, device: DeviceInfo) -> Abilities:
        architecture = str(device.details["architecture"])
        old = architecture.startswith(_WITHOUT_BF16)
        return Abilities(
            dtypes=("float16", "float32") if old else ("bfloat16", "float16", "float32"),
            fp8=next((fp8 for name, fp8 in _FP8.items() if architecture.startswith(name)), None),
            triton=not old,
            attention=_ATTENTION,
        )

    def pin(self, devices: Sequence[DeviceInfo]) -> Mapping[str, str]:
        # By index: partitions of one GPU can share a UUID, and some GPUs have none.
        indices = ",".join(str(device.details["hip_index"]) for device in devices)
        return {masks.HIP: indices, masks.CUDA: indices}

    def attention_priorities(self) -> Mapping[str, Sequence[str]]:
        return _ATTENTION

    def runtime(self) -> Runtime:
        import torch

        # torch's ROCm build calls HIP "cuda" and RCCL "nccl".
        options = {"capture_error_mode": "thread_local"}
        return Runtime("HIP", "cuda", "nccl", torch.cuda.CUDAGraph, options)


def _describe(gpu: Gpu, hip_index: int, visible: Sequence[Gpu]) -> DeviceInfo:
    nodes = {other.node for other in visible}
    linked = len(nodes) > 1 and all(nodes - {g.node} <= g.xgmi_peers for g in visible)
    details = {
        "architecture": gpu.architecture,
        "hip_index": hip_index,
        "xgmi_fully_connected": linked,
    }
    return DeviceInfo(gpu.name, gpu.uuid, gpu.memory_bytes, details)
