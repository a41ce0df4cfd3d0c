"""A kind of hardware, as seen before any device is touched."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from engine.plugin.config import Config
    from engine.plugin.device import Device

Status = Literal["usable", "absent", "hidden", "broken"]


@dataclass(frozen=True)
class DeviceInfo:
    """One visible device. It needs a name, and no two may have the same `uuid` unless it is empty.
    `details` holds whatever else the plugin learnt, as JSON values."""

    name: str
    uuid: str = ""
    memory_bytes: int = 0
    details: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Detection:
    """A platform's verdict on this machine, with a `reason` whatever it is.

    `status` is "usable", "absent" (no such hardware), "hidden" (the user's mask hides all of it)
    or "broken" (the hardware is there, the software is wrong). `devices` are the visible ones, in
    the runtime's order. `hints` are lines for the operator, shown at start-up and by the doctor.
    An absent platform with `on_request` set still runs when `--platform` names it.
    """

    status: Status
    reason: str
    remedy: str = ""
    devices: tuple[DeviceInfo, ...] = ()
    hints: tuple[str, ...] = ()
    on_request: bool = False


@dataclass(frozen=True)
class Placement:
    """Where one worker runs. `environment` is set in its process before the device is opened."""

    device: DeviceInfo
    environment: Mapping[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    """The logical CPUs that the plugin binds the worker to. Empty: it is not bound."""
    memory_nodes: tuple[int, ...] = ()
    """The NUMA nodes that the plugin takes the worker's memory from. Empty: any."""


class Platform(ABC):
    """A kind of hardware. Making one is cheap: it imports no torch and initialises no device."""

    name: str
    """What `--platform` takes: lower-case letters, digits and underscores."""

    priority: int = 100
    """The usable platform of highest priority is selected. One of 0 or less is a fallback, which
    is never selected automatically while another platform is broken."""

    options: type | None = None
    """A frozen dataclass of `setting` fields. Field `x` is the flag `--NAME-x` and `LLM`'s
    argument `NAME_x`; the checked values arrive as `Config.platform_options`."""

    cluster_resource: str = "CPU"
    """The resource of which Ray reserves one unit for each worker: "GPU", say."""

    loop_mode: Literal["thread", "process"] = "thread"
    """Where `engine serve` runs the loop unless `--loop-mode` says. "process" suits a device whose
    steps are short or launched from Python, since HTTP then cannot hold up a step by the GIL."""

    @abstractmethod
    def detect(self) -> Detection:
        """Look for the hardware. This runs in a child process, under a time limit."""

    def configure(self, config: Config, detection: Detection) -> Config:
        """Fill in this platform's defaults, and raise `EngineError` for what it cannot do."""
        return config

    def placement(self, detection: Detection, config: Config, ranks: int) -> list[Placement]:
        """Give each of this host's `ranks` workers a device: fewer, if there are too few. By
        default they are taken in order. Workers that are given the same entry of
        `detection.devices` share its memory."""
        return [Placement(device) for device in detection.devices[:ranks]]

    def attention_priorities(self) -> Mapping[str, Sequence[str]]:
        """Every list that its devices' `attention_priority` returns, labelled for the tables."""
        return {"standard": ["reference"]}

    @abstractmethod
    def open(self, placement: Placement, config: Config) -> Device:
        """Initialise the device, in the worker's process. Import torch here, not before.

        One process may open it again, even before the last `Device` is closed.
        """
