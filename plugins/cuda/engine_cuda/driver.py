"""The visible GPUs according to CUDA's driver library. It makes no context on any of them."""

import ctypes
from ctypes import byref, c_int, c_size_t, create_string_buffer
from uuid import UUID

from engine_cuda.gpu import CHECK_DRIVER, MISMATCH, Gpu, Report
from engine_triton import Fault

# From cuda.h.
_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_FAULTS = {
    802: Fault("the NVLink fabric is not ready", "Start the nvidia-fabricmanager service."),
    803: MISMATCH,
    804: Fault(
        "CUDA's forward-compatibility library does not support this GPU",
        "Remove the cuda-compat package, or update the driver.",
    ),
}


class _CudaError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with CUDA error {code}")
        self.code = code


def ask_driver(*, enumerate_gpus: bool) -> Report | None:
    """The driver's version and, if asked for, the GPUs as the runtime will number them under
    the mask. Listing them starts the driver, which can take seconds. None without the library."""
    try:
        driver = _Driver(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return None
    try:
        gpus = driver.gpus() if enumerate_gpus else ()
        return Report(bool(gpus), gpus, cuda_version=driver.version())
    except AttributeError:  # It lacks a function that came with CUDA 11.4.
        return Report(fault=Fault("NVIDIA's driver is too old", "Update the driver."))
    except _CudaError as error:
        if error.code == _STUB_LIBRARY:
            return None
        if error.code == _NO_DEVICE:
            return Report()
        fault = _FAULTS.get(error.code, Fault(str(error), CHECK_DRIVER))
        return Report(has_gpu=error.code in _FAULTS, fault=fault)


class _Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def version(self) -> tuple[int, int]:
        major, rest = divmod(self._integer("cuDriverGetVersion"), 1000)
        return major, rest // 10

    def gpus(self) -> tuple[Gpu, ...]:
        self._call("cuInit", 0)
        ordinals = range(self._integer("cuDeviceGetCount"))
        return tuple(self._gpu(self._integer("cuDeviceGet", ordinal)) for ordinal in ordinals)

    def _gpu(self, device: int) -> Gpu:
        text, uuid, memory = create_string_buffer(256), create_string_buffer(16), c_size_t()
        self._call("cuDeviceGetName", text, len(text), device)
        self._call("cuDeviceGetUuid_v2", uuid, device)  # A slice's own, where v1 gives its GPU's.
        self._call("cuDeviceTotalMem_v2", byref(memory), device)
        integrated, major, minor = (
            self._integer("cuDeviceGetAttribute", attribute, device)
            for attribute in (_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        name = text.value.decode()
        kind = "MIG" if " MIG " in name else "GPU"
        size = None if integrated else memory.value
        return Gpu(name, f"{kind}-{UUID(bytes=uuid.raw)}", size, (major, minor))

    def _integer(self, function: str, *arguments: object) -> int:
        value = c_int()
        self._call(function, byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise _CudaError(function, code)
