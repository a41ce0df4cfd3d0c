"""Collectives through shared memory, which run inside a replay. See native/exchange.h."""

import fcntl
import mmap
import os
import struct
import sys
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from engine.plugin import Communicator, Group, Ops
from engine_cpu._native import EXCHANGE_BUFFER_BYTES, EXCHANGE_RANK_BYTES, Exchange


class SharedMemory(Communicator):
    """Sending, receiving and other dtypes are left to gloo."""

    def __init__(self, group: Group, ops: Ops, file: int, memory: Tensor) -> None:
        self._ops = ops
        self._file: int | None = file
        self._memory = memory
        self.exchange = Exchange(memory.data_ptr(), group.rank, group.size, file)
        super().__init__(group, "gloo")

    @property
    def batch_invariant(self) -> bool:
        return True  # It adds in order of rank.

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._ops.all_reduce(x, self) if _fits(x, 1) else super().all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._ops.all_gather(x, self) if _fits(x, 2) else super().all_gather(x)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            _lock(file, self.group.rank, fcntl.F_UNLCK)  # The mapping would keep it.
            os.close(file)
            super().close()


def join(group: Group, ops: Ops) -> Communicator:
    """Shared memory if every rank can reach it, and otherwise gloo.

    The memory is a file with no name, so it goes with the last process, however that ends.
    """
    if not group.one_host or sys.platform != "linux":
        return Communicator(group, "gloo")
    with ExitStack() as until_all_have_it:
        if group.rank == 0:
            place = ""
            with suppress(OSError):
                file = os.memfd_create(f"engine-{os.urandom(8).hex()}")
                until_all_have_it.callback(os.close, file)
                os.ftruncate(file, group.size * EXCHANGE_RANK_BYTES)
                path = f"/proc/{os.getpid()}/fd/{file}"
                place = f"{path} {os.readlink(path)}"
            group.store.set("memory", place)
        path, _, link = group.store.get("memory").decode().partition(" ")
        attached = _attach(group, path, link)
        group.store.set(f"attached/{group.rank}", "yes" if attached else "no")
        votes = [group.store.get(f"attached/{rank}") for rank in range(group.size)]
    if attached and b"no" not in votes:
        return SharedMemory(group, ops, *attached)
    if attached:
        os.close(attached[0])
    return Communicator(group, "gloo")


def _attach(group: Group, path: str, link: str) -> tuple[int, Tensor] | None:
    with suppress(OSError), ExitStack() as on_failure:
        if os.readlink(path) != link:  # In another container, that number is another process.
            return None
        file = os.open(path, os.O_RDWR)
        on_failure.callback(os.close, file)
        _lock(file, group.rank, fcntl.F_WRLCK)
        memory = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
        on_failure.pop_all()
        return file, memory
    return None


def _lock(file: int, byte: int, kind: int) -> None:
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0))


def _fits(x: Tensor, least_rank: int) -> bool:
    small = 4 * x.shape[1:].numel() <= EXCHANGE_BUFFER_BYTES
    return x.dtype == torch.float32 and x.dim() >= least_rank and small
