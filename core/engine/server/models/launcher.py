"""Measuring and starting the models that share a device. Each has a process of its own, so its
crash is its own, and all of its memory comes back when it is unloaded."""

import ctypes
import gc
import os
import tempfile
import threading
from dataclasses import replace
from weakref import WeakKeyDictionary

import psutil

from engine.api import AsyncLLM
from engine.discovery import Plugins
from engine.executor.footprint import Footprint, measure_device, measure_model
from engine.executor.revisions import LocalFiles
from engine.plugin import Config, EngineError
from engine.plugin.sizes import size
from engine.runtime.loop_process import Sharing
from engine.server.models.served import ServedModel
from engine.server.service import Service, logger
from engine.server.settings import ServerSettings

_SERVER_GROWTH = 64 << 20  # What the server's own process gains as it answers requests.


class Launcher:
    """All but `footprint` block, and may run on several threads at once."""

    def __init__(self, shared: Config, plugins: Plugins, settings: ServerSettings) -> None:
        self._plugins = plugins
        self._settings = settings
        self.memory = memory = measure_device(shared)
        self.budget_bytes = settings.memory_budget_bytes or memory.usable_bytes
        own = psutil.Process().memory_info().rss + _SERVER_GROWTH if memory.is_hosts else 0
        self.room_bytes = self.budget_bytes - own
        """What the budget leaves for models."""
        if self.room_bytes <= memory.process_bytes:
            raise EngineError(
                f"A memory budget of {size(self.budget_bytes)} leaves no room for a model, since "
                f"the processes alone take {size(own + memory.process_bytes)}. Raise "
                "--memory-budget-bytes."
            )
        self._turns = None
        if memory.uses_cores:
            with tempfile.TemporaryFile() as file:  # It has no name, so nothing is left behind.
                self._turns = os.dup(file.fileno())
        self._measured: WeakKeyDictionary[ServedModel, tuple[Footprint, LocalFiles]]
        self._measured = WeakKeyDictionary()

    def footprint(self, model: ServedModel) -> Footprint | None:
        """None until it has been measured, and again once its files have changed."""
        if (known := self._measured.get(model)) is None:
            return None
        try:
            known[1].check()
        except EngineError:
            return None
        return known[0]

    def measure(self, model: ServedModel, abandoned: threading.Event) -> None:
        files = LocalFiles([model.checkpoint], [])
        footprint = measure_model(model.config, self.memory, self.room_bytes, abandoned)
        if footprint.total_bytes > self.room_bytes:
            raise EngineError(
                f"It needs {size(footprint.total_bytes)}, with a KV cache of "
                f"{size(footprint.cache_bytes)}, and the budget has {size(self.room_bytes)} for "
                "models. Raise --memory-budget-bytes, or make it smaller with --quantization, "
                "--max-model-len or --kv-cache-memory-bytes."
            )
        self._measured[model] = footprint, files

    def load(self, model: ServedModel, abandoned: threading.Event) -> Service:
        footprint, _ = self._measured[model]
        logger.info("Loading %s, in %s.", model.name, size(footprint.total_bytes))
        config = replace(model.config, kv_cache_memory_bytes=footprint.cache_bytes)
        sharing = Sharing(self._turns, abandoned)
        llm = AsyncLLM._from_config(config, self._plugins, serving=True, sharing=sharing)
        try:
            return Service(llm, model.name, model.settings, self._settings.max_queued_requests)
        except BaseException:
            llm.close()
            raise

    def unload(self, service: Service) -> None:
        service.llm.close()

    def trim(self) -> None:
        """Give back what an unloaded model had in this process. glibc would keep the many small
        pieces of its tokenizer, once for each thread that has loaded one."""
        gc.collect()
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            malloc_trim(0)
