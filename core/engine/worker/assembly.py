"""From a setup to runners: loading the weights, and giving each model what it runs with."""

from dataclasses import replace
from functools import partial

from engine.models.checkpoint.reader import random_tensors, stored_tensors
from engine.models.weights.loading import load_weights
from engine.plugin import (
    Config,
    Device,
    EngineError,
    GraphWrapper,
    Limits,
    StepPlan,
)
from engine.worker.memory import describe_cache, shortfall, size, size_cache
from engine.worker.peers import Peers
from engine.worker.replay import Replays
from engine.worker.rope_rows import RopeRows
from engine.worker.runner import Runnable, Runner
from engine.worker.setup import Setup, formats_of
from engine.worker.tasks import equip


def check_setup(config: Config, setup: Setup, free: int) -> None:
    """Refuse what cannot be served in `free` bytes, or at all. It reads no weights."""
    if config.speculative_config is not None and any(t.recurrent for t in setup.cache.tables):
        raise EngineError(
            "Speculative decoding cannot serve a model with recurrent state, which cannot be "
            "taken back after a wrong guess. Leave out --speculative-config."
        )
    if reason := shortfall(config, setup, free):
        raise EngineError(reason)


class Assembly:
    """It outlives sleep, so that a worker wakes with the same cache size and compiled code."""

    def __init__(self, config: Config, device: Device, peers: Peers, replays: Replays) -> None:
        self._config = config
        self._device = device
        self._peers = peers
        self._replays = replays
        self.pages = 0
        self.limits: Limits
        self.notes: dict[str, str] = {}
        """For the start-up log."""

    def load(self, setup: Setup) -> None:
        config = self._config
        check_setup(config, setup, self._peers.free_memory())
        dummy, forms = config.load_format == "dummy", []
        for built in setup.models:
            formats, parts = formats_of(config, built), built.parts
            self._peers.connect(parts)
            files = built.tensors
            source = (
                random_tensors(files.checkpoint) if dummy else stored_tensors(files, parts.names)
            )
            with source as read:
                forms.append(load_weights(parts, read, setup.ops, formats))
            if built.lora:
                with built.lora.tensors() as read:
                    load_weights(built.lora.parts, read, setup.ops, formats)
        self.notes["weights"] = f"{size(setup.loaded_bytes())} of {forms[0]}" + " (random)" * dummy

    def runners(self, setup: Setup) -> list[Runner]:
        """Allocate the KV cache and capture the steps: one runner for each of the models."""
        device, cache = self._device, setup.cache
        prepared = [self._prepare(setup, index) for index in range(len(setup.models))]
        served, wrapper = prepared[0]
        widest = wrapper.constrain(setup.limits)

        def run_eagerly(plan: StepPlan) -> None:
            Runner(device, setup.ops, served, widest).run(plan).result()

        if not self.pages:
            self.pages, self.limits = size_cache(
                self._config, self._peers, cache, widest, run_eagerly, device.shares_memory
            )
        cache.allocate(self.pages)
        runners = []
        for runnable, own in prepared:
            runners.append(Runner(device, setup.ops, runnable, self.limits))
            runners[-1].capture(own)
        self.notes |= {
            "kernels": f"{device.describe()}; {wrapper.describe()}",
            "attention": cache.describe(),
            "KV cache": describe_cache(setup, self.pages, widest, self.limits),
            **self._replays.notes(),
        }
        return runners

    def _prepare(self, setup: Setup, index: int) -> tuple[Runnable, GraphWrapper]:
        built, device = setup.models[index], self._device
        groups = (group for group in setup.cache.groups if group.model is built.parts)
        attentions = {group.attention: group.addressing for group in groups}
        runnable = Runnable(built.model, attentions, sorted(built.parts.inputs))
        ready = partial(self._replays.choose, setup.ops)
        runnable, notes = equip(runnable, built, setup, device, partial(ready, "encoder"))
        self.notes |= notes
        if built.parts.rope_switch:
            feed = RopeRows(device, built.parts, setup.limits.max_tokens)
            runnable = replace(runnable, feeds=[*runnable.feeds, feed])
        runnable = self._peers.staged(setup, built, runnable)
        part = "draft" if index else "backbone"
        return ready(part, runnable, setup.limits, built.spec.recordable)
