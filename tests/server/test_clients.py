"""Other people's programs, unchanged, against trained models.

They are installed apart, in a virtual environment under ENGINE_CACHE_DIR (~/.cache/engine).
"""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.models import GPT2, real_folder
from tests.support.server import serve

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
QUIET = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"),
    "LANGSMITH_TRACING": "false",
    "WANDB_MODE": "disabled",
    "NO_PROXY": "127.0.0.1",
}


@pytest.fixture(scope="module")
def programs():
    folder = Path(os.environ.get("ENGINE_CACHE_DIR", "~/.cache/engine")).expanduser() / "clients"
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["clients"]
    stamp = folder / "installed.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != wanted:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/pip", "install", "--quiet", "-c", ROOT / "constraints.txt"]
        subprocess.run([*pip, "torch", *wanted], check=True)
        stamp.write_text(json.dumps(wanted))
    return folder / "bin"


@pytest.fixture
def run(programs, tmp_path):
    def run(program, *arguments):
        env = os.environ | QUIET | {"HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        command = [programs / program, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
        return done.stdout

    return run


CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Australia": "Canberra",
    "Türkiye": "Ankara",
    "Palau": "Ngerulmud",
    "Burundi": "Gitega",
}
TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{capital}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def test_lm_eval_scores_equal_those_of_its_transformers_backend(run, tmp_path):
    rows = [
        {"country": country, "capital": capital, "choices": ["Sydney", capital], "label": 1}
        for country, capital in CAPITALS.items()
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
            "test_split": "test",
            "doc_to_text": "The capital of Italy is Rome. The capital of {{country}} is",
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task))

    def scores(backend, arguments):
        run(
            *("lm_eval", "--model", backend, "--model_args", arguments, "--device", "cpu"),
            *("--tasks", ",".join(f"{name}.yaml" for name in TASKS), "--batch_size", 4),
            *("--output_path", backend),
        )
        [path] = (tmp_path / backend).rglob("results_*.json")
        return {
            (task, metric): value
            for task, metrics in json.loads(path.read_text())["results"].items()
            for metric, value in metrics.items()
            if metric.endswith(",none") and "stderr" not in metric
        }

    folder = real_folder(GPT2)
    with serve(folder, "--dtype", "float32", "--kv-cache-memory-bytes", "512M") as server:
        ours = scores("local-completions", f"model={folder},base_url={server.url}/v1/completions")
    theirs = scores("hf", f"pretrained={folder},dtype=float32")
    print(ours, theirs)
    assert len(theirs) == 5
    assert 0 < theirs["write", "exact_match,none"] < 1
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_guidellm_measures_the_server_without_an_error(run, real, tmp_path):
    run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={real.url}"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=4"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"),
        *("--tokenizer", f"kind=huggingface_auto,model={real_folder(GPT2)}"),
        *("--output", "kind=json,path=report.json"),
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (4, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 8
    assert metrics["time_to_first_token_ms"]["successful"]["mean"] > 0


LANGCHAIN = '''
import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

@tool
def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """Get the weather in a city."""
    return f"It is foggy in {city}."

class Capital(BaseModel):
    """The capital of a country."""
    city: Literal["Paris", "Rome"]

for responses in (False, True):
    model = ChatOpenAI(
        model="m", base_url=sys.argv[1], api_key="unused", temperature=0, max_tokens=60,
        max_retries=0, use_responses_api=responses,
    )
    question = HumanMessage("What is the weather in Paris?")
    caller = model.bind_tools([get_weather], tool_choice="any", parallel_tool_calls=False)
    first, *rest = caller.stream([question])
    for reply in (caller.invoke([question]), sum(rest, first)):
        [call] = reply.tool_calls
        assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"}), call
    final = model.bind_tools([get_weather]).invoke([question, reply, get_weather.invoke(call)])
    assert final.text or final.tool_calls, final
    for method in ("json_schema", "function_calling"):
        answer = model.with_structured_output(Capital, method=method).invoke("Capital of France?")
        assert isinstance(answer, Capital), answer
    print("passed", repr(final.text))
'''


def test_langchain_calls_tools_and_gets_structured_output(run, assistant):
    output = run("python", "-c", LANGCHAIN, f"{assistant.url}/v1")
    print(output)
    assert output.count("passed") == 2
