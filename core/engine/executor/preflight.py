"""Refusing a model before its weights are downloaded, for what a worker would refuse it for."""

from collections.abc import Sequence
from contextlib import closing

from engine.discovery import Plugins
from engine.models.builder.shard import Shard
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.plugin import Config, Placement, Platform


def preflight(
    plugins: Plugins,
    platform: Platform,
    config: Config,
    placement: Placement,
    checkpoints: Sequence[Checkpoint],
    rank: int = 0,
    sharers: int = 1,
) -> None:
    """Open the device and decide all that starting would. Call it in the worker's process."""
    from engine.worker.memory import check_setup
    from engine.worker.setup import build_setup

    with closing(platform.open(placement, config)) as device:
        shard = Shard.of_rank(config, rank)
        setup = build_setup(config, checkpoints, device, plugins.attention_backends, shard)
        check_setup(config, setup, device.free_memory() // sharers)
