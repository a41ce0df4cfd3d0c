"""Timing attention backends against each other: stand-ins that move a fake clock."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest
import torch

from engine import EngineError
from engine.plugin import AttentionSpec, Device
from engine.worker.attention.selector import AttentionSelector
from engine_attention.reference import ReferenceBackend
from tests.executor.conftest import in_threads
from tests.executor.workers import greedy, tiny

__all__ = ["in_threads"]

SPEC = AttentionSpec(2, 4, 2, 16, 0.25, "float32", "float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture(autouse=True)
def one_thread():
    """More only wait for each other, with tensors so small."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


class Clocked(Device):
    def __init__(self, backends, key="GPU 1"):
        self.backends, self.key = {each.name: each for each in backends}, key
        self.now, self.timed = 0.0, []

    def free_memory(self):
        return 2**30

    def attention_priority(self, spec):
        return ["absent", *self.backends]

    def timing_key(self):
        return self.key

    def seconds(self, run):
        start = self.now
        run()
        return self.now - start


class Stub(ReferenceBackend):
    """Right in its trial. On a long context it only takes so many microseconds."""

    def __init__(self, name, decode, prefill=100, **members):
        self.name, self.times, self.version = name, (decode, prefill), "1"
        self.capturable, self.slow, self.error, self.compiling = True, False, 0, 0
        vars(self).update(members)

    def timing_key(self, spec, device):
        return self.version

    def compiles_slowly(self):
        return self.slow

    def create(self, spec, device):
        attention = super().create(spec, device)
        attention.capturable, forward = self.capturable, attention.forward
        device.now += self.compiling

        def timed(layer, queries):
            if attention.batch.bucket.context < 1000:
                return forward(layer, queries) + self.error
            device.timed.append(self.name)
            device.now += self.times[attention.batch.bucket.query_len > 1] / 1e6
            return queries

        attention.forward = timed
        return attention


def start(*backends, spec=SPEC, forced=None, least=int, **more):
    device = Clocked(backends, **more)
    race = AttentionSelector(least, lambda: device.now)
    return race.choose(device.backends, spec, device, forced), device


@pytest.mark.parametrize(
    ("second", "winner"),
    [((40, 100), "b"), ((60, 100), "a"), ((49, 100), "a"), ((40, 300), "a"), ((52, 20), "b")],
)
def test_the_backend_that_serves_a_request_clearly_sooner_wins(second, winner):
    choice, _ = start(Stub("a", 50, 100), Stub("b", *second))
    assert choice.backend.name == winner
    assert choice.describe() == (
        f"{winner} (not absent: it is not installed) (timed now on a decode of 32 x 2,048 tokens "
        f"and a prefill of 2,048: a: 50 and 100 us; b: {second[0]} and {second[1]} us)"
    )


@pytest.mark.parametrize(
    ("members", "note"),
    [
        ({"error": 1}, "b: its trial run differs"),
        ({"capturable": False}, "b: it cannot be captured"),
        ({"slow": True, "create": None}, "b: it would take minutes to compile"),
        ({"times": ()}, "b: timing it raised IndexError"),
        ({"version": None, "create": None}, "c: 45"),
        ({"dtypes": (), "create": None}, "c: 45"),
        ({"refusal": lambda spec, device: 1 / 0}, "c: 45"),
    ],
)
def test_one_that_is_wrong_or_unfit_does_not_win_however_fast(members, note):
    choice, _ = start(Stub("a", 50), Stub("b", 1, **members), Stub("c", 45))
    assert choice.backend.name == "c"
    assert note in choice.describe()


def test_nothing_is_timed_without_a_choice_to_make(folder):
    a, b = Stub("a", 50), Stub("b", 1)
    for choice, device in (
        start(a, b, key=None),
        start(a, b, forced="a"),
        start(a, ReferenceBackend()),
        start(Stub("a", 50, version=None), b),
        start(Stub("a", 50, capturable=False), b),
        start(a, b, spec=replace(SPEC, kind="encoder")),
    ):
        assert (choice.backend.name, device.timed) == ("a", [])
    assert not folder.exists()


def test_a_first_choice_that_has_compiled_anyway_is_timed():
    assert start(Stub("a", 50, slow=True), Stub("b", 1))[0].backend.name == "b"


def test_timing_stops_at_its_limit_and_is_not_taken_up_again():
    for when in "now", "at an earlier start":
        choice, device = start(Stub("a", 50), Stub("b", 40, compiling=16), Stub("c", 1))
        assert (choice.backend.name, "c" in device.timed) == ("b", False)
        assert f"timed {when}" in choice.measured
        assert "c: left out" in choice.measured


def test_the_limit_is_for_all_kinds_of_layer_and_each_is_timed_once():
    device = Clocked([Stub("a", 50), Stub("b", 40, compiling=16)])
    race = AttentionSelector(clock=lambda: device.now)
    specs = SPEC, replace(SPEC, block_size=32), SPEC, replace(SPEC, window=9)
    assert [race.choose(device.backends, each, device).backend.name for each in specs] == [*"bbba"]
    assert device.timed.count("b") == 2  # A decode and a prefill.


def test_a_winner_that_refuses_the_block_size_of_other_layers_gives_way():
    picky = Stub("b", 1, refusal=lambda spec, device: spec.block_size and "it is picky")
    device, race = Clocked([Stub("a", 50), picky]), AttentionSelector()
    assert race.choose(device.backends, SPEC, device).backend is picky
    choice = race.choose(device.backends, replace(SPEC, block_size=32), device)
    assert (choice.backend.name, choice.refusals["b"]) == ("a", "it is picky")


def test_the_verdict_lasts_until_something_that_it_depends_on_changes():
    assert start(Stub("a", 50), Stub("b", 1))[0].backend.name == "b"
    a, b = Stub("a", 1), Stub("b", 50)
    choice, device = start(a, b)
    assert (choice.backend, device.timed) == (b, [])
    assert "at an earlier start" in choice.measured
    assert "a: 50 and 100 us" in choice.measured
    for choice, _ in (
        start(a, b, key="GPU 2"),
        start(a, Stub("b", 50, version="2")),
        start(a, b, Stub("c", 50)),
        start(a, b, spec=replace(SPEC, num_heads=2)),
        start(a, Stub("b", 50, error=1)),  # A stored winner still has its trial.
    ):
        assert choice.backend is a


@pytest.mark.parametrize(
    "change",
    [{"version": 0}, {"entries": {"a": [1]}}, {"entries": {"a": [0, 0]}}, {"entries": 3}, None],
    ids=str,
)
def test_a_file_that_is_damaged_or_of_another_version_is_replaced(folder, change):
    start(Stub("a", 50), Stub("b", 1))
    (file,) = folder.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | change) if change else '{"ver')
    assert start(Stub("a", 1), Stub("b", 50))[0].backend.name == "a"
    assert start(Stub("a", 1), Stub("b", 50))[1].timed == []


def test_a_cache_that_cannot_be_written_costs_only_a_warning(folder, caplog):
    folder.touch()
    assert start(Stub("a", 50), Stub("b", 1))[0].backend.name == "b"
    assert "ENGINE_CACHE_DIR" in caplog.text


def together(*ranks):
    """Each rank's choice, and the answers that they all got."""
    barrier, numbers, answers = Barrier(len(ranks), timeout=30), [0] * len(ranks), []

    def run(rank):
        def least(number):
            numbers[rank] = number
            barrier.wait()
            answer = min(numbers)
            if barrier.wait() == 0:
                answers.append(answer)
            return answer

        return start(*ranks[rank], least=least, key=f"GPU {rank}")[0].backend.name

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(run, range(len(ranks)))), answers


ABSENT = {"refusal": lambda spec, device: "it is not here"}


@pytest.mark.parametrize(
    ("one", "other", "winner"),
    [
        ([Stub("a", 50), Stub("b", 10)], [Stub("a", 50), Stub("b", 60)], "a"),
        ([Stub("a", 10), Stub("b", 50)], [Stub("a", 90), Stub("b", 50)], "b"),
        ([Stub("a", 50), Stub("b", 10)], [Stub("a", 50), Stub("b", 10, error=1)], "a"),
        ([Stub("a", 10), Stub("b", 50)], [Stub("a", 10, **ABSENT), Stub("b", 50)], "b"),
        ([Stub("a", 50), Stub("b", 50)], [Stub("b", 50), Stub("a", 50)], "a"),
    ],
)
def test_all_ranks_take_what_suits_the_slowest(one, other, winner):
    assert together(one, other)[0] == together(one, other)[0] == [winner] * 2


def test_ranks_with_no_backend_in_common_say_so():
    with pytest.raises(EngineError, match="same libraries on every node"):
        together([Stub("a", 1), Stub("b", 1, **ABSENT)], [Stub("a", 1, **ABSENT), Stub("b", 1)])


def test_a_replaced_worker_that_is_told_the_old_answers_makes_the_old_choice():
    (winner,), answers = together([Stub("a", 50), Stub("b", 10)])
    choice, _ = start(Stub("a", 10), Stub("b", 50), least=lambda number: answers.pop(0))
    assert (choice.backend.name, answers) == (winner, []) == ("b", [])


def test_any_device_can_time_by_the_hosts_clock(monkeypatch):
    clock, steps = [0.0], iter([9.0, 3.0, 2.0, 4.0, 5.0])

    def run():
        clock[0] += next(steps)
        return torch.ones(2, 2)

    monkeypatch.setattr("engine.plugin.device.time.perf_counter", lambda: clock[0])
    assert Device.seconds(Clocked([]), run) == 2.0


@pytest.mark.slow
def test_workers_log_what_they_measured_and_wake_with_it(in_threads, tiny_llama, monkeypatch):
    from engine_cpu.backend import CpuBackend
    from engine_cpu.device import CpuDevice

    def capturable(self, spec, device):
        attention = create(self, spec, device)
        attention.capturable = True
        return attention

    create, times = ReferenceBackend.create, {"CpuAttention": 2e-5, "ReferenceAttention": 1e-5}
    monkeypatch.setattr(ReferenceBackend, "create", capturable)
    monkeypatch.setattr(
        "engine.worker.attention.timing._time_step",
        lambda attention, *_: round(1e9 * times[type(attention).__name__]),
    )
    for kind in CpuDevice, CpuBackend, ReferenceBackend:
        monkeypatch.setattr(kind, "timing_key", lambda *_: "1")
    with tiny(tiny_llama) as llm:
        expected = greedy(llm, tokens=3)
    with tiny(tiny_llama, tensor_parallel_size=2) as llm:
        assert llm.notes["attention"].startswith("reference (timed now")
        llm.sleep(2)
        llm.wake_up()
        assert greedy(llm, tokens=3) == expected
