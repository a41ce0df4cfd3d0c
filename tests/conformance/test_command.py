import json
import subprocess
import sys

import pytest

from engine.cli import main
from engine.plugin import COMPOSITES, PRIMITIVES
from engine.plugin.ops import SAMPLING_OPS
from engine_conformance import check_platform
from engine_conformance.op_calls import STATEFUL

pytestmark = pytest.mark.usefixtures("faulty_plugin")
SMALL = ("--quick", "--dtype", "float32")


@pytest.fixture
def run(capfd):
    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["plugin", "check", *arguments])
        return stop.value.code, *capfd.readouterr()

    return command


def test_json_tells_the_four_outcomes_apart(run):
    flags = "--only", "ops", "--only", "attention", "--faulty-fault", "interleaved rope"
    status, out, _ = run("faulty", "--json", *SMALL, *flags)
    report = json.loads(out)
    assert (status, report["ok"], report["version"]) == (1, False, 1)
    outcomes = {(r["check"], r["name"], r["variant"]): r["status"] for r in report["results"]}
    assert outcomes["ops", "linear", "float32+int8"] == "passed"
    assert outcomes["ops", "rope", "float32"] == "failed"
    assert outcomes["ops", "weights", "float32+int4"] == "declined"
    assert outcomes["attention", "faulty", "float32+fp8 KV"] == "declined"
    assert outcomes["attention", "elsewhere", "float32"] == "not run"
    assert outcomes["replay", "all", ""] == "not run"
    assert sum(report["counts"].values()) == len(report["results"])


def test_text_ends_with_each_failure_and_the_counts(run):
    status, out, _ = run(" Faulty", *SMALL, "--only", "sampling", "--faulty-fault", "ignored min-p")
    assert status == 1
    assert "\nFAILED sampling sample float32\n  sample over 77 tokens: " in out
    assert out.endswith("faulty: 3 passed, 1 failed, 0 declined, 6 not run.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["missing"], "no card is fitted"), (["faulty", "--faulty-fault", "no driver"], "libfaulty")],
)
def test_a_platform_that_does_not_open_fails_and_the_rest_is_not_run(run, arguments, cause):
    status, out, _ = run(*arguments, "--json")
    first, *rest = json.loads(out)["results"]
    assert (status, first["check"], first["status"]) == (1, "detection", "failed")
    assert cause in first["detail"]
    assert {result["status"] for result in rest} == {"not run"}


def test_checking_nothing_is_no_pass(run, monkeypatch):
    monkeypatch.setattr("engine_cpu.device.CpuDevice.dtypes", ("bfloat16", "float32"))
    status, out, _ = run("cpu", "--only", "ops", "--dtype", "float16")
    assert status == 1
    assert "Nothing was checked" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fualty"], "Did you mean"),
        (["auto"], "Name the platform"),
        (["faulty", "--only", "everything"], "sampling"),
        (["faulty", "--attention-backend", "nope"], "no attention backend"),
        (["faulty", "--cpu-threads", "1"], "an option of the platform cpu"),
    ],
)
def test_a_mistake_in_the_command_is_an_error_and_no_report(run, arguments, words):
    status, out, err = run(*arguments)
    assert (status, out) == (1, "")
    assert words in err


def test_every_op_is_tried():
    report = check_platform("faulty", only=["ops", "sampling"], dtype="float32", quick=True)
    passed = {result.name for result in report.results if result.status == "passed"}
    packing = {"pack", "pack_quantized", *(f"pack_stored {n}" for n in ("Q6_K", "mixed"))}
    assert passed == {*PRIMITIVES, *COMPOSITES, *SAMPLING_OPS, *packing} - set(STATEFUL)


@pytest.mark.parametrize(
    "flags",
    [["--quick", "--dtype", "bfloat16"], pytest.param([], marks=pytest.mark.slow)],
    ids=["quick", "whole"],
)
def test_the_cpu_passes_with_no_test_tokenizer_hub_or_server_library(flags):
    absent = ["pytest", "transformers", "tokenizers", "huggingface_hub", "starlette", "uvicorn"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        f"from engine.cli import main; main(['plugin', 'check', 'cpu', *{flags}])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(" 0 not run.\n")
