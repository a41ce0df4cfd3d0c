"""A worker's device on a cluster's node, whose scheduler may have hidden all but that one."""

import os
from collections.abc import Sequence
from dataclasses import replace

from engine.discovery import Plugins, select_platform
from engine.executor.device_choice import count_sharers, place
from engine.executor.worker_process import WorkerConfig
from engine.plugin import Config, DeviceInfo, Placement


class ClusterNode:
    """As the process that will start one worker sees it."""

    def __init__(self, plugins: Plugins, platform: str) -> None:
        self._plugins = plugins
        self._selection = select_platform(plugins, platform)
        self.devices = self._selection.detection.devices

    def placed(
        self, worker: WorkerConfig, index: int, count: int, peers: Sequence[DeviceInfo]
    ) -> WorkerConfig:
        """The config of number `index` of the `count` workers here. `peers` are the `devices` of
        those that belong to its copy of the model, itself included, in order of rank."""
        selection, config = self._selection, worker.config
        places = selection.platform.placement(selection.detection, config, count)
        if len(places) < count:
            own = self._among(peers, config) or place(selection, config, 1)[0]
            places, index = [own], 0
        return replace(worker, placement=places[index], sharers=count_sharers(places, index))

    def _among(self, peers: Sequence[DeviceInfo], config: Config) -> Placement | None:
        """Its place once it sees its peers' devices too, as it must to find the links between them
        and to map their memory. None if it has no peers, or their devices cannot be told apart."""
        platform, uuids = self._selection.platform, [each.uuid for each in peers]
        if len(peers) == 1 or len(set(uuids) - {""}) < len(peers):
            return None

        def own(places: Sequence[Placement]) -> Placement | None:
            return next((each for each in places if each.device.uuid == self.devices[0].uuid), None)

        together = replace(self._selection.detection, devices=tuple(peers))
        if (shown := own(platform.placement(together, config, len(peers)))) is None:
            return None
        os.environ.update(shown.environment)
        detection = select_platform(self._plugins, platform.name).detection
        return own(platform.placement(detection, config, len(peers)))
