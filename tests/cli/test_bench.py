import json
import subprocess
import sys

import pytest

from engine_bench.launch import launch_engine

SMALL = ("--input-len", "12", "--output-len", "6")


def bench(*arguments):
    command = [sys.executable, "-m", "engine", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def results(tmp_path, *arguments, status=0):
    done = bench(*arguments, "--output-json", tmp_path / "out.json")
    assert done.returncode == status, done.stderr
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["version"], document["benchmark"]) == (1, arguments[0])
    return document, done


def counts(run):
    return run["completed"], run["prompt_tokens"], run["output_tokens"]


@pytest.fixture(scope="module")
def base_url(chat_gpt2):
    """Each word of the random prompts is one token of this model."""
    with launch_engine({"model": chat_gpt2, "served_model_name": "m"}) as server:
        yield server.address.url


def test_latency_reports_the_measured_batches_and_a_share_of_the_limit(tmp_path, tiny_llama):
    flags = ["--skip-tokenizer-init", "--batch-size", 2, "--num-iters", 3, *SMALL]
    document, done = results(tmp_path, "latency", tiny_llama, *flags)
    [run] = document["runs"]
    assert counts(run) == (6, 72, 36)
    assert 0 < run["share_of_limit"] < 1
    assert "Share of the limit" in done.stdout
    assert "Time to first token" in done.stdout


def test_serve_measures_a_running_server_with_poisson_arrivals(tmp_path, base_url):
    flags = ["--num-prompts", 5, "--request-rate", 100, "--goodput", "e2el:600000", *SMALL]
    [run] = results(tmp_path, "serve", "--base-url", base_url, *flags)[0]["runs"]
    assert counts(run) == (5, 60, 30)
    assert run["good_requests_per_second"] == run["requests_per_second"]
    assert run["share_of_limit"] is None  # It may be on another machine.


def test_a_failed_request_is_reported_and_the_others_are_kept(tmp_path, base_url):
    lines = [{"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "long " * 2000}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--base-url", base_url, "--dataset-path", tmp_path / "in.jsonl", *SMALL]
    document, done = results(tmp_path, "serve", *flags, status=1)
    assert document["runs"][0]["output_tokens"] == 6
    assert "1 of the requests failed, the first with: HTTP 400" in done.stderr


@pytest.mark.slow
def test_sweep_draws_each_load_and_marks_the_pareto_front(tmp_path, base_url):
    flags = ["--max-concurrency", "1, 3", "--plot", tmp_path / "out.svg", *SMALL]
    runs = results(tmp_path, "sweep", "--base-url", base_url, *flags)[0]["runs"]
    assert [(run["max_concurrency"], run["completed"]) for run in runs] == [(1, 4), (3, 12)]
    assert max(runs, key=lambda run: run["output_tokens_per_second"])["pareto"]
    drawing = (tmp_path / "out.svg").read_text()
    assert all(label in drawing for label in ("Pareto front", "1 at once", "3 at once"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "Give a MODEL to start a server with"),
        (["serve", "--dtype", "float32", "--base-url", "URL"], "--dtype cannot change the server"),
        (["serve", "MODEL", "--input-len", "2000"], "the model's context is 1,024"),
        (["sweep", "MODEL", "--vary", "quantisation=int8"], "Did you mean 'quantization'"),
        (["sweep", "MODEL", "--max-concurrency", "1,0"], "at least 1"),
        (["startup", "MODEL", "--output-json", "no/such/folder.json"], "a folder that exists"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(arguments, message, tiny_llama, base_url):
    done = bench(*({"MODEL": tiny_llama, "URL": base_url}.get(word, word) for word in arguments))
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_throughput_counts_a_shared_prefix_as_cached(tmp_path, tiny_llama):
    flags = ["--skip-tokenizer-init", "--prefix-len", 256, "--num-prompts", 4, *SMALL]
    [run] = results(tmp_path, "throughput", tiny_llama, *flags)[0]["runs"]
    assert (*counts(run), run["cached_tokens"]) == (4, 4 * 268, 24, 3 * 256)


@pytest.mark.slow
def test_sweep_starts_a_server_for_each_setting(tmp_path, tiny_llama):
    flags = ["--skip-tokenizer-init", "--max-concurrency", 2, "--vary", "dtype=float32,bf16"]
    wide, narrow = results(tmp_path, "sweep", tiny_llama, *flags, *SMALL)[0]["runs"]
    assert [run["varied"] for run in (wide, narrow)] == [
        {"dtype": "float32"},
        {"dtype": "bfloat16"},
    ]
    assert set(wide["limit"]) == {"read_bytes_per_second", "ops_per_second"}
    assert counts(wide) == counts(narrow) == (8, 96, 48)


@pytest.mark.slow
def test_startup_times_a_cold_launch_and_a_warm_one(tmp_path, tiny_chat_llama):
    launches = results(tmp_path, "startup", tiny_chat_llama, "--num-iters-warm", 1)[0]["launches"]
    assert [launch["kind"] for launch in launches] == ["cold", "warm"]
    assert all(0 < each["ready_seconds"] < each["first_token_seconds"] for each in launches)


@pytest.mark.slow
def test_a_server_that_cannot_start_has_its_reason_shown(tiny_llama):
    done = bench("startup", tiny_llama)
    assert done.returncode == 1
    assert "The server did not start" in done.stderr
    assert "tokenizer" in done.stderr
