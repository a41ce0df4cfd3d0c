import json
import os
import subprocess
import sys
import sysconfig
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import pytest

from engine.cli.app import COMMANDS, build_tree
from tests.support.packages import run_engine

HEAVY = {"torch", "numpy", "pydantic", "rich", "jax", "triton", "huggingface_hub"}


def test_the_installed_script_gives_its_version():
    script = Path(sysconfig.get_path("scripts"), "engine")
    assert subprocess.check_output([script, "--version"], text=True) == (
        f"engine {version('engine')}\n"
    )


def test_a_reader_that_has_gone_ends_a_command_in_silence():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        command = [sys.executable, "-E", "-m", "engine", "--version"]  # -E: output is buffered.
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize("buffering", ["-E", "-u"])
@pytest.mark.parametrize("words", [["--help"], ["cache", "list", "--json"]], ids=" ".join)
def test_a_full_disk_under_the_output_is_an_error_with_a_remedy(buffering, words):
    with open("/dev/full", "w") as full:
        command = [sys.executable, buffering, "-m", "engine", *words]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (
        1,
        "Error: [Errno 28] No space left on device. Free some space, or write to another disk.\n",
    )


def imports(*words):
    result = run_engine(*words, PYTHONPROFILEIMPORTTIME="1")
    return result.stdout, {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_help_lists_every_command_and_loads_none_of_them_nor_any_plugin():
    text, imported = imports("--help")
    assert [line.split()[0] for line in text.partition("Commands:")[2].strip().splitlines()] == [
        *("serve", "chat", "complete", "run-batch", "pull", "list", "ps", "doctor", "backends"),
        *("completion", "bench", "cache", "plugin"),
    ]
    assert not imported & {*HEAVY, "pluggy", "importlib.metadata", "psutil", "asyncio"}
    ours = {name for name in imported if name.startswith("engine")}
    assert ours == {"engine", *(f"engine.cli{m}" for m in ("", ".app", ".signals", ".terminal"))}


def test_no_command_imports_anything_heavy_until_it_runs():
    code = "import sys, engine.cli.app as app; app.build_tree(); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {"engine.cli.bench", "engine.cli.serve", "engine_cpu"} <= imported
    assert not imported & HEAVY


@pytest.mark.parametrize("words", ["plugin check --help", "__complete serve --p"])
def test_help_and_completion_import_nothing_heavy(words):
    text, imported = imports(*words.split())
    assert "--cpu-bind" in text or "--platform" in text
    assert not imported & HEAVY


def test_every_command_and_flag_has_help():
    root = build_tree()
    for words in COMMANDS:
        command = reduce(lambda group, word: group.commands[word], words.split(), root)
        assert all(each.help for each in (command, *command.params)), words


def test_help_shows_a_plugin_s_options_as_written_whatever_else_is_broken(install):
    install("tuned", "no_import", "hangs")
    text = " ".join(run_engine("serve", "--help").stdout.split())
    assert "--tuned-lanes N How many [bold] lanes. [default: 4]" in text
    assert "--tuned-mode eco|Turbo" in text
    assert "--tuned-fused / --no-tuned-fused" in text


def test_an_error_is_one_message_and_flags_may_have_underscores():
    result = run_engine("complete", "m", "hello", "--max_num_seqs", "0")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        "Error: max_num_seqs (--max-num-seqs) is '0', but must be a whole number, at least 1.\n"
    )


@pytest.mark.parametrize(
    ("typed", "nearest"), [("docter", "doctor"), ("doctor --max-modle-len 1", "--max-model-len")]
)
def test_a_misspelt_command_or_flag_gets_the_nearest(typed, nearest):
    result = run_engine(*typed.split())
    assert result.returncode == 2
    assert nearest in result.stderr.partition("Error:")[2]


def test_backends_lists_a_stranger_s_backend_and_priorities_without_probing(install):
    install("picky", "hangs", "noisy", "no_import")
    report = json.loads(run_engine("backends", "--json").stdout)
    assert {backend["name"]: backend for backend in report["backends"]}["narrow"] == {
        "name": "narrow",
        "distribution": "sample_picky",
        "features": [],
        "dtypes": ["float16"],
        "head_sizes": list(range(8, 257, 8)),
        "platforms": ["picky"],
    }
    assert [(b["name"], b["distribution"]) for b in report["broken"]] == [
        ("no_import", "sample_no_import")
    ]
    assert report["priorities"]["picky"] == {"new": ["narrow", "lost"]}
    text = " ".join(run_engine("backends").stdout.split())
    assert "narrow - float16 8 to 256 in steps of 8 picky" in text
    assert "picky new narrow, lost (not installed)" in text
    assert "no_import (from sample_no_import) is left out" in text
