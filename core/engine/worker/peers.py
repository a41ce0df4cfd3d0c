"""A worker's dealings with the others: its groups, its place in a pipeline, and shared memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from engine.models.builder.parts import Output, Parts
from engine.models.builder.shard import Shard, Share
from engine.plugin import (
    Communicator,
    Device,
    Group,
    Pending,
    StepOutput,
    StepPlan,
    as_tensor,
)
from engine.worker.runner import Runnable
from engine.worker.sampler import NO_TOKENS
from engine.worker.setup import BuiltModel, Setup


@dataclass(frozen=True)
class Rendezvous:
    """How a worker finds the others. The default is for one that has none."""

    rank: int = 0
    """Among the workers of its copy of the model."""
    hosts: tuple[str, ...] = ("",)
    """The name of each one's host."""
    store: Any = None
    address: str = "127.0.0.1"
    sharers: int = 1
    """How many workers, of any copy, take their memory from its device."""
    least: Callable[[int], int] = int
    """Waits for every worker that is starting to give a number, and returns the least."""

    def gather(self, topic: str, value: str) -> list[str]:
        """Waits for what each worker of its copy has to say on a topic."""
        if self.store is None:
            return [value]
        self.store.set(f"{topic}/{self.rank}", value)
        return [self.store.get(f"{topic}/{rank}").decode() for rank in range(len(self.hosts))]


class Peers:
    """Every worker makes it at the same time, before any has loaded its weights. Its groups last
    as long as the process."""

    def __init__(self, device: Device, shard: Shard, rendezvous: Rendezvous) -> None:
        self._device = device
        self._shard = shard
        self._rendezvous = rendezvous
        self._free: int | None = device.free_memory() // rendezvous.sharers
        rendezvous.least(0)
        self._tensor = self._join("tensor", shard.tensor, 1)
        self._context = self._join("context", shard.context, shard.tensor.size)
        stage = shard.tensor.size * shard.context.size
        self._pipeline = self._join("pipeline", shard.pipeline, stage)

    @property
    def batch_invariant(self) -> bool:
        return all(group.batch_invariant for group in (self._tensor, self._context) if group)

    def free_memory(self) -> int:
        """For its weights and cache: its share of what was free at first, and later all that is."""
        free, self._free = self._free, None
        return self._device.free_memory() if free is None else free

    def cache_budget(self, rehearse: Callable[[], None]) -> int:
        """Its share of `Device.cache_budget`, once all have their weights."""
        self._rendezvous.least(0)
        return self._device.cache_budget(rehearse) // self._rendezvous.sharers

    def least(self, number: int) -> int:
        """For what workers must agree on, such as their caches, which set their buckets."""
        return self._rendezvous.least(number)

    def connect(self, parts: Parts) -> None:
        if self._tensor:
            parts.tensor_peers.value = self._tensor
        if self._context:
            parts.context_peers.value = self._context

    def in_pipeline(self, setup: Setup, built: BuiltModel, runnable: Runnable) -> Runnable:
        """The same, fed by the stage before it and feeding the one after."""
        if self._pipeline is None:
            return runnable
        if not self._shard.first:
            shape = setup.limits.max_tokens, built.spec.hidden_size * built.parts.streams
            rows = torch.zeros(shape, dtype=setup.ops.dtype, device=self._device.torch_device)
            runnable = runnable.fed_by(_PreviousStage(self._pipeline, {"residual": rows}))
        return runnable if self._shard.last else replace(runnable, finish=self._hand_on)

    def _hand_on(self, plan: StepPlan, outputs: Mapping[Output, Tensor]) -> Pending[StepOutput]:
        assert self._pipeline is not None
        residual = as_tensor(outputs["residual"][: len(plan.token_ids)])
        self._pipeline.send(residual, self._shard.pipeline.rank + 1)
        return NO_TOKENS

    def _join(self, name: str, share: Share, stride: int) -> Communicator | None:
        """The group of the workers that differ from this one in that share alone."""
        if share.size == 1:
            return None
        rendezvous = self._rendezvous
        first = rendezvous.rank - share.rank * stride
        hosts = {rendezvous.hosts[first + rank * stride] for rank in range(share.size)}
        store = PrefixStore(f"{name}/{first}", rendezvous.store)
        common = PrefixStore("common", rendezvous.store)
        group = Group(share.rank, share.size, store, common_store=common)
        if len(hosts) > 1:
            group = replace(group, one_host=False, address=rendezvous.address)
        return self._device.communicator(group)


@dataclass
class _PreviousStage:
    pipeline: Communicator
    inputs: Mapping[str, Tensor]

    def fill(self, plan: StepPlan) -> None:
        rows = self.inputs["residual"][: len(plan.token_ids)]
        self.pipeline.receive(rows, self.pipeline.group.rank - 1)
