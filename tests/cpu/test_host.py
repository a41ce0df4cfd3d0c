import pytest

from engine.plugin import HostResources, host_resources
from engine_cpu import host

GIB = 2**30
V2 = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1 = (
    "31 24 0:27 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
)


def machine(root, cgroup, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("quota", "threads"),
    [("max 100000", 8), ("250000 100000", 2), ("50000 100000", 1), ("1600000 100000", 8)],
)
def test_threads_follow_a_v2_quota(tmp_path, quota, threads):
    root = machine(tmp_path, "0::/", V2, {"cpu.max": quota})
    assert host.thread_count(set(range(8)), root) == threads


def test_an_ancestors_limits_apply(tmp_path):
    files = {
        "pod/cpu.max": "300000 100000",
        "pod/app/cpu.max": "max 100000",
        "pod/memory.max": GIB,
        "pod/memory.current": 600 << 20,
        "pod/memory.stat": f"anon 1\nactive_file {100 << 20}\ninactive_file {200 << 20}",
        "pod/app/memory.max": "max",
    }
    root = machine(tmp_path, "0::/pod/app", V2, files)
    assert host.thread_count(set(range(8)), root) == 3
    assert host_resources(root=root) == HostResources(GIB, 724 << 20, cpu_quota=3)


@pytest.mark.parametrize(("mounted", "folder"), [("/", "docker/abc/"), ("/docker/abc", "")])
def test_v1_limits_apply_on_the_host_and_in_a_container(tmp_path, mounted, folder):
    files = {
        f"cpu,cpuacct/{folder}cpu.cfs_quota_us": 400000,
        f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100000,
        f"memory/{folder}memory.limit_in_bytes": GIB,
        f"memory/{folder}memory.usage_in_bytes": 512 << 20,
        f"memory/{folder}memory.stat": f"inactive_file 1\ntotal_inactive_file {256 << 20}",
    }
    cgroup = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc"
    root = machine(tmp_path, cgroup, V1.format(mounted), files)
    assert host.thread_count(set(range(8)), root) == 4
    assert host_resources(root=root) == HostResources(GIB, 768 << 20, cpu_quota=4)


def test_an_unlimited_v1_quota_leaves_the_affinity_mask(tmp_path):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    root = machine(tmp_path, "3:cpu,cpuacct:/", V1.format("/"), files)
    assert host.thread_count({1, 5, 6}, root) == 3


def test_hyperthreads_of_one_core_count_once(tmp_path):
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert host.thread_count(set(range(8)), tmp_path) == 4
    assert host.thread_count({0, 4, 1}, tmp_path) == 2
