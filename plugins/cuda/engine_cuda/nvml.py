"""The machine's GPUs according to NVML, which ignores `CUDA_VISIBLE_DEVICES`."""

import ctypes
from collections.abc import Callable
from typing import Any

from engine_cuda.gpu import CHECK_DRIVER, MISMATCH, Gpu, Report
from engine_triton import Fault

_NOT_LOADED = Fault("NVIDIA's kernel driver is not loaded", "Install it, or run modprobe nvidia.")


def ask_nvml() -> Report | None:
    """Every GPU in PCI order, with slices in place of a GPU in MIG mode. None without NVML."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # Spares machines without it the binding's import.
        import pynvml
    except (OSError, ImportError):
        return None
    try:
        pynvml.nvmlInit()
        try:
            return _Nvml(pynvml).report()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            return Report(fault=_NOT_LOADED)  # Cloud images carry the library, GPU or not.
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return Report(has_gpu=True, fault=MISMATCH)
        fault = Fault(f"NVML failed with {type(error).__name__}", CHECK_DRIVER)
        return Report(has_gpu=True, fault=fault)


class _Nvml:
    def __init__(self, binding: Any) -> None:
        self._nvml = binding

    def report(self) -> Report:
        nvml = self._nvml
        count = nvml.nvmlDeviceGetCount()
        # A GPU that has fallen off the bus, or that a cgroup withholds, has no handle.
        handles = [self._optional(nvml.nvmlDeviceGetHandleByIndex, i) for i in range(count)]
        handles = sorted((h for h in handles if h is not None), key=self._pci_address)
        if count and not handles:
            return Report(
                has_gpu=True, fault=Fault("NVML can reach none of its GPUs", CHECK_DRIVER)
            )
        by_uuid = {nvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        gpus, partitioned = [], False
        for uuid, handle in by_uuid.items():
            capability = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            mode = self._optional(nvml.nvmlDeviceGetMigMode, handle)
            if mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE:
                partitioned = True
                for part in self._slices(handle):
                    gpus.append(Gpu(*self._identify(part), capability, parent=uuid))
            else:
                others = (other for other in by_uuid if other != uuid)
                peers = frozenset(other for other in others if self._linked(handle, by_uuid[other]))
                gpus.append(Gpu(*self._identify(handle), capability, peers))
        return Report(count > 0, tuple(gpus), partitioned=partitioned)

    def _identify(self, handle: Any) -> tuple[str, str, int | None]:
        nvml = self._nvml
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
        except nvml.NVMLError_NotSupported:
            memory = None
        return nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle), memory

    def _slices(self, handle: Any) -> list[Any]:
        nvml = self._nvml
        places = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        found = (
            self._optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in places
        )
        return [part for part in found if part is not None]

    def _linked(self, a: Any, b: Any) -> bool:
        nvml = self._nvml
        status = self._optional(nvml.nvmlDeviceGetP2PStatus, a, b, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == nvml.NVML_P2P_STATUS_OK)

    def _pci_address(self, handle: Any) -> tuple[int, ...]:
        pci = self._optional(self._nvml.nvmlDeviceGetPciInfo, handle)
        return () if pci is None else (pci.domain, pci.bus, pci.device)

    def _optional(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """None for a query that this GPU, driver or container does not answer."""
        try:
            return query(*arguments)
        except self._nvml.NVMLError:
            return None
