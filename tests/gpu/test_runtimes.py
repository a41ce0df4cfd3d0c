"""What the vendors' runtimes, and Ray, do to a worker that has peers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from engine.discovery import Selection
from engine.executor import cluster_node
from engine.executor.worker_process import WorkerConfig
from engine.plugin import Config, DeviceInfo, Placement
from engine_cuda.platform import CudaPlatform
from engine_rocm.platform import RocmPlatform
from engine_triton.graphs import NoGraphs
from engine_xpu.platform import XpuPlatform
from tests.gpu.test_cuda import HGX, MIG
from tests.gpu.test_rocm import OAM
from tests.gpu.test_xpu import MAX


class Runtime(Mock):
    """As CUDA's: each thread has a current device, at first 0, on which a call makes a context."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.contexts, self.thread = set(), threading.local()

    def _get_child_mock(self, **kwargs):
        return Mock(**kwargs)

    def set_device(self, index):
        self.thread.device = index

    def mem_get_info(self):
        return 2**30, 2**30

    def Event(self):
        def call():
            self.contexts.add(getattr(self.thread, "device", 0))

        return SimpleNamespace(record=call, query=call, synchronize=call)


@pytest.fixture
def runtime(monkeypatch):
    """It stands for `torch.cuda` and `torch.xpu`, and the tensors stay on the host."""
    made, empty, ones = Runtime(), torch.empty, torch.ones
    monkeypatch.setattr(torch, "get_device_module", lambda kind: made)
    monkeypatch.setattr(torch, "ones", lambda *a, device=None, **k: ones(*a, **k))
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    monkeypatch.setattr("engine_attention.hardware.identify", Mock())
    return made


def test_the_thread_that_reads_outputs_makes_no_context_on_another_gpu(runtime):
    gpu = DeviceInfo("GPU", details={"compute_capability": "9.0", "ordinal": 3})
    device = CudaPlatform().open(Placement(gpu), Config(""))
    with ThreadPoolExecutor(1) as outputs:
        result = outputs.submit(device.fetch(torch.arange(3)).result).result()
    assert (result.tolist(), runtime.contexts) == ([0, 1, 2], {3})


@pytest.mark.parametrize(
    ("version", "sizes", "graphs"),
    [
        ("2.13.0+xpu", {}, True),
        ("2.13.0+xpu", {"pipeline_parallel_size": 2, "data_parallel_size": 2}, True),
        ("2.13.0+xpu", {"tensor_parallel_size": 2}, False),
        ("2.11.0", {"decode_context_parallel_size": 2}, False),
        ("2.14.0a0+git1", {"tensor_parallel_size": 2}, True),
        ("3.0.0", {"tensor_parallel_size": 2}, True),
    ],
)
def test_xpu_graphs_hold_no_collectives_before_torch_2_14(
    runtime, monkeypatch, version, sizes, graphs
):
    monkeypatch.setattr(torch, "__version__", version)
    device = XpuPlatform().open(Placement(DeviceInfo("Arc")), Config("", **sizes))
    wrapper = device.graph_wrapper(Mock(), [])
    assert wrapper.captures_compiled == graphs != isinstance(wrapper, NoGraphs)
    assert graphs or f"wrong results in torch {version}" in wrapper.describe()


@pytest.fixture
def actors(lab, monkeypatch):
    """The jobs of one copy's workers on a node, whose actors Ray has given these masks."""

    def launch(platform, machine, variable, masks, count=None):
        def select_platform(plugins, name):
            return Selection(platform, lab.detect(name, machine, **cluster_node.os.environ), "")

        monkeypatch.setattr(cluster_node, "select_platform", select_platform)
        nodes, surroundings = [], [SimpleNamespace(environ={variable: mask}) for mask in masks]
        for own in surroundings:
            monkeypatch.setattr(cluster_node, "os", own)
            nodes.append(cluster_node.ClusterNode(None, platform.name))
        peers = [device for node in nodes for device in node.devices]
        job = WorkerConfig(platform.name, Config(""), Placement(DeviceInfo("")), 0, (), 1, "")
        for rank, (node, own) in enumerate(zip(nodes, surroundings, strict=True)):
            monkeypatch.setattr(cluster_node, "os", own)
            placed = node.placed(replace(job, rank=rank), rank, count or len(masks), peers)
            assert (placed.placement.device.uuid, placed.sharers) == (node.devices[0].uuid, 1)
            environment = own.environ | dict(placed.placement.environment)
            yield placed.placement.device, lab.detect(platform.name, machine, **environment).devices

    return launch


@pytest.mark.parametrize(
    ("platform", "machine", "variable", "link"),
    [
        (CudaPlatform(), HGX, "CUDA_VISIBLE_DEVICES", "nvlink_fully_connected"),
        pytest.param(
            RocmPlatform(),
            OAM,
            "HIP_VISIBLE_DEVICES",
            "xgmi_fully_connected",
            marks=pytest.mark.slow,
        ),
        pytest.param(XpuPlatform(), MAX, "ZE_AFFINITY_MASK", None, marks=pytest.mark.slow),
    ],
)
def test_ray_workers_keep_their_gpus_and_see_their_peers(actors, platform, machine, variable, link):
    (first, seen), (second, seen_too) = actors(platform, machine, variable, ["3", "1"], count=4)
    assert [each.uuid for each in seen] == [each.uuid for each in seen_too]
    assert {each.uuid for each in seen} == {first.uuid, second.uuid}
    for own in first, second:
        assert seen[own.details["ordinal"]].uuid == own.uuid
        assert link is None or own.details[link]


@pytest.mark.slow
def test_ray_workers_on_mig_slices_or_with_no_peer_see_their_own_alone(actors):
    slices = [gpu.uuid for gpu in MIG.nvidia if gpu.uuid.startswith("MIG-")][:2]
    for machine, masks in (MIG, slices), (HGX, ["5"]):
        for own, seen in actors(CudaPlatform(), machine, "CUDA_VISIBLE_DEVICES", masks, count=2):
            assert [each.uuid for each in seen] == [own.uuid]
