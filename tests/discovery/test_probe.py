import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine.discovery import select_platform, survey
from engine.plugin import EngineError


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where samples leave their process ids."""
    monkeypatch.setenv("SAMPLE_FOLDER", str(tmp_path))
    return tmp_path


def test_probes_run_at_the_same_time_in_processes_of_their_own(install, folder):
    assert {v.detection.status for v in survey(install("left", "right"))} == {"usable"}
    pids = {(folder / "left").read_text(), (folder / "right").read_text(), str(os.getpid())}
    assert len(pids) == 3


def test_asking_for_one_platform_probes_no_other(install, folder):
    assert select_platform(install("hangs"), "cpu").platform.name == "cpu"
    assert not (folder / "pids").exists()


def test_what_a_probe_prints_reaches_neither_its_verdict_nor_our_output(install, capfd):
    plugins = install("noisy")
    capfd.readouterr()
    assert select_platform(plugins, None).platform.name == "noisy"
    assert capfd.readouterr() == ("", "")


def test_a_probe_has_our_import_path_and_our_environment(install, monkeypatch):
    plugins = install("nosy")
    monkeypatch.setenv("PYTHONPATH", "/elsewhere")
    assert survey(plugins, only="nosy")[0].detection.reason == "/elsewhere"


def test_a_crash_is_reported_with_the_last_words(install):
    with pytest.raises(EngineError, match="It last printed 'waking the card'"):
        select_platform(install("segfaults"), "segfaults")


def test_a_probe_that_hangs_is_ended_with_its_children(install, folder, monkeypatch):
    monkeypatch.setenv("ENGINE_PROBE_TIMEOUT", "1")
    with pytest.raises(EngineError, match="raise ENGINE_PROBE_TIMEOUT"):
        select_platform(install("hangs"), "hangs")
    wait_until(lambda: all(map(has_ended, (folder / "pids").read_text().split())))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_probe_outlives_the_command(install, folder, sent):
    install("hangs")
    command = [sys.executable, "-m", "engine", "doctor"]
    # A shell's background job ignores SIGINT, and so would its children.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    with process:
        wait_until((folder / "pids").exists)
        process.send_signal(sent)
        assert (process.stderr.read(), process.wait()) == (b"", -sent)
    wait_until(lambda: all(map(has_ended, (folder / "pids").read_text().split())))


def test_threads_can_select_at_once_and_leak_nothing(install):
    plugins, us = install("fast", "slow"), psutil.Process()
    names, before = ["fast", "slow", "cpu", "slow"], (us.num_fds(), us.children())
    with ThreadPoolExecutor(len(names)) as pool:
        selections = list(pool.map(lambda name: select_platform(plugins, name), names))
    assert [selection.platform.name for selection in selections] == names
    assert us.num_fds() <= before[0]
    assert set(us.children()) <= set(before[1])


def test_a_script_needs_no_main_guard_and_may_ignore_children(install, tmp_path):
    install("quits")
    (tmp_path / "json.py").write_text("raise SystemExit('the working directory was imported')")
    script = tmp_path / "scripts" / "run.py"
    script.parent.mkdir()
    script.write_text(
        "import signal\n"
        "from engine.discovery import load_plugins, survey\n"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "print(survey(load_plugins(), only='quits')[0].detection.reason)\n"
    )
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert output == "Its probe exited with status 3.\n"


@pytest.mark.parametrize("threads", [0, 1])
def test_a_crash_on_import_is_contained_with_or_without_threads(install, threads):
    install("import_segfaults", "fast")
    code = (
        "import os, threading, psutil\n"
        "from engine.discovery import load_plugins\n"
        f"for _ in range({threads}):\n"
        "    threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "os.register_at_fork(before=lambda: print('forked', flush=True))\n"
        "plugins = load_plugins()\n"
        "assert 'fast' in plugins.platforms and not psutil.Process().children()\n"
        "print(*(plugin.fault for plugin in plugins.installed))\n"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "killed by signal 11" in output
    assert ("forked" in output) == (threads == 0)


@pytest.mark.parametrize("value", ["soon", "0", "nan", "1e99"])
def test_a_bad_time_limit_is_named(install, monkeypatch, value):
    monkeypatch.setenv("ENGINE_PROBE_TIMEOUT", value)
    with pytest.raises(EngineError, match=f"ENGINE_PROBE_TIMEOUT is '{value}'"):
        select_platform(install(), None)
