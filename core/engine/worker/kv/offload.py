"""The host's tier of KV blocks. The scheduler says what goes where; attentions make the copies."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin import Attention, EngineError, StepPlan, Transfers, host_resources
from engine.plugin.sizes import size
from engine.worker.kv.cache import KvCache
from engine.worker.peers import Rendezvous

_MOST_BYTES = 1 << 26  # in one copy, which passes through a buffer of its size


class HostBlocks:
    def __init__(self, cache: KvCache, gibibytes: float, rendezvous: Rendezvous) -> None:
        self._groups = [group for group in cache.groups if not group.addressing.logit_rows]
        self._page_bytes = cache.page_bytes
        self.size = int(min(gibibytes, 2**30) * 2**30) // cache.page_bytes
        if not self.size:
            raise EngineError(
                f"--swap-space {gibibytes:g} is less than one KV block of {cache.page_bytes:,} "
                "bytes. Raise it (it is in GiB), or leave it out."
            )
        # The system supplies pages as they are first written, and kills the process if it has none.
        workers = max(rendezvous.sharers, rendezvous.hosts.count(rendezvous.hosts[rendezvous.rank]))
        if gibibytes * 2**30 > (free := host_resources().free_bytes // workers):
            raise EngineError(
                f"--swap-space asks for {gibibytes:g} GiB, but the host has {size(free)} free for "
                "each worker. Lower it."
            )
        try:
            self._memory = torch.empty(self.size, cache.page_bytes, dtype=torch.uint8, device="cpu")
        except RuntimeError as error:
            raise EngineError(
                f"The host cannot set aside {gibibytes:g} GiB. Lower --swap-space."
            ) from error

    def copy(self, plan: StepPlan | Transfers) -> None:
        """Make a plan's copies. They precede its step."""
        if plan.saves is not None:
            for attention, blocks, store, places in self._parts(plan.saves):
                store[places] = attention.read_blocks(blocks).reshape(len(places), -1)
        if plan.loads is not None:
            for attention, blocks, store, places in self._parts(plan.loads):
                attention.write_blocks(blocks, store[places].view(len(blocks), -1))

    def _parts(self, copies: ndarray) -> Iterator[tuple[Attention, ndarray, Tensor, Tensor]]:
        """An attention, its own blocks, its columns of the host's memory, and the rows there."""
        most = max(_MOST_BYTES // self._page_bytes, 1)
        for group in self._groups:
            attention, split = group.attention, group.addressing.split
            start = group.offset * split
            store = self._memory[:, start : start + attention.block_bytes * split]
            own = copies[copies[:, 0] == group.addressing.table].astype(np.int64)
            for at in range(0, len(own), most):
                _, pages, places = own[at : at + most].T
                blocks = (pages[:, None] * split + np.arange(split)).ravel()
                yield attention, blocks, store, torch.from_numpy(places.copy())
