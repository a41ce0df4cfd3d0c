"""Collectives between workers."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Group:
    """A worker's place among its peers. One worker may be in several groups."""

    rank: int
    size: int
    store: Any
    """A `torch.distributed.Store` of this group's own, through which the peers find each other."""
    one_host: bool = True
    """Whether all of the peers are processes of one host, which can share memory."""
    address: str = "127.0.0.1"
    """The address at which its peers reach this worker. Listen on no other."""
    common_store: Any = None
    """A store for all the workers of its copy of the model, whatever their groups."""


class Communicator:
    """Collectives through torch.distributed, on the backend named: "gloo", "nccl" or "xccl".

    Every rank makes it at the same time, and then makes the same calls in the same order, on
    tensors of the same shape. torch's default process group is left alone.
    """

    def __init__(self, group: Group, backend: str) -> None:
        self.group = group
        self.backend = self.connect(backend)
        self._sending: Any = None

    @property
    def batch_invariant(self) -> bool:
        """True if a row's sum has the same bits in any x. torch's backends add three or more ranks
        in an order that depends on x's size."""
        return self.group.size <= 2

    def connect(self, backend: str) -> Any:
        """Meet the peers, and return torch's `ProcessGroupGloo` or the like."""
        group, kinds = self.group, distributed.distributed_c10d
        if backend != "gloo":
            kind = getattr(kinds, f"ProcessGroup{backend.upper()}")
            return kind(group.store, group.rank, group.size, kind.Options())
        gloo: Any = kinds.ProcessGroupGloo
        options = gloo._Options()
        # Left to itself, gloo listens wherever the host's name resolves to.
        named = "" if group.one_host else os.environ.get("GLOO_SOCKET_IFNAME", "")
        interfaces = named.replace(",", " ").split()
        options._devices = [gloo.create_device(interface=name) for name in interfaces] or [
            gloo.create_device(hostname=group.address)
        ]
        return gloo(group.store, group.rank, group.size, options)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's x. All ranks get the same bits."""
        total = x.clone(memory_format=torch.contiguous_format)
        self.backend.allreduce([total]).wait()
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, joined along the last axis in order of rank."""
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(self.group.size)]
        self.backend.allgather([parts], [x]).wait()
        return torch.cat(parts, dim=-1)

    def send(self, x: Tensor, to: int) -> None:
        """Begin to send x to one rank. The caller may change x at once."""
        self._finish_sending()
        self._sending = self.backend.send([x.clone(memory_format=torch.contiguous_format)], to, 0)

    def receive(self, target: Tensor, source: int) -> None:
        """Fill `target`, which is contiguous, with the next tensor that `source` sends here."""
        self.backend.recv([target], source, 0).wait()

    def close(self) -> None:
        """Leave the group."""
        self._finish_sending()
        self.backend.shutdown()

    def _finish_sending(self) -> None:
        sending, self._sending = self._sending, None
        if sending is not None:
            sending.wait()
