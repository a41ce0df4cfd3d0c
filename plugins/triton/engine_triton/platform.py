"""The part of a GPU platform that does not depend on the vendor."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine.plugin import (
    Config,
    Detection,
    DeviceInfo,
    EngineError,
    Placement,
    Platform,
)
from engine_triton.toolchain import Fault
from engine_triton.vendor import Abilities, Runtime

if TYPE_CHECKING:
    from engine.plugin import Device

_LARGE_GPU_BYTES = 32 * 2**30

TRITON_ATTENTION: dict[str, tuple[str, ...]] = {
    "standard": ("triton", "flex", "reference"),
    "encoder": ("triton", "sdpa", "reference"),
    "mla": ("triton_mla", "reference"),
    **dict.fromkeys(("indexer", "compressor", "conv", "ssm", "delta"), ("triton", "reference")),
}
"""The priority lists of a GPU with no vendor's library, by `AttentionSpec.kind`."""


class GpuPlatform(Platform):
    """A vendor supplies `detect`, `abilities`, `pin` and `runtime`.

    Two keys of a device's `details` are read, if they are there: "architecture", a name for the
    log, and "unified_memory", true if it shares the host's memory. `root` is where /sys, /dev,
    /proc and /etc are found.
    """

    cluster_resource = "GPU"
    loop_mode = "process"

    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root

    @abstractmethod
    def abilities(self, device: DeviceInfo) -> Abilities:
        """What a device that `detect` found can do."""

    @abstractmethod
    def pin(self, devices: Sequence[DeviceInfo]) -> Mapping[str, str]:
        """The environment in which the runtime sees these devices alone, in this order."""

    @abstractmethod
    def runtime(self) -> Runtime:
        """Called in the worker's process, so it may import torch."""

    def verdict(self, devices: Sequence[DeviceInfo], faults: Sequence[Fault]) -> Detection:
        """Broken by all of `faults`; else usable, or absent if there are no devices. The devices'
        details gain their abilities."""
        if not (devices or faults):
            return Detection("absent", "no GPU was found")
        described = []
        for device in devices:
            can = self.abilities(device)
            details = {**device.details, "dtypes": list(can.dtypes), "fp8": can.fp8}
            described.append(replace(device, details=details))
        names = [device.name for device in devices]
        found = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        if not faults:
            return Detection("usable", f"found {found}", devices=tuple(described))
        reasons, remedies = zip(*faults, strict=True)
        reason = (f"found {found}, but " if found else "") + "; ".join(reasons)
        return Detection("broken", reason, " ".join(remedies), tuple(described))

    def configure(self, config: Config, detection: Detection) -> Config:
        device = detection.devices[0]
        can = self.abilities(device)
        architecture = device.details.get("architecture")
        gpu = f"{device.name} ({architecture})" if architecture else device.name
        if config.dtype != "auto" and config.dtype not in can.dtypes:
            raise EngineError(f"{gpu} cannot run {config.dtype}. Use --dtype {can.dtypes[0]}.")
        if config.kv_cache_dtype == "fp8" and can.fp8 is None:
            raise EngineError(f"{gpu} has no fp8. Use --kv-cache-dtype auto.")
        step_tokens = 8192 if device.memory_bytes >= _LARGE_GPU_BYTES else 2048
        return replace(
            config,
            max_num_seqs=config.max_num_seqs or 256,
            max_num_batched_tokens=config.max_num_batched_tokens or step_tokens,
        )

    def placement(self, detection: Detection, config: Config, ranks: int) -> list[Placement]:
        """All workers see all of their GPUs, under the same numbers, to map each other's memory."""
        devices = detection.devices[:ranks]
        if len(devices) == 1:
            return [Placement(devices[0], self.pin(devices))]
        return [
            Placement(replace(gpu, details={**gpu.details, "ordinal": index}), self.pin(devices))
            for index, gpu in enumerate(devices)
        ]

    def attention_priorities(self) -> Mapping[str, Sequence[str]]:
        return TRITON_ATTENTION

    def open(self, placement: Placement, config: Config) -> Device:
        from engine_triton.device import GpuDevice

        return GpuDevice(self.runtime(), placement.device, self.abilities(placement.device), config)


def hidden_by(variable: str, value: str) -> Detection:
    """The verdict when a mask leaves no device."""
    return Detection(
        "hidden", f"{variable}={value!r} hides every GPU", f"Unset {variable}, or list a GPU in it."
    )
