import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace
from zipfile import ZipFile

import pytest

from engine.models.hub.finding import find_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Config, Span
from engine_bench.limit import model_costs
from tests.support.interpreter import HostDevice
from tests.support.machines import ROOT
from tools.gpu_check import stages, timing, wheels
from tools.gpu_check.__main__ import Session, check
from tools.gpu_check.correctness import take_cases
from tools.gpu_check.kernels import idleness, summary
from tools.gpu_check.peers import Vllm
from tools.gpu_check.report import describe, figures
from tools.gpu_check.shapes import SHAPES
from tools.gpu_check.workloads import BATCH, Workloads, measure, steps

# What `engine` depends on, less torch's own dependencies, pydantic and the CPU plugin's psutil.
_ABSENT = (
    "fastapi starlette uvicorn uvloop httptools huggingface_hub llguidance prometheus_client "
    "yaml rich tokenizers typer safetensors transformers pynvml"
)


def gpu_check(folder, *arguments, bare=False):
    variables = {"CUDA_VISIBLE_DEVICES": "", "ZE_AFFINITY_MASK": "-1"}
    if bare:
        hide = f"import sys; sys.modules.update(dict.fromkeys({_ABSENT.split()}))"
        (folder / "sitecustomize.py").write_text(hide)
        variables["PYTHONPATH"] = str(folder)
    command = [sys.executable, "-m", "tools.gpu_check", "--output", folder, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True)
    report = json.loads((folder / "report.json").read_text())
    return done.returncode, report, (folder / "report.md").read_text()


def statuses(report):
    return {name: stage["status"] for name, stage in report["stages"].items()}


def test_machine_without_a_gpu_fails_and_says_why(tmp_path):
    status, report, page = gpu_check(tmp_path, bare=True)
    assert (status, report["ok"], statuses(report)) == (1, False, {"machine": "failed"})
    assert "There is no usable GPU" in page
    assert "cuda (from engine-cuda" in page


@pytest.mark.slow
@pytest.mark.parametrize("bare", [True, False])
def test_whole_flow_runs_on_the_cpu(tmp_path, bare):
    arguments = ["--platform", "cpu", "--shapes", "tiny", "--quick"]
    status, report, page = gpu_check(tmp_path, *arguments, bare=bare)
    assert statuses(report) == {
        "machine": "passed",
        "conformance": "passed",
        "engine tiny": "passed",
        "transformers tiny": "not run" if bare else "passed",
        "vllm tiny": "not run",
    }, page
    assert status == 0
    assert ("it needs safetensors" in page) == bare
    results = report["stages"]["conformance"]["results"]
    checks = {result["check"] for result in results if result["status"] == "passed"}
    assert ("replay" in checks, "model" in checks) == (True, not bare)
    assert len({(r["check"], r["name"], r["variant"]) for r in results}) == len(results)
    measured = [row["value"] is not None for row in report["figures"]]
    assert measured == [True] * 4 + [False] + [True] * (not bare)  # No device, so none is idle.


@pytest.mark.parametrize(
    ("stage", "status", "ok"),
    [
        ("tests", "out of time", False),
        ("engine 8b", "failed", False),
        ("conformance full", "failed", False),
        ("conformance full", "out of time", True),
        ("transformers 8b", "failed", True),
    ],
)
def test_what_must_finish_comes_first(tmp_path, stage, status, ok):
    machine = {"platform": "cuda", "dtype": "bfloat16", "dtypes": ["bfloat16", "float16"]}
    session = Session(tmp_path, tmp_path, 60, lambda stages: None)

    def run(name, share, **arguments):
        found = {"status": status if name == stage else "passed", "free_bytes": 40 << 30}
        return session.stages.setdefault(name, found | machine)

    session.run = run
    assert check(session, None, ["8b", "moe-48"], quick=False) == ok
    assert [name for name, found in session.stages.items() if found["status"] != "not run"] == [
        *("machine", "conformance", "engine 8b", "tests", "transformers 8b"),
        *("layers", "conformance full", "conformance other"),
    ]
    assert "It needs 67 GiB" in session.stages["engine moe-48"]["error"]


def test_interrupted_check_leaves_the_report_so_far(tmp_path):
    command = [sys.executable, "-m", "tools.gpu_check", "--output", tmp_path, "--platform", "cpu"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.poll() is None and not (tmp_path / "report.md").exists():
            time.sleep(0.02)
        process.terminate()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (process.returncode, report["finished"], report["ok"]) == (130, False, False)
    assert statuses(report) == {"machine": "running"}
    assert (tmp_path / "report.md").read_text().startswith("# GPU check: unfinished")


def test_wheels_for_this_python_take_the_place_of_the_machines_own(tmp_path):
    for python, text in (("{}.{}".format(*sys.version_info), "brought"), ("3.9", "other")):
        (tmp_path / python).mkdir()
        with ZipFile(tmp_path / python / "pluggy-9-py3-none-any.whl", "w") as wheel:
            wheel.writestr("pluggy/__init__.py", f"raise SystemExit('the {text} pluggy')")
    _, report, page = gpu_check(tmp_path, "--wheels", tmp_path)
    assert report["wheels"] == ["pluggy-9-py3-none-any.whl"]
    assert "the brought pluggy" in page


def test_wheels_to_bring_leave_out_torch():
    names = {each.split(">")[0] for each in wheels.requirements()}
    assert names >= {"gguf", "llguidance", "pluggy", "pydantic", "pytest-xdist", "starlette"}
    assert not names & {"numpy", "tokenizers", "torch"}


def test_each_case_of_the_kit_is_taken_once_and_a_crash_leaves_its_name(tmp_path, monkeypatch):
    from engine_conformance.case import Case

    ran = []

    def cases(platform, settings):
        yield "model", Case("start", "a", lambda: ran.append("start"))
        yield "model", Case("batching", "a", lambda: ran.append("batching"))
        yield "ops", Case("linear", "a", sys.exit)
        yield "ops", Case("embed", "a", lambda: ran.append("embed"))

    monkeypatch.setattr("tools.gpu_check.correctness.kit_cases", cases)
    with pytest.raises(SystemExit):
        take_cases("cpu", {}, tmp_path)
    take_cases("cpu", {}, tmp_path)
    results = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*.json"))]
    assert ran == ["start", "batching", "embed"]
    assert "- unfinished: ops linear a" in describe({"results": results})


@pytest.mark.slow
def test_gpu_tests_pass_on_the_cpu(tmp_path):
    arguments = json.dumps({"platform": "cpu", "workers": 2})
    command = [sys.executable, "-m", "tools.gpu_check.stages", "tests", arguments, tmp_path / "out"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert [result["status"] for result in results] == ["passed"] * 7, done.stdout


def test_layers_stage_tries_each_backend_and_names_the_wrong_one(monkeypatch):
    device, found = HostDevice(), {}
    device.attention_priority = lambda spec: ["flashmla", "sdpa", "reference"]
    monkeypatch.setattr(stages, "_open", lambda platform: device)
    stages.layers(found.update, "cpu", "float32")
    assert found["notes"]["encoder layers on sdpa"] == "passed"
    assert found["notes"]["mla layers on flashmla"].startswith("not run: it takes bfloat16")

    monkeypatch.setattr("engine_attention.sdpa_attention.SdpaAttention.forward", lambda _, n, q: q)
    stages.layers(found.update, "cpu", "float32")
    failed = [result["name"] for result in found["results"] if result["status"] == "failed"]
    assert failed == ["encoder layers on sdpa"]


def test_stage_that_overruns_is_ended_and_fails_the_check(tmp_path):
    status, report, _ = gpu_check(tmp_path, "--platform", "cpu", "--seconds", "1")
    assert (status, statuses(report)) == (1, {"machine": "out of time"})


@pytest.mark.slow
def test_shapes_have_as_many_matrix_weights_as_transformers_builds():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    for shape in SHAPES.values():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.config()))
        assert shape.weights == sum(p.numel() for p in model.parameters() if p.dim() > 1)
    sizes = [round(SHAPES[name].weights / 1e9, 1) for name in ("1b", "8b", "moe-48")]
    assert sizes == [1.2, 8.0, 30.5]


def test_work_is_counted_as_by_hand(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["8b"].config()))
    spec = model_spec(find_checkpoint(Config(str(tmp_path), load_format="dummy")))
    costs = model_costs(spec, 0, kv_bytes=100)
    # 31 layers of 218M weights, the last one's keys and values, and half a square of attention.
    by_hand = 2048 * 2 * (31 * 218.1e6 + 8.4e6) + 31 * 4 * 4096 * 2048**2 / 2
    assert timing.prefill_ops(costs, 2048) == pytest.approx(by_hand, rel=0.001)

    embedding, layer, experts = (
        SimpleNamespace(value=SimpleNamespace(nbytes=size), used=used)
        for size, used in ((9000, 0), (500, 1), (1600, 0.25))
    )
    matrices = [embedding, layer, experts]
    assert timing.decode_bytes(matrices, costs, batch=1, context=10) == 500 + 400 + 1000
    assert timing.decode_bytes(matrices, costs, batch=2, context=10) == 500 + 700 + 2000


def test_idle_time_is_the_gaps_between_kernels_that_may_overlap():
    microseconds = [("b", 100, 90), ("a", 0, 50), ("b", 10, 20), ("a", 192, 8)]
    spans = [Span(name, "device", 1000 * at, 1000 * took) for name, at, took in microseconds]
    assert idleness(spans) == {"idle_share": 52 / 200, "host_wait_share": 50 / 200}
    step = summary(spans, steps=2)
    assert (step["launches"], step["microseconds"]) == (2, 84)
    assert "| 55 | 1 | `b` |" in describe({"profile": {"decode": step}})


def test_workloads_give_the_rates_of_an_engine_whose_steps_take_known_times(monkeypatch):
    """The engine stands in for vLLM: 10 ms a step, and 1 ms for each token of a prompt."""
    clock, running, most, settings = [0.0], {}, [0], []

    def add_request(name, prompt, params):
        running[name] = [], params.max_tokens
        clock[0] += len(prompt["prompt_token_ids"]) / 1000
        settings.append(params)

    def step():
        clock[0] += 0.01
        most[0] = max(most[0], len(running))
        for name, (tokens, wanted) in list(running.items()):
            tokens.append(0)
            yield SimpleNamespace(request_id=name, outputs=[SimpleNamespace(token_ids=tokens)])
            if len(tokens) == wanted:
                del running[name]

    llm = SimpleNamespace(llm_engine=SimpleNamespace(add_request=add_request, step=step))
    module = SimpleNamespace(LLM=lambda *_, **__: llm, SamplingParams=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "vllm", module)
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.setattr("tools.gpu_check.workloads.time.perf_counter", lambda: clock[0])
    engine, loads, found = Vllm("-", "bfloat16"), Workloads(SHAPES["8b"]), {}
    measure(engine, loads, found.update)
    rates = {key.removesuffix("_tokens_per_second"): value for key, value in found.items()}
    assert [rates[name] for name in ("decode", "long_decode", "batch_decode")] == pytest.approx(
        [100, 100, 6400]
    )
    assert [rates["batch"], rates["prefill"]] == pytest.approx([8192 / 9.472, 8192 / 8.202])
    most[0], settings[:] = 0, []
    *_, end = steps(engine, loads.serving(), staggered=True)
    assert (most[0], end.tokens) == (BATCH, sum(each.max_tokens for each in settings))
    assert sum(hasattr(each, "frequency_penalty") for each in settings) == 24


def test_targets_are_met_missed_or_left_open():
    ours = {"decode_share": 0.9, "prefill_share": 0.6, "idle_share": 0.04, "long_decode_share": 0.1}
    found = {
        "engine 8b": ours | {"batch_tokens_per_second": 5000},
        "transformers 8b": {"batch_tokens_per_second": 2000},
        "vllm 8b": {"batch_tokens_per_second": 4000},
        "engine 1b": {"idle_share": 0.02},
    }
    rows = [(row["value"], row["met"]) for row in figures(found, ["8b", "1b"])]
    assert rows == [
        *[(0.9, True), (0.1, None), (None, None), (0.6, False), (0.04, False)],
        *[(2.5, False), (1.25, True)],
        *[(None, None)] * 4,
        (0.02, True),
    ]
