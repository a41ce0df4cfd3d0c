"""The GPUs on the PCI bus. The kernel lists them whether or not a driver is loaded."""

from pathlib import Path

_INTEL = 0x8086
_DISPLAY_CONTROLLER, _PROCESSING_ACCELERATOR = 0x03, 0x12


def gpu_vendors(root: Path = Path("/")) -> frozenset[int]:
    """The vendor ids of the machine's GPUs. Intel's integrated graphics do not count."""
    vendors = set()
    for device in (root / "sys/bus/pci/devices").glob("*"):
        try:
            kind = int((device / "class").read_text(), 16) >> 16
            if kind not in (_DISPLAY_CONTROLLER, _PROCESSING_ACCELERATOR):
                continue
            vendor = int((device / "vendor").read_text(), 16)
        except OSError:  # unplugged, or hidden by a sandbox
            continue
        # Intel's integrated GPU has a fixed address, and its accelerators are NPUs or Gaudis.
        if vendor == _INTEL and (kind != _DISPLAY_CONTROLLER or device.name == "0000:00:02.0"):
            continue
        vendors.add(vendor)
    return frozenset(vendors)
