"""The frozen platform. Every command imports this file, so keep torch and drivers out of it."""

from typing import TYPE_CHECKING

from engine.plugin import Config, Detection, DeviceInfo, Placement, Platform, hookimpl

if TYPE_CHECKING:
    from engine.plugin import Device  # It imports torch.


class FrozenPlatform(Platform):
    name = "frozen"
    priority = -10  # 0 or less is a fallback. Make it 100 once `detect` looks for real hardware.

    def detect(self) -> Detection:
        # Ask your driver here. Return "absent", "hidden" or "broken" when that is the truth.
        return Detection("usable", "It runs on the host.", devices=(DeviceInfo("host"),))

    def open(self, placement: Placement, config: Config) -> "Device":
        from engine_frozen.device import FrozenDevice

        return FrozenDevice()


@hookimpl
def engine_platforms() -> list[Platform]:
    return [FrozenPlatform()]
