"""Finding NVIDIA GPUs, and what each generation can do."""

import os
from collections.abc import Mapping, Sequence

from engine.plugin import Config, Detection, DeviceInfo, DType, Placement
from engine_cuda.driver import ask_driver
from engine_cuda.gpu import CHECK_DRIVER, MISMATCH, Gpu, Report
from engine_cuda.mask import MASK, hides_any_machine, visible
from engine_cuda.nvml import ask_nvml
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
    system_memory,
)

_PCI_VENDOR = 0x10DE

_ATTENTION = TRITON_ATTENTION | {
    "standard": ("flash_attn", "flashinfer", "triton", "flex", "reference"),
    "mla": (
        *("flash_attn_mla", "flashmla", "flashinfer_mla", "triton_mla", "flashmla_sparse"),
        "reference",
    ),
    "encoder": ("flash_attn", "sdpa", "triton", "reference"),
}
_ATTENTION_10X = {
    "standard": ("flashinfer", "flash_attn", "triton", "flex", "reference"),
    "mla": (
        *("flashinfer_mla", "cutlass_mla", "flash_attn_mla", "flashmla", "triton_mla"),
        *("flashmla_sparse", "reference"),
    ),
}
_DTYPES_SINCE: dict[DType, tuple[int, int]] = {
    "bfloat16": (8, 0),
    "float16": (6, 0),
    "float32": (0, 0),
}
_FP8_SINCE, _TRITON_SINCE = (8, 9), (7, 0)

_NO_DRIVER = Fault(
    "CUDA's driver library (libcuda.so.1) is missing",
    "Install NVIDIA's driver or, in a container, pass --gpus all.",
)
_NO_SLICES = Fault(
    "the GPU is in MIG mode and has no instances",
    "Create one with nvidia-smi mig, or turn MIG off with nvidia-smi -mig 0.",
)
_UNSEEN = Fault("the machine has an NVIDIA GPU that CUDA's driver does not see", CHECK_DRIVER)


class CudaPlatform(GpuPlatform):
    name = "cuda"
    priority = 300
    options = GpuOptions

    def detect(self) -> Detection:
        mask, nvml = os.environ.get(MASK), ask_nvml() or Report()
        # NVML knows neither CUDA's default order nor which slices it will take.
        in_pci_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        settled = in_pci_order and bool(nvml.gpus) and not nvml.partitioned
        driver = ask_driver(enumerate_gpus=not settled)
        if driver and driver.gpus:
            known = {gpu.uuid[4:]: gpu for gpu in nvml.gpus}
            # The driver is the surer of the two that a GPU shares the host's memory.
            gpus = [known.get(g.uuid[4:], g) if g.memory_bytes else g for g in driver.gpus]
            return self._judge(gpus, driver, [MISMATCH] if nvml.fault == MISMATCH else [])

        fault = nvml.fault or (driver.fault if driver else _NO_DRIVER)
        if not (nvml.has_gpu or (driver and driver.has_gpu) or self._has_gpu()):
            return Detection("absent", "no NVIDIA GPU was found")
        gpus = visible(nvml.gpus, mask)
        if mask is not None:
            # Without NVML's list, a sound driver that lists nothing is the judge of the mask.
            refused = fault is None and mask.split(",")[0] != "0"
            if not gpus if nvml.gpus else refused or hides_any_machine(mask):
                return hidden_by(MASK, mask)
        if fault is None and not settled:
            fault = _NO_SLICES if nvml.partitioned and not nvml.gpus else _UNSEEN
        return self._judge(gpus, driver, [fault] if fault else [])

    def abilities(self, device: DeviceInfo) -> Abilities:
        capability = _version(str(device.details["compute_capability"]))
        return Abilities(
            dtypes=tuple(dtype for dtype, since in _DTYPES_SINCE.items() if capability >= since),
            fp8="float8_e4m3fn" if capability >= _FP8_SINCE else None,
            triton=capability >= _TRITON_SINCE,
            attention=_ATTENTION | _ATTENTION_10X if capability[0] == 10 else _ATTENTION,
        )

    def pin(self, devices: Sequence[DeviceInfo]) -> Mapping[str, str]:
        return {MASK: ",".join(device.uuid for device in devices)}

    def placement(self, detection: Detection, config: Config, ranks: int) -> list[Placement]:
        devices = detection.devices[:ranks]
        if any(device.uuid.startswith("MIG-") for device in devices):  # A process sees one slice.
            return [Placement(device, self.pin([device])) for device in devices]
        return super().placement(detection, config, ranks)

    def attention_priorities(self) -> Mapping[str, Sequence[str]]:
        newest = {f"{kind}, capability 10.x": names for kind, names in _ATTENTION_10X.items()}
        return _ATTENTION | newest

    def runtime(self) -> Runtime:
        import torch

        # Other threads, such as NCCL's watchdog, may go on using CUDA during a capture.
        options = {"capture_error_mode": "thread_local"}
        return Runtime("CUDA", "cuda", "nccl", torch.cuda.CUDAGraph, options)

    def _has_gpu(self) -> bool:
        """Whether there is a GPU, by signs that need no driver."""
        signs = ("dev/nvidiactl", "etc/nv_tegra_release", "usr/lib/wsl/lib/libcuda.so.1")
        return any((self.root / s).exists() for s in signs) or _PCI_VENDOR in gpu_vendors(self.root)

    def _judge(self, gpus: Sequence[Gpu], driver: Report | None, faults: list[Fault]) -> Detection:
        uuids = {gpu.uuid for gpu in gpus}
        linked = len(gpus) > 1 and all(uuids - {gpu.uuid} <= gpu.nvlink_peers for gpu in gpus)
        devices = [
            DeviceInfo(
                gpu.name,
                gpu.uuid,
                gpu.memory_bytes or system_memory("MemTotal", self.root),
                {
                    "architecture": "sm_{}{}".format(*gpu.capability),
                    "compute_capability": "{}.{}".format(*gpu.capability),
                    "unified_memory": gpu.memory_bytes is None,
                    "nvlink_fully_connected": linked,
                },
            )
            for gpu in gpus
        ]
        if gpus:
            faults = faults + _torch_faults(gpus[0], driver.cuda_version if driver else None)
        return self.verdict(devices, faults)


def _torch_faults(gpu: Gpu, driver_cuda: tuple[int, int] | None) -> list[Fault]:
    build = TorchBuild.installed()
    faults = build.faults("CUDA", triton=gpu.capability >= _TRITON_SINCE)
    if build.runtime != "CUDA":
        return faults
    cuda = _version(build.runtime_version)
    built = f"torch {build.version} is built for CUDA {build.runtime_version}"
    if driver_cuda and driver_cuda[0] < cuda[0]:  # Minor versions are compatible.
        reason = "{}, and the driver runs only CUDA {}.{}".format(built, *driver_cuda)
        remedy = f"Update the driver, or install a CUDA {driver_cuda[0]} build of torch."
        faults.append(Fault(reason, remedy))
    if cuda >= (13, 0) and gpu.capability < (7, 5):
        faults.append(Fault(f"{built}, which dropped this GPU", "Install torch for CUDA 12.6."))
    if cuda < (12, 8) and gpu.capability >= (10, 0):
        remedy = "Install torch for CUDA 12.8 or later."
        faults.append(Fault(f"{built}, which predates this GPU", remedy))
    return faults


def _version(text: str) -> tuple[int, int]:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)
