"""Measuring a kernel's candidates once, within a time limit, and remembering the fastest."""

import json
from itertools import count
from unittest.mock import Mock

import pytest
from torch.distributed import FileStore

from engine_attention import tuning
from engine_attention.tuning import Tuner

SECONDS = {"default": 3.0, "fast": 1.0, "too large": float("inf")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning"


def start(identity="a GPU", seconds=60, keys=("matmul",), candidates=tuple(SECONDS)):
    """What a start chooses for each key, and how many candidates it timed."""
    timed = []
    tuner = Tuner(False, lambda runs: [run() for run in runs], identity, seconds)
    with tuner.measuring():
        chosen = [
            tuner.choose((key,), candidates, lambda each: timed.append(each) or SECONDS[each])
            for key in keys
        ]
    return chosen, len(timed)


def test_the_fastest_is_measured_once_for_each_device():
    assert start() == (["fast"], 3)
    assert start() == (["fast"], 0)
    assert start(seconds=0) == (["fast"], 0)
    assert start("another GPU") == (["fast"], 3)


def test_other_candidates_are_measured_again():
    start()
    assert start(candidates=("too large", "default")) == (["default"], 2)


def test_what_the_time_limit_leaves_takes_the_default_until_the_next_start(monkeypatch):
    monkeypatch.setattr(tuning.time, "monotonic", count(step=10).__next__)
    assert start(seconds=15, keys="abc") == (["fast", "fast", "default"], 6)
    assert start(seconds=15, keys="abc") == (["fast"] * 3, 3)


@pytest.mark.parametrize(("first_seconds", "expected"), [(60, "fast"), (0, "default")])
@pytest.mark.parametrize("second_seconds", [60, 0])
def test_workers_choose_as_the_first_did(tmp_path, first_seconds, second_seconds, expected):
    def worker(seconds, times):
        tuner = Tuner(False, lambda runs: times, "a GPU", seconds)
        tuner.agree_through(FileStore(str(tmp_path / "store"), 2))
        return tuner

    tuners = worker(first_seconds, [3.0, 1.0, 2.0]), worker(second_seconds, [3.0, 2.0, 1.0])
    for tuner in tuners:
        with tuner.measuring():
            assert tuner.choose(("matmul",), [*SECONDS], print) == expected
        assert tuner.choose(("matmul",), [*SECONDS], print) == expected


def test_a_worker_takes_no_stored_choice_that_it_has_not_compared(tmp_path):
    start()
    tuner = Tuner(False, pytest.fail, "a GPU", 60)
    tuner.agree_through(FileStore(str(tmp_path / "store"), 2))
    assert tuner.choose(("matmul",), [*SECONDS], print) == "default"


def test_a_request_never_waits_for_a_measurement():
    assert (
        Tuner(False, pytest.fail, "a GPU", 60).choose(("matmul",), [*SECONDS], print) == "default"
    )


@pytest.mark.parametrize("damage", ["", "[]", "{", '{"version": 1}', "newer", "unknown"])
def test_a_file_that_cannot_be_trusted_is_measured_again(folder, damage):
    start()
    (file,) = folder.iterdir()
    stored = json.loads(file.read_text())
    slowest = dict.fromkeys(stored["entries"], "'default'")
    changed = {
        "newer": json.dumps(stored | {"version": 2, "entries": slowest}),
        "unknown": file.read_text().replace("fast", "gone"),
    }
    file.write_text(changed.get(damage, damage))
    assert start() == (["fast"], 3)
    assert start() == (["fast"], 0)


def test_a_folder_that_cannot_be_written_costs_a_warning(folder, caplog):
    folder.write_text("in the way")
    assert start() == (["fast"], 3)
    assert "Set ENGINE_CACHE_DIR" in caplog.text


def test_only_the_default_must_compile(monkeypatch, caplog):
    runtime = Mock(**{"Event.return_value.elapsed_time.return_value": 2.0})
    monkeypatch.setattr(tuning.torch, "get_device_module", lambda name: runtime)
    monkeypatch.setattr(tuning, "_CLEARING_BYTES", 4)
    broken, host = Mock(side_effect=RuntimeError("no such layout")), tuning.torch.device("cpu")
    assert tuning.time_on_device(host, [Mock(), broken]) == [0.002, float("inf")]
    assert "no such layout" in caplog.text
    with pytest.raises(RuntimeError, match="no such layout"):
        tuning.time_on_device(host, [broken, Mock()])
