"""Core's worker: a device's life, from opening it to closing it."""

import gc
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from engine.models.builder.shard import Shard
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
    Worker,
)
from engine.worker.assembly import Assembly
from engine.worker.attention.selector import AttentionRace
from engine.worker.kept_edits import list_size
from engine.worker.kv.offload import HostBlocks
from engine.worker.peers import Meeting, Peers
from engine.worker.replay import Replays
from engine.worker.runner import Runner
from engine.worker.setup import Setup, settle


class ModelWorker(Worker):
    def __init__(
        self,
        platform: Platform,
        config: Config,
        placement: Placement,
        checkpoints: Sequence[Checkpoint],
        backends: Mapping[str, AttentionBackend],
        rank: int = 0,
        meeting: Meeting | None = None,
    ) -> None:
        """`checkpoints` are the model's, and then its draft model's, if it has one."""
        self._open = partial(platform.open, placement, config)
        self._config = config
        self._rank = rank
        self._shard = Shard.of_rank(config, rank)
        self._meeting = meeting or Meeting()
        choose = AttentionRace(self._meeting.least).choose
        self._settle = partial(
            settle, config, checkpoints, backends=backends, shard=self._shard, choose_backend=choose
        )
        self._device: Device | None = None
        self._assembly: Assembly | None = None
        self._setup: Setup | None = None
        self._runners: list[Runner] = []
        self._host: HostBlocks | None = None
        self._early: tuple[StepPlan, torch.Tensor] | None = None  # With the model's output.
        self._steps: list[Span] | None = None  # While it profiles.
        self._stop_profile: Callable[[], list[Span]] = list

    def start(self) -> Capacity:
        device = self._device = self._open()
        peers = Peers(device, self._shard, self._meeting)
        setup = self._setup = self._settle(device)
        replays = Replays(self._config, device, setup.limits, self._rank)
        assembly = self._assembly = Assembly(self._config, device, peers, replays)
        assembly.load(setup)
        self._get_ready(assembly, setup)
        return Capacity(
            limits=assembly.limits,
            block_size=setup.cache.page_tokens,
            num_blocks=assembly.pages,
            weight_bytes=setup.loaded_bytes(),
            block_bytes=setup.cache.page_bytes,
            steps_in_flight=2 if device.asynchronous else 1,
            notes=assembly.notes,
            tables=setup.cache.tables,
            host_blocks=self._host.size if self._host else 0,
            stages=self._shard.pipeline.size,
            rope_switch=setup.models[0].parts.rope_switch,
            kept_edits=list_size(device),
        )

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

    def sleep(self, level: int) -> None:
        assert self._device is not None
        if self._early:  # The device may still be using what is about to be freed.
            self.submit(self._early[0]).result()
        self._runners, self._host = [], None
        if level == 2:
            self._setup = None
        elif self._setup:
            self._setup.cache.allocate(1)
            self._setup.move_weights(torch.device("cpu"))
        _collect_frozen_too()
        self._device.free_memory()  # It gives back what an allocator holds on to.

    def wake(self) -> None:
        assert self._device is not None
        assert self._assembly is not None
        if setup := self._setup:
            setup.move_weights(setup.ops.device)
        else:
            self._assembly.load(setup := self._settle(self._device))
        self._get_ready(self._assembly, setup)

    def start_profile(self) -> None:
        assert self._device is not None
        self._stop_profile, self._steps = self._device.profile(), []

    def stop_profile(self) -> list[Span]:
        steps, self._steps = self._steps, None
        return [] if steps is None else steps + self._stop_profile()

    def close(self) -> None:
        held = _watch_memory(self._setup) if self._setup else []
        device, self._device, self._setup, self._runners = self._device, None, None, []
        self._host = self._assembly = self._early = None
        if any(each() is not None for each in held):
            gc.collect()  # It is slow, so only if a cycle keeps the weights or the cache.
        if device is not None:
            device.close()

    def _forward(self, plan: StepPlan) -> torch.Tensor:
        if not self._runners:
            raise RuntimeError("The worker is not running.")
        if self._host is not None:
            self._host.copy(plan)
        return self._runners[plan.draft].forward(plan)

    def _get_ready(self, assembly: Assembly, setup: Setup) -> None:
        self._setup, self._runners = setup, assembly.runners(setup)
        if self._config.swap_space:
            self._host = HostBlocks(setup.cache, self._config.swap_space, self._meeting)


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
    weights = [parts for built in setup.models for parts in built.weights]
    attentions = [group.attention for group in setup.cache.groups]
    return [weakref.ref(each) for each in (*weights, *attentions)]
