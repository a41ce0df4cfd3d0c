"""Collectives through shared memory. Ranks are threads here, except where one is killed."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.distributed import FileStore, HashStore

from engine.plugin import Bucket, Group, Step
from engine_cpu import communicator
from engine_cpu.communicator import SharedMemory
from engine_cpu.device import CpuDevice


def on_ranks(size, work, **more):
    store = HashStore()

    def rank(index):
        device = CpuDevice("auto", 1 + index % 2)
        peers = device.communicator(Group(index, size, store, **more))
        try:
            return work(device, peers)
        finally:
            peers.close()
            device.close()

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank, range(size)))


def data(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def test_a_replay_sums_its_live_rows_in_order_of_rank():
    counts = [1, 0, 90, *range(2, 30)]

    def work(device, peers):
        def function(ops, x):
            own = ops.narrow(x, 1, 34)
            return ops.concat([ops.all_reduce(own, peers), ops.all_gather(own, peers)])

        x, live = torch.zeros(90, 3, 40), torch.zeros(3, dtype=torch.int32)
        wrapper = device.graph_wrapper(device.ops("float32"), [])
        replay = wrapper.capture(Step(function, {"x": x}, {"x": "tokens"}, live), Bucket(*[90] * 5))
        assert "one native call" in wrapper.describe()
        results = []
        for count in counts:
            live[0], x[:] = count, data(peers.group.rank + count, *x.shape)
            results.append(replay()[:count].clone())
        return results

    for count, *results in zip(counts, *on_ranks(3, work), strict=True):
        parts = [data(rank + count, 90, 3, 40)[:count, :, 1:34] for rank in range(3)]
        expected = torch.cat([parts[0] + parts[1] + parts[2], *parts], dim=2)
        assert all(torch.equal(result, expected) for result in results)


def test_more_rows_than_a_buffer_holds_go_in_rounds():
    parts = [torch.arange(9e6).view(9, -1), torch.arange(9e6).view(9, -1).flip(0)]
    for result in on_ranks(2, lambda _, peers: peers.all_gather(parts[peers.group.rank])):
        assert torch.equal(result, torch.cat(parts, dim=1))


@pytest.mark.parametrize("one_host", [False, True])
def test_all_use_gloo_unless_all_can_reach_the_memory(one_host, monkeypatch):
    if one_host:
        attach = communicator._attach
        monkeypatch.setattr(
            communicator, "_attach", lambda g, *a: None if g.rank else attach(g, *a)
        )

    def work(_, peers):
        return isinstance(peers, SharedMemory), peers.all_reduce(torch.ones(2, 2)).sum().item()

    assert on_ranks(2, work, one_host=one_host) == [(False, 8)] * 2


def test_a_peer_that_has_closed_is_an_error():
    def work(_, peers):
        peers.all_reduce(torch.ones(1, 1))
        if peers.group.rank == 0:
            with pytest.raises(RuntimeError, match="Rank 1 left"):
                peers.all_reduce(torch.ones(1, 1))

    on_ranks(2, work)


@pytest.mark.slow
def test_so_is_a_killed_peer_and_the_memory_has_no_name(tmp_path):
    script = (
        "import os, sys, torch\n"
        "from engine.plugin import Group\n"
        "from engine_cpu.device import CpuDevice\n"
        "group = Group(0, 2, torch.distributed.FileStore(sys.argv[1], 2))\n"
        "peers = CpuDevice('auto', 1).communicator(group)\n"
        "peers.all_reduce(torch.ones(1, 1))\n"
        "os.kill(os.getpid(), 9)"
    )
    path = str(tmp_path / "store")
    with subprocess.Popen([sys.executable, "-c", script, path]):
        peers = CpuDevice("auto", 1).communicator(Group(1, 2, FileStore(path, 2)))
        assert peers.all_reduce(torch.ones(1, 1)).item() == 2
        with pytest.raises(RuntimeError, match="Rank 0 left"):
            peers.all_reduce(torch.ones(1, 1))
    maps = Path("/proc/self/maps").read_text().splitlines()
    ours = [line for line in maps if "memfd:engine" in line]
    assert ours
    assert all(line.endswith("(deleted)") for line in ours)
    peers.close()


@pytest.mark.parametrize(("size", "one_host"), [(2, False), (3, False), (3, True)])
def test_a_group_knows_whether_its_sums_depend_on_the_batch(size, one_host):
    def work(_, peers):
        x = data(peers.group.rank, 8, 256)
        return peers.batch_invariant, torch.equal(peers.all_reduce(x[:1]), peers.all_reduce(x)[:1])

    for claimed, found in on_ranks(size, work, one_host=one_host):
        assert claimed == found
