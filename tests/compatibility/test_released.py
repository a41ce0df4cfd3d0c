"""What users of each release wrote and stored, against today's engine."""

import json
import os
import runpy
import shutil
import tomllib

import pytest

from benchmarks import report
from engine import LLM, SamplingParams
from engine.cli.app import run
from engine_bench.options import Workload
from engine_bench.workloads import Requests
from tests.support.packages import run_engine
from tools.checkout import link_checkout
from tools.surface.facts import RELEASED

FIRST = RELEASED / "0.1"
MODEL = FIRST / "model"


def each(pattern):
    """A case for every release's files of this name."""
    files = sorted(RELEASED.glob(f"*/{pattern}"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda f: str(f.relative_to(RELEASED)))


def engine(*arguments, status=0):
    with pytest.raises(SystemExit) as ending:
        run(list(map(str, arguments)))
    assert ending.value.code == status


def install(project, folder):
    """Its entry point and package are found on the paths that this returns."""
    return list(map(str, link_checkout(folder, str(project))))


def platform_of(file):
    [name] = tomllib.loads(file.read_text())["project"]["entry-points"]["engine.plugins.v1"]
    return name


def passed_checks(printed):
    checked = json.loads(printed)
    assert checked["ok"], [each for each in checked["results"] if each["status"] == "failed"]
    return {each["check"] for each in checked["results"] if each["status"] == "passed"}


@pytest.fixture
def add_plugin(tmp_path, monkeypatch):
    def add(project):
        for path in install(project, tmp_path / "site"):
            monkeypatch.syspath_prepend(path)

    return add


@each("*/pyproject.toml")
def test_a_frozen_plugin_passes_the_quick_check(file, add_plugin, capsys):
    add_plugin(file.parent)
    checks = {"detection", "attention", "model"}
    only = [f"--only={check}" for check in checks]
    engine("plugin", "check", platform_of(file), "--quick", "--dtype=float32", "--json", *only)
    assert passed_checks(capsys.readouterr().out) == checks


@pytest.mark.slow
@each("*/pyproject.toml")
def test_a_frozen_plugin_passes_the_whole_check(file, tmp_path):
    path = os.pathsep.join(install(file.parent, tmp_path))
    result = run_engine("plugin", "check", platform_of(file), "--json", PYTHONPATH=path)
    assert passed_checks(result.stdout) >= {"detection", "sampling", "attention", "model"}


def test_every_hook_of_the_frozen_plugin_takes_effect(add_plugin, tmp_path, tiny_llama):
    add_plugin(FIRST / "hooks")
    renamed = shutil.copytree(tiny_llama, tmp_path / "renamed")
    config = json.loads((renamed / "config.json").read_text())
    config |= {"architectures": ["HooksForCausalLM"], "width": config.pop("hidden_size")}
    (renamed / "config.json").write_text(json.dumps(config))

    def tokens(llm):
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        return llm.generate({"prompt_token_ids": [5, 6, 7]}, params)[0].outputs[0].token_ids

    small = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": "4M", "dtype": "float32"}
    with LLM(tiny_llama, platform="cpu", **small) as llm:
        expected = tokens(llm)
    with LLM(renamed, platform="hooks", hooks_lanes=2, **small) as llm:
        assert tokens(llm) == expected
        notes = str(llm.notes)
    assert all(words in notes for words in ("rank 0 has 2 lanes", "gathering", "interpreted"))


@each("program.py")
def test_a_frozen_program_runs(file):
    runpy.run_path(str(file), run_name="__main__")


@each("stored/config*.yaml")
def test_a_stored_config_file_and_batch_open(file, tmp_path):
    out = tmp_path / "out.jsonl"
    files = ("-i", file.with_name("batch.jsonl"), "-o", out)
    engine("run-batch", MODEL, "--config", file, *files, status=1)  # Its last line is bad.
    text, chat, bad = map(json.loads, out.read_text().splitlines())
    bodies = [line["response"]["body"] for line in (text, chat)]
    assert [(b["model"], b["usage"]["completion_tokens"]) for b in bodies] == [
        ("tiny", 3),
        ("tiny", 2),
    ]
    assert (bad["custom_id"], bad["error"]["code"]) == ("bad", "invalid_url")


@each("stored/dataset.jsonl")
def test_a_stored_dataset_opens(file):
    requests = Requests(Workload(dataset_path=file), 0).draw(4, None)
    assert sorted(request.max_tokens for request in requests) == [2, 3, 4, 5]


@each("stored/cache")
def test_a_stored_compile_cache_is_listed_and_cleared(file, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(file, tmp_path / "cache")
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(copy))
    engine("cache", "list", "--json")
    [entry] = json.loads(capsys.readouterr().out)["entries"]
    assert (entry["fault"], entry["factors"]["compiler"]) == (None, "eager")
    engine("cache", "clear")
    assert not list(copy.rglob("entry.json"))


@each("stored/results")
def test_stored_benchmark_results_make_a_report(file, tmp_path):
    [table] = report.blocks(report.read_results(file), tmp_path)["checks"]
    assert "Decode beside a busy loop" in table
