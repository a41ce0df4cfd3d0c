"""Core's worker: a device's life, from opening it to closing it."""

import gc
import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from engine.models.builder.parts import Output
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.plugin import (
    AttentionBackend,
    Capacity,
    Config,
    Device,
    Pending,
    Placement,
    Platform,
    Span,
    StepOutput,
    StepPlan,
    StoreState,
    Transfers,
    Worker,
)
from engine.worker.kv.disk import DiskPages
from engine.worker.kv.disk_setup import DiskSetup
from engine.worker.kv.offload import HostBlocks
from engine.worker.loader import Loader
from engine.worker.peers import Rendezvous
from engine.worker.runner import Runner
from engine.worker.setup import Setup

logger = logging.getLogger("engine")


class ModelWorker(Worker):
    def __init__(
        self,
        platform: Platform,
        config: Config,
        placement: Placement,
        checkpoints: Sequence[Checkpoint],
        backends: Mapping[str, AttentionBackend],
        rank: int = 0,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        """`checkpoints` are the model's, and then its draft model's, if it has one."""
        self._config = config
        self._rendezvous = rendezvous or Rendezvous()
        self._open = partial(platform.open, placement, config)
        self._make_loader = partial(Loader, config, checkpoints, backends, rank, self._rendezvous)
        self._device: Device | None = None
        self._loader: Loader | None = None
        self._setup: Setup | None = None
        self._runners: list[Runner] = []  # The model's, and then its draft model's.
        self._host: HostBlocks | None = None
        self._disk_setup = DiskSetup(config, checkpoints, placement, self._rendezvous)
        self._disk: DiskPages | None = None
        self._restore_weights: Callable[[], None] | None = None  # While they are on the host.
        self._early: tuple[StepPlan, Mapping[Output, torch.Tensor]] | None = None
        self._steps: list[Span] | None = None  # While it profiles.
        self._stop_profile: Callable[[], list[Span]] = list

    def start(self) -> Capacity:
        self._device = self._open()
        self._loader = self._make_loader(self._device)
        setup = self._setup = self._load(self._loader)
        self._start_runners(self._loader, setup)
        capacity = self._loader.capacity(setup, self._host.size if self._host else 0)
        notes = {**capacity.notes, **self._disk_setup.notes}
        return replace(capacity, notes=notes, disk_cache=self._disk is not None)

    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        start = time.monotonic_ns()
        early, self._early = self._early, None
        output = early[1] if early else self._forward(plan)
        pending = self._runners[plan.draft].finish(plan, output)
        if self._steps is not None:
            self._steps.append(_span("sample" if early else _kind(plan), start))
        return pending

    def submit_early(self, plan: StepPlan) -> None:
        start = time.monotonic_ns()
        self._early = plan, self._forward(plan)
        if self._steps is not None:
            self._steps.append(_span(_kind(plan), start))

    def transfer(self, transfers: Transfers) -> StoreState:
        self._copy_blocks(transfers)
        return self._disk.transfer(transfers) if self._disk else super().transfer(transfers)

    def sleep(self, level: int) -> None:
        assert self._device is not None
        if self._early:  # The device may still be using what is about to be freed.
            self.submit(self._early[0]).result()
        self._close_disk()
        self._runners, self._host = [], None
        if level == 1 and self._setup:
            self._setup.cache.allocate(1)
            self._restore_weights = self._restore_weights or self._setup.offload_weights()
            if not self._restore_weights:
                logger.warning(
                    "This platform cannot move its weights to the host, so they are dropped, as at "
                    "level 2. Waking will read the checkpoint again."
                )
        if level == 2 or not self._restore_weights:
            self._setup = self._restore_weights = None
        _collect_frozen_too()
        self._device.free_memory()  # It gives back what an allocator holds on to.

    def wake(self) -> None:
        assert self._loader is not None
        if self._restore_weights:
            self._restore_weights()
            self._restore_weights = None
        self._setup = self._setup or self._load(self._loader)
        self._start_runners(self._loader, self._setup)

    def start_profile(self) -> None:
        assert self._device is not None
        self._stop_profile, self._steps = self._device.profile(), []

    def stop_profile(self) -> list[Span]:
        steps, self._steps = self._steps, None
        return [] if steps is None else steps + self._stop_profile()

    def close(self) -> None:
        self._close_disk()
        held = _watch_memory(self._setup) if self._setup else []
        device, self._device, self._setup, self._runners = self._device, None, None, []
        self._host = self._loader = self._early = self._restore_weights = None
        if any(each() is not None for each in held):
            gc.collect()  # It is slow, so only if a cycle keeps the weights or the cache.
        if device is not None:
            device.close()

    def _forward(self, plan: StepPlan) -> Mapping[Output, torch.Tensor]:
        if not self._runners:
            raise RuntimeError("The worker is not running.")
        self._copy_blocks(plan)
        return self._runners[plan.draft].forward(plan)

    def _copy_blocks(self, plan: StepPlan | Transfers) -> None:
        if self._host is not None:
            self._host.copy(plan)
        if plan.copies is not None:
            assert self._setup is not None
            self._setup.cache.copy(plan.copies)

    def _load(self, loader: Loader) -> Setup:
        with self._disk_setup.loading():
            return loader.load()

    def _start_runners(self, loader: Loader, setup: Setup) -> None:
        self._runners = loader.runners(setup)
        if self._config.swap_space:
            self._host = HostBlocks(setup.cache, self._config.swap_space, self._rendezvous)
        assert self._device is not None
        self._disk = self._disk_setup.open(setup, self._device)

    def _close_disk(self) -> None:
        disk, self._disk = self._disk, None
        if disk is not None:
            disk.close()


def _kind(plan: StepPlan) -> str:
    if plan.draft:
        return "draft"
    return "decode" if len(plan.token_ids) == len(plan.seq_lens) else "prefill"


def _span(name: str, start: int) -> Span:
    return Span(name, "steps", start, time.monotonic_ns() - start)


def _collect_frozen_too() -> None:
    """A server freezes its objects once the model is loaded, and the collector then skips them."""
    frozen = gc.get_freeze_count() > 10_000  # Some Pythons begin with a few hundred.
    if frozen:
        gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()


def _watch_memory(setup: Setup) -> list[weakref.ref[object]]:
    """What owns the weights and the KV cache."""
    attentions = [group.attention for group in setup.cache.groups]
    return [weakref.ref(each) for each in (*setup.weights, *attentions)]
