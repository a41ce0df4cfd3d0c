"""Tells the operator about a GPU that no installed plugin can use."""

from pathlib import Path

from engine_triton import gpu_vendors

_NVIDIA = 0x10DE
_PLUGINS = {_NVIDIA: ("NVIDIA", "cuda"), 0x1002: ("AMD", "rocm"), 0x8086: ("Intel", "xpu")}


def accelerator_hints(root: Path = Path("/")) -> tuple[str, ...]:
    """One line for each vendor that has a GPU in the machine under `root`, but no plugin."""
    vendors = gpu_vendors(root)
    if (root / "etc/nv_tegra_release").exists():  # A Jetson's GPU is not on the PCI bus.
        vendors |= {_NVIDIA}
    present = [plugin for vendor, plugin in _PLUGINS.items() if vendor in vendors]
    if not present:
        return ()
    from importlib.metadata import entry_points

    installed = entry_points(group="engine.plugins.v1").names
    return tuple(
        f"This machine has an {vendor} GPU. To use it, install engine-{name} "
        f"(plugins/{name} in engine's repository)."
        for vendor, name in present
        if name not in installed
    )
