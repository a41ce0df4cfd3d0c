"""Finding Intel GPUs."""

import os
from collections.abc import Mapping, Sequence

from engine.plugin import Detection, DeviceInfo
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
from engine_xpu.mask import HIERARCHY, MASK, Unit, hides_any_machine, visible
from engine_xpu.sysman import SysmanError, ask_sysman

_PCI_VENDOR = 0x8086
_GRAPHS_WITH_COLLECTIVES_SINCE = 2, 14  # In an earlier torch, replays corrupt XCCL's sums.

_INSTALL_DRIVER = (
    "Install Intel's GPU driver and Level Zero, and join the render group or, in a container, "
    "pass --device /dev/dri."
)


class XpuPlatform(GpuPlatform):
    name = "xpu"
    priority = 200
    options = GpuOptions

    def detect(self) -> Detection:
        mask = os.environ.get(MASK)
        try:
            cards = ask_sysman()
            trouble = "is not installed" if cards is None else "does not see it"
        except SysmanError as error:
            cards, trouble = [], f"failed: {error}"
            # Sysman is missing under WSL, where the runtime itself works.
            if TorchBuild.installed().runtime == "XPU" and (devices := self._ask_torch(mask)):
                return self._judge(devices)
        if cards:
            units = visible(cards, mask, os.environ.get(HIERARCHY))
            if not units:
                return hidden_by(MASK, mask or "")
            return self._judge([self._describe(unit) for unit in units])
        if _PCI_VENDOR not in gpu_vendors(self.root):
            return Detection("absent", "no Intel GPU was found")
        if hides_any_machine(mask):
            return hidden_by(MASK, mask or "")
        reason = f"the machine has an Intel GPU, but Level Zero {trouble}"
        return self.verdict([], [Fault(reason, _INSTALL_DRIVER)])

    def abilities(self, device: DeviceInfo) -> Abilities:
        return Abilities(
            ("bfloat16", "float16", "float32"),
            fp8=None,
            triton=True,
            attention=TRITON_ATTENTION,
            # Arc refuses 4 GiB, and torch rounds a size up. The Data Center GPU Max takes more.
            largest_allocation=None if "GPU Max" in device.name else 2**32 - 2**24,
        )

    def pin(self, devices: Sequence[DeviceInfo]) -> Mapping[str, str]:
        return {MASK: ",".join(str(device.details["affinity_mask"]) for device in devices)}

    def runtime(self) -> Runtime:
        import torch

        graph = getattr(torch.xpu, "XPUGraph", None)
        release = tuple(map(int, torch.__version__.split(".")[:2]))
        sound = release >= _GRAPHS_WITH_COLLECTIVES_SINCE
        return Runtime("XPU", "xpu", "xccl", graph, captures_collectives=sound)

    def _judge(self, devices: Sequence[DeviceInfo]) -> Detection:
        return self.verdict(devices, TorchBuild.installed().faults("XPU", triton=True))

    def _describe(self, unit: Unit) -> DeviceInfo:
        card = unit.card
        memory = card.memory_bytes * len(unit.tiles) // card.tiles
        part = "" if len(unit.tiles) == card.tiles else "/" + "+".join(map(str, unit.tiles))
        return DeviceInfo(
            card.name,
            card.uuid + part,
            system_memory("MemTotal", self.root) if card.integrated else memory,
            _details(unit.mask, card.integrated) | {"tiles": list(unit.tiles)},
        )

    def _ask_torch(self, mask: str | None) -> list[DeviceInfo]:
        """The runtime applies the mask itself, in order of index."""
        import torch

        entries = sorted({int(e) for e in (mask or "").split(",") if e.strip().isdecimal()})
        devices = []
        for index in range(torch.xpu.device_count()):
            gpu = torch.xpu.get_device_properties(index)
            own_mask = str(entries[index]) if index < len(entries) else mask or str(index)
            details = _details(own_mask, getattr(gpu, "is_integrated_gpu", False))
            devices.append(DeviceInfo(gpu.name, str(gpu.uuid), gpu.total_memory, details))
        return devices


def _details(mask: str, integrated: bool) -> dict[str, object]:
    return {"architecture": "Xe", "affinity_mask": mask, "unified_memory": integrated}
