"""How much memory there is, and how much a model would take of it.

A process of its own opens the device to find out, so the one that asks never holds any of it.
"""

import os
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import psutil

from engine.discovery import load_plugins
from engine.executor.checkpoints import find_checkpoints
from engine.executor.child_process import Channel, ChildProcess, WorkerLostError
from engine.executor.device_choice import choose_device
from engine.models.builder.shard import Shard
from engine.plugin import Config

T = TypeVar("T")

_POLL_SECONDS = 0.25
_HOST_SHARE = 0.8  # Of what is free. Other programs need the machine's memory too.
_RUNTIME_BYTES = 1 << 30  # On an accelerator: a process's context, libraries and graphs.
_GROWTH_BYTES = 96 << 20  # On the host: code that only a step runs, and gaps in the heap.
_TRANSFER_BYTES = 96 << 20  # KV blocks on their way to and from the disk.
_TOKEN_BYTES = 1200  # For each of a vocabulary: two tokenizers, and a grammar's trie.


@dataclass(frozen=True)
class DeviceMemory:
    """That of the first device, on which every model has a worker."""

    platform: str
    usable_bytes: int
    """The default budget."""
    process_bytes: int
    """What a process takes of it before it has a model."""
    is_hosts: bool
    """It is the machine's own memory."""
    uses_cores: bool
    """Steps run on the host's cores, and not behind its back."""


@dataclass(frozen=True)
class Footprint:
    total_bytes: int
    cache_bytes: int
    """What `total_bytes` allows for each worker's KV cache."""


def measure_device(config: Config) -> DeviceMemory:
    return _in_child(partial(_device, config), threading.Event())


def measure_model(
    config: Config, memory: DeviceMemory, budget: int, abandoned: threading.Event
) -> Footprint:
    """It reads no weights. Another thread may set `abandoned`, to end the wait."""
    return _in_child(partial(_model, config, memory, budget), abandoned)


def _in_child(work: Callable[[], T], abandoned: threading.Event) -> T:
    child = ChildProcess("The process that measures memory", __name__, 60, os.getcwd(), os.environ)
    try:
        child.send(work)
        while (reply := child.receive(_POLL_SECONDS)) is None:
            if abandoned.is_set():
                raise WorkerLostError("The engine has been closed.")
    finally:
        child.close(0)
    if isinstance(reply, WorkerLostError):
        raise reply
    result: T = reply
    return result


def serve(parent: Channel) -> None:
    parent.send(parent.receive()())


def _device(config: Config) -> DeviceMemory:
    choice = choose_device(load_plugins(), config)
    with closing(choice.open()) as device:
        process = psutil.Process().memory_info().rss if device.shares_memory else _RUNTIME_BYTES
        share = _HOST_SHARE if device.shares_memory else config.gpu_memory_utilization
        usable, name = int(device.free_memory() * share), choice.selection.platform.name
        return DeviceMemory(name, usable, process, device.shares_memory, not device.asynchronous)


def _model(config: Config, memory: DeviceMemory, budget: int) -> Footprint:
    plugins = load_plugins()
    choice = choose_device(plugins, config)
    config = choice.config
    checkpoints = find_checkpoints(config)

    from engine.worker.footprint import cache_bytes, fixed_bytes, loading_bytes
    from engine.worker.setup import build_setup

    with closing(choice.open()) as device:
        shard = Shard.of_rank(config, 0)
        setup = build_setup(config, checkpoints, device, plugins.attention_backends, shard)
        spec, process, workers, besides = setup.models[0].spec, memory.process_bytes, 1, 0
        if memory.is_hosts:  # Measured again, since the model's code may have imported much.
            process = psutil.Process().memory_info().rss + _GROWTH_BYTES
            process += int(config.swap_space * 2**30) + _TRANSFER_BYTES * (spec.task == "generate")
            besides = _TOKEN_BYTES * spec.vocab_size
            if config.distributed_executor_backend != "ray":
                workers = config.workers
            if config.workers > 1 or config.distributed_executor_backend in ("mp", "ray"):
                besides += memory.process_bytes  # The loop's.
        fixed, share = fixed_bytes(setup), (budget - besides) // workers - process
        cache = cache_bytes(config, setup, memory.is_hosts, share - fixed)
        most = max(fixed + cache, loading_bytes(config, setup))
        return Footprint(besides + workers * (process + most), cache)
