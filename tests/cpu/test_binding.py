import ctypes
import logging
import os
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from engine import LLM, EngineError
from engine.plugin import Config, host_resources
from engine_cpu import binding, host
from engine_cpu.platform import CpuPlatform
from engine_cpu.topology import Topology, format_cpus

ALLOWED = sorted(os.sched_getaffinity(0))


def describe(root, nodes, smt, allowed=None, architecture="x86_64", numa=True, memory=None):
    """A sysfs tree. `nodes` are lists of cores, and `smt(core)` gives a core's CPUs."""
    files, everything = {}, set()
    for node, cores in nodes.items():
        cpus = [cpu for core in cores for cpu in smt(core)]
        everything.update(cpus)
        if numa:
            files[f"sys/devices/system/node/node{node}/cpulist"] = format_cpus(cpus)
        for core in cores:
            for cpu in smt(core):
                path = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
                files[path] = format_cpus(smt(core))
    if memory:
        files["proc/self/status"] = f"Name:\tpython\nMems_allowed_list:\t{memory}"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return Topology.read(allowed or everything, root, architecture)


def limit_time(monkeypatch, cpus):
    limited = replace(host_resources(), cpu_quota=cpus)
    for module in ("host", "topology"):
        monkeypatch.setattr(f"engine_cpu.{module}.host_resources", lambda root: limited)


def two_sockets(root, **more):
    return describe(
        root, {0: range(8), 1: range(8, 16), 2: []}, lambda core: [core, core + 16], **more
    )


def plan(bindings):
    return [(format_cpus(each.cpus), each.nodes) for each in bindings]


@pytest.mark.parametrize(
    ("ranks", "reserve", "expected"),
    [
        (1, None, [("0-7", (0,))]),
        (2, 0, [("0-7", (0,)), ("8-15", (1,))]),
        (2, None, [("0-7", (0,)), ("8-14", (1,))]),
        (3, 0, [("0-3", (0,)), ("4-7", (0,)), ("8-15", (1,))]),
        (4, 4, [("0-2", (0,)), ("3-5", (0,)), ("8-10", (1,)), ("11-13", (1,))]),
    ],
)
def test_ranks_get_nodes_and_one_thread_a_core(tmp_path, ranks, reserve, expected):
    assert plan(two_sockets(tmp_path).share_out(ranks, reserve)) == expected


def test_the_affinity_mask_and_the_allowed_memory_are_kept_to(tmp_path):
    topology = two_sockets(tmp_path, allowed={2, 3, 18, 25, 26}, memory="0,2")
    assert plan(topology.share_out(2, 0)) == [("2-3", (0,)), ("25-26", ())]


def test_a_mask_that_barely_touches_the_first_node_gets_the_second(tmp_path):
    assert plan(two_sockets(tmp_path, allowed=range(7, 16)).share_out(1, 0)) == [("8-15", (1,))]


def test_a_quota_counts_hardware_threads_and_is_shared_by_this_hosts_ranks(tmp_path, monkeypatch):
    power = describe(tmp_path, {0: [0, 1]}, lambda c: range(8 * c, 8 * c + 8), None, "ppc64le")
    monkeypatch.setattr(Topology, "read", lambda allowed: replace(power, quota=2))
    monkeypatch.setattr(host, "core_count", lambda *arguments: 2)
    limit_time(monkeypatch, cpus=2)
    platform, config = CpuPlatform(), Config("", tensor_parallel_size=2)
    (place,) = platform.placement(platform.detect(), config, 1)  # The other is on another host.
    assert not place.cores
    with closing(platform.open(place, config)) as device:
        assert "on 2 threads" in device.describe()


@pytest.mark.parametrize(
    ("architecture", "threads", "expected"),
    [("aarch64", 2, "0-3"), ("ppc64le", 8, "0-3,8-11"), ("s390x", 8, "0-3,8-11")],
)
def test_other_architectures_use_more_of_a_core(tmp_path, architecture, threads, expected):
    def smt(core):
        return range(core * threads, (core + 1) * threads)

    topology = describe(tmp_path, {0: [0, 1], 8: [2, 3]}, smt, architecture=architecture)
    assert plan(topology.share_out(2, 0))[0] == (expected, (0,))


def test_a_container_with_no_numa_files_shares_its_cores_out(tmp_path):
    topology = describe(tmp_path, {0: range(3)}, lambda core: [core], numa=False)
    assert plan(topology.share_out(2, None)) == [("0", ()), ("1-2", ())]
    assert [each.cpus for each in topology.share_out(4, None)] == [(0,), (0,), (1,), (2,)]
    with pytest.raises(EngineError, match="--cpu-reserve 3 would leave a worker no core of the 3"):
        topology.share_out(1, 3)


def test_lists_are_followed_as_people_type_them(tmp_path):
    bindings = two_sockets(tmp_path).follow(" 0 - 3, 16 | 7,8 ", 2)
    assert plan(bindings) == [("0-3,16", (0,)), ("7-8", (0, 1))]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        *(
            (bad, "must be auto, none, or a list")
            for bad in ("0-3|", "3-0|4", "a|b", "0-99999999|1")
        ),
        ("0-3", "1 list of CPUs for 2 workers"),
        ("0|30-40", "names CPUs 32-40, but this process may use only 0-31"),
    ],
)
def test_bad_lists_are_refused(tmp_path, lists, message):
    with pytest.raises(EngineError, match=message):
        two_sockets(tmp_path).follow(lists, 2)


def test_a_quota_of_time_binds_to_no_cores(monkeypatch, tiny_llama):
    monkeypatch.setattr(host, "allowed_cpus", lambda: set(range(1000, 1064)))
    limit_time(monkeypatch, cpus=1)
    with LLM(tiny_llama, platform="cpu", skip_tokenizer_init=True) as llm:
        assert "on 1 thread" in llm.notes["kernels"]


@pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs")
def test_compute_threads_are_really_bound_and_the_caller_is_not(tiny_llama):
    before = set(os.listdir("/proc/self/task"))
    settings = {"cpu_bind": str(ALLOWED[-1]), "cpu_threads": 3, "skip_tokenizer_init": True}
    with LLM(tiny_llama, platform="cpu", **settings) as llm:
        llm.generate([1, 2, 3])
        new = set(os.listdir("/proc/self/task")) - before
        masks = [os.sched_getaffinity(int(thread)) for thread in new]
    assert masks.count({ALLOWED[-1]}) == 3
    assert sorted(os.sched_getaffinity(0)) == ALLOWED


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
def test_memory_is_really_bound_and_then_let_go():
    def policy():
        return Path(f"/proc/self/task/{threading.get_native_id()}/numa_maps").read_text().split()[1]

    if reason := binding.prefer_memory(()):
        pytest.skip(reason)
    with binding.bound((), (0,)):
        assert policy() == "prefer:0"
    assert policy() == "default"


def test_where_memory_may_not_be_bound_it_warns_and_goes_on(monkeypatch, caplog):
    class Refusing:
        def __init__(self, *args, **kwargs):
            ctypes.set_errno(1)
            self.syscall = lambda *args: -1

    monkeypatch.setattr(ctypes, "CDLL", Refusing)
    with caplog.at_level(logging.WARNING, "engine"), binding.bound(ALLOWED[:1], (0,)):
        assert os.sched_getaffinity(0) == {ALLOWED[0]}
    assert "Operation not permitted" in caplog.text
    assert "--cap-add SYS_NICE" in caplog.text
