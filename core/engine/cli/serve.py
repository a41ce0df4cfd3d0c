"""`engine serve`."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from engine.cli.model_list import ModelList
from engine.cli.signals import own_handlers
from engine.cli.terminal import log_to_stderr
from engine.discovery import Plugins
from engine.plugin import EngineError
from engine.server.settings import ServerSettings

if TYPE_CHECKING:
    from engine.server.models.served import Models


def serve(models: ModelList, server: ServerSettings, plugins: Plugins) -> None:
    """Serve models over the OpenAI API.

    One MODEL is loaded at once, and stays. Of several, each loads when a request names it. With
    none, it offers all that have been downloaded.
    """
    from engine.server.guards.hosts import listed_hosts
    from engine.server.guards.origins import listed_origins
    from engine.server.listener import listen

    listed_hosts(server.allowed_hosts)  # A mistake in these fails before the model loads.
    listed_origins(server.allowed_origins)
    if not server.api_key and (key := os.environ.get("ENGINE_API_KEY", "").strip()):
        server = replace(server, api_key=(key,))
    with listen(server) as listener:
        from engine.server.run import run_server

        log_to_stderr()
        with _started(models, server, plugins) as served:
            if server.generate_api_key and not server.api_key:
                server = replace(server, api_key=(_new_key(),))
            with own_handlers():  # A server that is ready drains before it ends.
                run_server(served, server, listener)


@contextmanager
def _started(models: ModelList, server: ServerSettings, plugins: Plugins) -> Iterator[Models]:
    from engine.api import AsyncLLM
    from engine.server.models.served import OneModel
    from engine.server.service import Service

    if len(models.named) != 1 or server.memory_budget_bytes or models.named[0][1].keep_alive:
        yield _pool(models, server, plugins)
        return
    [(config, settings)] = models.named
    with AsyncLLM._from_config(config, plugins, serving=True) as llm:
        yield OneModel(Service(llm, config.model, settings, server.max_queued_requests))


def _pool(models: ModelList, server: ServerSettings, plugins: Plugins) -> Models:
    from engine.server.models.catalog import DownloadedModels, named_models
    from engine.server.models.launcher import Launcher
    from engine.server.models.pool import ModelPool
    from engine.server.service import logger

    shared = models.shared[0]
    if server.enable_sleep_mode:
        raise EngineError(
            "--enable-sleep-mode is for one model that stays loaded. Leave it out: these give "
            "their memory back after --keep-alive."
        )
    if any(config.loop_mode == "thread" for config, _ in (models.shared, *models.named)):
        raise EngineError(
            "Models that load on demand each need a process. Leave out --loop-mode thread."
        )
    scan = None if models.named else DownloadedModels(*models.shared).scan
    served = scan() if scan else named_models(models.named, shared)
    pool = ModelPool(served, Launcher(shared, plugins, server), server, scan)
    for topic, note in pool.notes.items():
        logger.info("%s: %s", topic, note)
    offered = ", ".join(f"{model.name} ({model.task})" for model in served)
    logger.info("models: %s", offered or f"none. {pool.more_advice}")
    return pool


def _new_key() -> str:
    key = f"sk-{secrets.token_hex(24)}"
    print(
        f"API key: {key}\nIt lasts until the server stops. To choose your own, set ENGINE_API_KEY.",
        file=sys.stderr,
    )
    return key
