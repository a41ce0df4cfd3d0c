"""The feeds and the finish that a model needs, if it does more than continue a text."""

from collections.abc import Callable
from dataclasses import replace

from engine.models.decoder.pooling import PoolingModel
from engine.models.decoder.vision import VisionModel
from engine.plugin import Device, GraphWrapper, Limits
from engine.worker.images import ImageFeed, Tower
from engine.worker.pooler import EveryRow, Pooler
from engine.worker.runner import Runnable
from engine.worker.setup import Built, Setup


def equip(
    runnable: Runnable,
    built: Built,
    setup: Setup,
    device: Device,
    wrap: Callable[[Runnable, Limits], tuple[Runnable, GraphWrapper]],
) -> tuple[Runnable, dict[str, str]]:
    """Also returns notes for the start-up log. `wrap` serves an image encoder."""
    model, shard, ops, tokens = built.model, built.parts.shard, setup.ops, setup.limits.max_tokens
    if isinstance(model, PoolingModel) and shard.last:
        spec = model.spec
        feeds = [EveryRow(device, tokens)] if spec.causal and spec.every_token else []
        finish = Pooler(device, ops, model, setup.dtype)
        note = f"{spec.task}, by {' and '.join(spec.pooling.modes)} pooling, to size {spec.size}"
        return replace(runnable, feeds=feeds, finish=finish), {"task": note}
    if isinstance(model, VisionModel) and (choice := setup.tower):
        attention = choice.backend.create(choice.spec, device)
        tower = Tower(device, ops, model, attention, wrap)
        feed = ImageFeed(device, ops, model.spec, tower.encode, tokens)
        return replace(runnable, feeds=[feed]), {"image attention": choice.describe()}
    return runnable, {}
