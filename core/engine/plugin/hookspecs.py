"""The hooks. They run at start-up only, and return plain objects.

A plugin is a module of `@hookimpl` functions, named by an entry point in the group
`engine.plugins.v1`. Keep its import light: `engine --help` loads it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from engine.plugin.attention_backend import AttentionBackend
    from engine.plugin.config import Config
    from engine.plugin.family import ModelFamily
    from engine.plugin.platform import Placement, Platform
    from engine.plugin.worker import Worker

ENTRY_POINT_GROUP = "engine.plugins.v1"

hookspec = pluggy.HookspecMarker("engine")
hookimpl = pluggy.HookimplMarker("engine")


@hookspec
def engine_platforms() -> list[Platform]:
    """Return the kinds of hardware that this plugin can run on, present or not."""
    raise NotImplementedError


@hookspec
def engine_attention_backends() -> list[AttentionBackend]:
    """Return this plugin's attention backends. Any platform's priority list may name them."""
    raise NotImplementedError


@hookspec
def engine_models() -> list[ModelFamily]:
    """Return the model architectures that this plugin adds. They run on every platform."""
    raise NotImplementedError


@hookspec(firstresult=True)
def engine_create_worker(
    platform: Platform, config: Config, placement: Placement, rank: int
) -> Worker | None:
    """Return the worker for one rank, not yet started, or None to leave it to others.

    Core's implementation runs last. To extend its worker, use `@hookimpl(wrapper=True)`, take
    `worker = yield`, and return a `WorkerWrapper` of it. The hook is called whichever platform
    was selected, so look at `platform` first.
    """
