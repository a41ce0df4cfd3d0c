"""Workers on a Ray cluster. Each is the child of an actor, which hands its messages on."""

import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine.discovery import load_plugins
from engine.executor.child_process import ChildProcess, NodesMissingError, WorkerLostError
from engine.executor.cluster_node import ClusterNode
from engine.executor.executor import ResolvedModel
from engine.executor.remote import POLL_SECONDS, WorkerHandle
from engine.executor.worker_process import WorkerConfig, start_worker
from engine.plugin import DeviceInfo, EngineError, Placement

_UNPLACED = Placement(DeviceInfo(""))  # Only a node knows its own devices.
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus"}  # Ray takes these by names of their own.


class RayLauncher:
    """A placement group with a bundle for each worker, on a cluster that is running already."""

    def __init__(self, model: ResolvedModel) -> None:
        self._platform, self._config = model.selection.platform, model.config
        if not ray.is_initialized():
            try:
                ray.init(address="auto", logging_level=logging.WARNING)
            except (ConnectionError, RayError) as error:
                raise EngineError(
                    "No Ray cluster could be joined. Start one with `ray start --head`, or set "
                    f"RAY_ADDRESS. Ray says: {error}"
                ) from error
        resource, count = self._platform.cluster_resource, model.config.workers
        self._group = ray.util.placement_group([{resource: 1}] * count, "PACK")
        if not self._group.wait(model.config.worker_timeout):
            self.close()
            free = ray.available_resources().get(resource, 0)
            raise EngineError(
                f"{count} workers need {count} of Ray's resource {resource}, and the cluster has "
                f"{free:g} free. Add nodes, or lower the parallel sizes."
            )
        nodes = self._nodes()
        self._bundles = sorted(nodes, key=nodes.__getitem__)  # So that neighbours share a host.

    def launch(
        self, ranks: range, workers: list[WorkerHandle], abandoned: threading.Event
    ) -> list[WorkerConfig]:
        platform, config = self._platform.name, self._config
        get = partial(_get, seconds=config.worker_timeout, abandoned=abandoned)
        actors = [self._actor(self._bundles[rank]) for rank in ranks]
        workers += [_RayHandle(actor, config.worker_timeout, abandoned) for actor in actors]
        try:
            addresses = get([actor.address.remote() for actor in actors])
        except WorkerLostError as lost:
            raise NodesMissingError(
                f"The Ray cluster cannot start every worker ({str(lost).rstrip('.')}). A node is "
                "down, cannot be reached or lacks engine. Check the network and `ray status`."
            ) from lost
        nodes = self._nodes()
        everyone = [nodes[bundle] for bundle in self._bundles]
        hosts = tuple(everyone[rank] for rank in ranks)
        if len(set(hosts)) == 1:
            addresses = [WorkerConfig.address] * len(actors)
        store = get(actors[0].listen.remote(addresses[0]))
        seen = get([actor.detect.remote(platform) for actor in actors])
        launches = []
        for actor, rank, host, address in zip(actors, ranks, hosts, addresses, strict=True):
            worker = WorkerConfig(platform, config, _UNPLACED, rank, hosts, 1, store, None, address)
            index, count = everyone[:rank].count(host), everyone.count(host)
            here = (each for each, at in zip(seen, hosts, strict=True) if at == host)
            peers = [device for each in here for device in each]
            launches.append(actor.launch.remote(worker, index, count, peers))
        return list(get(launches))

    def close(self) -> None:
        if ray.is_initialized():
            ray.util.remove_placement_group(self._group)

    def _actor(self, bundle: int) -> Any:
        resource = self._platform.cluster_resource
        needs = {_OPTIONS[resource]: 1} if resource in _OPTIONS else {"resources": {resource: 1}}
        where = PlacementGroupSchedulingStrategy(self._group, bundle)
        options = {"num_cpus": 0, "scheduling_strategy": where} | needs
        return ray.remote(_RayActor).options(**options).remote()

    def _nodes(self) -> dict[int, str]:
        """Each bundle's node. Ray moves a bundle whose node has died."""
        return dict(ray.util.placement_group_table(self._group)["bundles_to_node_id"])


class _RayHandle:
    """A `WorkerHandle`. Ray runs an actor's calls one at a time, in order."""

    def __init__(self, actor: Any, seconds: float, abandoned: threading.Event) -> None:
        self._actor = actor
        self._get = partial(_get, seconds=seconds, abandoned=abandoned)

    def send(self, message: object) -> None:
        self._actor.child.remote("send", message)

    def receive(self, seconds: float) -> Any:
        return self._get(self._actor.child.remote("receive", seconds))

    def failure(self) -> Any:
        return self._get(self._actor.child.remote("failure"))

    def hang_up(self) -> None:
        if ray.is_initialized():  # If it has shut down first, it has taken the actors with it.
            self._actor.child.remote("hang_up")

    def close(self, patience: float) -> None:
        if ray.is_initialized():
            with suppress(WorkerLostError):
                _get(self._actor.child.remote("close", patience), patience)
            ray.kill(self._actor)


class _RayActor:
    _listener: socket.socket | None = None
    _child: ChildProcess | None = None

    def address(self) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def listen(self, address: str) -> tuple[str, int]:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        return address, self._listener.getsockname()[1]

    def detect(self, platform: str) -> Sequence[DeviceInfo]:
        """Ray hides all accelerators but the one that it gave this actor."""
        self._node = ClusterNode(load_plugins(), platform)
        return self._node.devices

    def launch(
        self, worker: WorkerConfig, index: int, count: int, peers: Sequence[DeviceInfo]
    ) -> WorkerConfig:
        """Start the worker. The arguments are those of `ClusterNode.placed`."""
        shared = [self._listener.fileno()] if self._listener else []
        worker = self._node.placed(worker, index, count, peers)
        self._child = start_worker(worker, os.getcwd(), os.environ, shared)
        return replace(worker, listener=min(shared, default=None))

    def child(self, method: str, *arguments: object) -> Any:
        return getattr(self._child, method)(*arguments) if self._child else None


def _get(calls: Any, seconds: float, abandoned: threading.Event | None = None) -> Any:
    """A cut link raises nothing in Ray until its health checks give the node up."""
    deadline = time.monotonic() + seconds + 1
    while time.monotonic() < deadline:
        try:
            return ray.get(calls, timeout=POLL_SECONDS)
        except GetTimeoutError:
            if abandoned and abandoned.is_set():
                raise WorkerLostError("The engine has been closed.") from None
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, EngineError):
                raise error.cause from None
            cause = str(error).strip().partition("\n")[0]
            raise WorkerLostError(f"Ray has lost a worker: {cause}") from error
    raise WorkerLostError(f"A worker's node has not answered for {seconds:.0f} s.")
