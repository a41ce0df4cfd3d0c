import fcntl
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import pytest

from engine.runtime import turns

# Each step notes its start and its end, in a file that all of them append to.
STEPPER = """
import os, sys, time
from engine.runtime import turns

turns._SLICE_SECONDS, turns._PATIENCE_SECONDS = 0, 600
mine, log = turns.Turns(int(sys.argv[1])), os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
print(flush=True)
for _ in range(int(input())):
    mine.take()
    os.write(log, sys.argv[3].encode())
    time.sleep(0.003)
    os.write(log, sys.argv[3].encode())
print(flush=True)
if input() == "leave":
    mine.leave()
    print(flush=True)
    input()
"""


@pytest.fixture
def shared(tmp_path):
    """The file of the turns, and what starts a process that takes them."""
    started = []

    def start(letter):
        command = [sys.executable, "-c", STEPPER, str(file.fileno()), tmp_path / "log", letter]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        started.append(subprocess.Popen(command, pass_fds=[file.fileno()], **pipes))
        started[-1].stdout.readline()
        return started[-1]

    (tmp_path / "log").touch()
    with tempfile.TemporaryFile() as file:
        yield file.fileno(), start
    for process in started:
        with process:
            process.kill()


def test_steps_of_two_processes_never_overlap(shared, tmp_path):
    processes = [shared[1](letter) for letter in "ab"]
    for process in processes:
        process.stdin.write(b"30\nleave\n")
    for process in processes:
        process.stdout.readline()
    log = (tmp_path / "log").read_text()
    assert log[::2] == log[1::2]
    assert sorted(log[::2]) == ["a"] * 30 + ["b"] * 30


def test_a_holder_that_hangs_or_dies_holds_nobody_up(shared, monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.01)
    holder, mine = shared[1]("a"), turns.Turns(shared[0])
    holder.stdin.write(b"1\n")
    holder.stdout.readline()
    mine.take()
    with monkeypatch.context() as patch:
        patch.setattr(turns, "wait", lambda *_: pytest.fail("It has waited once already."))
        mine.take()
    assert not mine._ends
    holder.kill()
    mine._asked.result(timeout=60)
    mine.take()
    assert mine._ends


def test_whoever_waits_goes_before_the_holder_goes_again(shared, monkeypatch, tmp_path):
    monkeypatch.setattr(turns, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 600)
    other, mine = shared[1]("a"), turns.Turns(shared[0])
    mine.take()
    other.stdin.write(b"1\nleave\n")
    with suppress(BlockingIOError):  # The other has queued.
        while True:
            fcntl.lockf(shared[0], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, turns._NEXT)
            fcntl.lockf(shared[0], fcntl.LOCK_UN, 1, turns._NEXT)
            time.sleep(0.002)
    mine.take()
    assert (tmp_path / "log").read_text() == "aa"
