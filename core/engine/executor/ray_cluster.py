"""Workers on a Ray cluster. Each is the child of an actor, which hands its messages on."""

import logging
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine.discovery import Selection, load_plugins
from engine.executor.cluster_node import Node
from engine.executor.processes import Processes
from engine.executor.transport import Job, WorkerLostError
from engine.plugin import Config, DeviceInfo, EngineError, Placement

_UNPLACED = Placement(DeviceInfo(""))  # Only a node knows its own devices.
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus"}  # Ray takes these by names of their own.


class RayLauncher:
    """A placement group with a bundle for each worker, on a cluster that is running already."""

    def __init__(self, selection: Selection, config: Config) -> None:
        self._platform, self._config = selection.platform, config
        if not ray.is_initialized():
            try:
                ray.init(address="auto", logging_level=logging.WARNING)
            except (ConnectionError, RayError) as error:
                raise EngineError(
                    "No Ray cluster could be joined. Start one with `ray start --head`, or set "
                    f"RAY_ADDRESS. Ray says: {error}"
                ) from error
        resource, count = self._platform.cluster_resource, config.workers
        self._group = ray.util.placement_group([{resource: 1}] * count, "PACK")
        if not self._group.wait(config.worker_timeout):
            self.close()
            free = ray.available_resources().get(resource, 0)
            raise EngineError(
                f"{count} workers need {count} of Ray's resource {resource}, and the cluster has "
                f"{free:g} free. Add nodes, or lower the parallel sizes."
            )
        nodes = self._nodes()
        self._bundles = sorted(nodes, key=nodes.__getitem__)  # So that neighbours share a host.

    def launch(self, ranks: range) -> "Actors":
        config, resource = self._config, self._platform.cluster_resource
        needs = {_OPTIONS[resource]: 1} if resource in _OPTIONS else {"resources": {resource: 1}}
        actors: list[Any] = [
            ray.remote(_Relay)
            .options(
                **{"num_cpus": 0} | needs,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, self._bundles[r]),
            )
            .remote()
            for r in ranks
        ]
        transport = Actors(actors, config.worker_timeout)
        try:
            addresses = transport.gather([actor.address.remote() for actor in actors])
            nodes = self._nodes()
            everyone = [nodes[bundle] for bundle in self._bundles]
            hosts = tuple(everyone[rank] for rank in ranks)
            if len(set(hosts)) == 1:
                addresses = [Job.address] * len(actors)
            (store,) = transport.gather([actors[0].listen.remote(addresses[0])])
            seen = transport.gather([each.detect.remote(self._platform.name) for each in actors])
            launches = []
            for actor, rank, host, address in zip(actors, ranks, hosts, addresses, strict=True):
                job = Job(
                    self._platform.name, config, _UNPLACED, rank, hosts, 1, store, None, address
                )
                index, count = everyone[:rank].count(host), everyone.count(host)
                here = (each for each, at in zip(seen, hosts, strict=True) if at == host)
                peers = [device for each in here for device in each]
                launches.append(actor.launch.remote(job, index, count, peers))
            transport.jobs = transport.gather(launches)
        except BaseException:
            transport.close(0)
            raise
        return transport

    def close(self) -> None:
        if ray.is_initialized():
            ray.util.remove_placement_group(self._group)

    def _nodes(self) -> dict[int, str]:
        """Each bundle's node. Ray moves a bundle whose node has died."""
        return dict(ray.util.placement_group_table(self._group)["bundles_to_node_id"])


class Actors:
    """A `Transport`."""

    jobs: Sequence[Job] = ()

    def __init__(self, actors: Sequence[Any], seconds: float) -> None:
        self._actors = actors
        self._seconds = seconds

    def send(self, message: object, ranks: Sequence[int]) -> None:
        for rank in ranks:
            self._actors[rank].send.remote(message)

    def receive(self, rank: int, seconds: float) -> Any:
        (message,) = self.gather([self._actors[rank].receive.remote(seconds)])
        if message is None:
            self.gather([actor.check.remote() for actor in self._actors])
        return message

    def gather(self, calls: list[Any]) -> list[Any]:
        try:
            return ray.get(calls, timeout=self._seconds + 1)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, EngineError):
                raise error.cause from None
            cause = str(error).strip().partition("\n")[0]
            raise WorkerLostError(f"Ray has lost a worker: {cause}") from error

    def close(self, patience: float) -> None:
        if not ray.is_initialized():  # It has shut down first, and taken the actors with it.
            return
        with suppress(RayError):
            ray.get([actor.close.remote(patience) for actor in self._actors], timeout=patience + 1)
        for actor in self._actors:
            ray.kill(actor)


class _Relay:
    """The actor. Ray runs its calls one at a time, in the order in which they were made."""

    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._lost: WorkerLostError | None = None
        self._messages: list[object] = []
        self._child: Processes | None = None

    def address(self) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def listen(self, address: str) -> tuple[str, int]:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        return address, self._listener.getsockname()[1]

    def detect(self, platform: str) -> Sequence[DeviceInfo]:
        """Ray hides all accelerators but the one that it gave this actor."""
        self._node = Node(load_plugins(), platform)
        return self._node.devices

    def launch(self, job: Job, index: int, count: int, peers: Sequence[DeviceInfo]) -> Job:
        """Start the worker. The arguments are those of `Node.placed`."""
        shared = [self._listener.fileno()] if self._listener else []
        job = self._node.placed(job, index, count, peers)
        job = replace(job, listener=min(shared, default=None))
        self._child = Processes([job], shared, os.getcwd(), dict(os.environ))
        return job

    def send(self, message: object) -> None:
        """Nobody reads its result, so a loss is kept for `check`."""
        try:
            if self._child and not self._lost:
                self._child.send(message, [0])
        except WorkerLostError as error:
            self._lost = error

    def check(self, seconds: float = 0) -> None:
        if self._lost:
            raise self._lost
        if self._child and (message := self._child.receive(0, seconds)) is not None:
            self._messages.append(message)

    def receive(self, seconds: float) -> Any:
        if not self._messages:
            self.check(seconds)
        return self._messages.pop(0) if self._messages else None

    def close(self, patience: float) -> None:
        if self._child:
            self._child.close(patience)
