"""Choosing where a config runs: its platform, and a device for each worker."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.discovery import Plugins, Selection, resolve_options, select_platform
from engine.plugin import Config, EngineError, Placement

if TYPE_CHECKING:
    from engine.plugin import Device


@dataclass(frozen=True)
class DeviceChoice:
    """For the commands that question a device in their own process, with no worker."""

    selection: Selection
    config: Config
    """With the platform's defaults filled in."""
    placement: Placement

    def open(self) -> Device:
        return self.selection.platform.open(self.placement, self.config)


def select(plugins: Plugins, config: Config) -> tuple[Selection, Config]:
    """The platform, and the config with its defaults filled in."""
    selection = select_platform(plugins, config.platform)
    return selection, configure(selection, config)


def configure(selection: Selection, config: Config) -> Config:
    platform = selection.platform
    return platform.configure(resolve_options(platform, config), selection.detection)


def place(selection: Selection, config: Config, ranks: int) -> list[Placement]:
    """A place on this host for each of so many workers."""
    platform = selection.platform
    placements = platform.placement(selection.detection, config, ranks)
    if not placements:
        raise EngineError(
            f"The platform {platform.name} lists no device to run on. Its detect() must return "
            "at least one DeviceInfo; tell the plugin's authors, or use another --platform."
        )
    if len(placements) < ranks:
        raise EngineError(
            f"The parallel sizes multiply to {ranks} workers, but the platform {platform.name} has "
            f"devices for {len(placements)} here. Lower them, or bring in more hosts with "
            "--distributed-executor-backend ray."
        )
    return placements


def count_sharers(placements: Sequence[Placement], index: int) -> int:
    return sum(other.device is placements[index].device for other in placements)


def choose_device(plugins: Plugins, config: Config) -> DeviceChoice:
    """Select the platform, and give this process the environment of the first worker."""
    selection, config = select(plugins, config)
    here = 1 if config.distributed_executor_backend == "ray" else config.workers
    placement = place(selection, config, here)[0]
    os.environ.update(placement.environment)
    return DeviceChoice(selection, config, placement)
