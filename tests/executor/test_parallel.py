import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from engine import LLM, EngineError, EngineStoppedError, SamplingParams
from engine.plugin import StepPlan
from tests.executor.workers import PROMPTS, gone, greedy, tiny, workers
from tests.support.models import GPT2, load_reference, save_tiny_llama
from tests.support.server import wait_for
from tests.support.steps import start

WAYS = ["tensor", "pipeline", "decode_context", "data"]


def sizes(**ways):
    return {f"{way}_parallel_size": size for way, size in ways.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Nothing in it divides evenly by two or by four."""
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 144}
    shape |= {"vocab_size": 301, "num_hidden_layers": 5, "attention_bias": True, "mlp_bias": True}
    return save_tiny_llama(tmp_path_factory.mktemp("odd"), **shape)


@pytest.fixture(scope="module")
def expected(model):
    reference = load_reference(model)
    settings = {"max_new_tokens": 24, "do_sample": False, "eos_token_id": None}
    return [
        reference.generate(torch.tensor([p]), **settings)[0, len(p) :].tolist() for p in PROMPTS
    ]


@pytest.mark.parametrize("way", WAYS[:3])
def test_two_workers_give_transformers_tokens_also_after_sleep(
    model, expected, way, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")  # It is for groups that span hosts.
    settings = {"max_num_batched_tokens": 64, "profile_dir": str(tmp_path)}
    with tiny(model, **settings, **sizes(**{way: 2})) as llm:
        processes = workers()
        assert len(processes) == 2
        llm.start_profile()
        assert greedy(llm) == expected
        assert "rank 1" in llm.stop_profile()
        for level in (1, 2):
            llm.sleep(level)
            with pytest.raises(EngineStoppedError, match="asleep"):
                greedy(llm)
            llm.wake_up()
            assert greedy(llm, PROMPTS[:1], 3) == [expected[0][:3]]
        assert llm.stats().worker_restarts == 0
        for process in processes:
            for connection in process.net_connections():
                assert ipaddress.ip_address(connection.laddr.ip).is_loopback
    assert all(map(gone, processes))
    traces = [json.loads(path.read_text()) for path in tmp_path.glob("*/rank*.json")]
    assert [len(trace["traceEvents"]) > 24 for trace in traces] == [True, True]


def test_copies_share_the_load_and_the_memory_and_keep_their_prefixes(model, expected):
    hungry = {"max_num_seqs": 2**18, "max_num_batched_tokens": 128}  # Could use all memory.
    hungry |= {"speculative_config": {"method": "none"}}  # So that a token takes a step.
    with tiny(model, **hungry) as llm:
        whole = llm._model.capacity.num_blocks
    with tiny(model, data_parallel_size=2, **hungry) as llm:
        assert 0.25 * whole < llm._model.capacity.num_blocks < 0.75 * whole
        assert greedy(llm) == expected
        stats = llm.stats()
        assert (stats.generated_tokens, stats.finished["length"]) == (4 * 24, 4)
        assert stats.steps >= 2 * 24  # One copy alone would have batched all four.
        assert stats.kv_blocks_total == 2 * llm._model.capacity.num_blocks
        for prompt in (PROMPTS[0], PROMPTS[3]):  # They went to different copies.
            (again,) = llm.generate([prompt], SamplingParams(max_tokens=1))
            assert again.num_cached_tokens > len(prompt) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "ways",
    [
        {"tensor": 4},
        {"pipeline": 4},
        {"decode_context": 4},
        {"tensor": 2, "pipeline": 2},
        {"tensor": 2, "decode_context": 2},
        {"decode_context": 2, "pipeline": 2},
        {"tensor": 2, "data": 2},
    ],
    ids=lambda ways: "-".join(f"{way}{size}" for way, size in ways.items()),
)
def test_four_workers_give_transformers_tokens(model, expected, ways, request):
    if ways not in ({"tensor": 2, "pipeline": 2}, {"tensor": 2, "data": 2}):
        request.getfixturevalue("in_threads")  # Those two show that four processes can meet.
    with tiny(model, max_num_batched_tokens=64, **sizes(**ways)) as llm:
        assert greedy(llm) == expected
        assert llm.stats().worker_restarts == 0


TEXTS = ["The capital of France is", "Once upon a time, " * 12, "def fibonacci(n):"]


@pytest.fixture(scope="module")
def alone():
    with LLM(GPT2, dtype="float32", max_model_len=256) as llm:
        return greedy(llm, TEXTS, 32), llm._model.capacity.weight_bytes


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_two_workers_give_one_workers_tokens_on_a_real_model(alone, way):
    with LLM(GPT2, dtype="float32", max_model_len=256, **sizes(**{way: 2})) as llm:
        assert greedy(llm, TEXTS, 32) == alone[0]
        if way in ("tensor", "pipeline"):  # Both ends of a pipeline hold the tied embedding.
            twice = 50257 * 768 * 4 if way == "pipeline" else 0
            assert llm._model.capacity.weight_bytes < 1.02 * alone[1] + twice


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (sizes(pipeline=6), "only 5 layers"),
        (sizes(tensor=2) | {"distributed_executor_backend": "uni"}, "uni runs one worker"),
        pytest.param(
            sizes(tensor=2) | {"max_model_len": 9999}, "context is 1,024", marks=pytest.mark.slow
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name_and_leaves_no_process(model, settings, message):
    with pytest.raises(EngineError, match=message):
        tiny(model, **settings)
    assert not workers()


@pytest.mark.slow
def test_plans_and_outputs_larger_than_a_sockets_buffer_cross_without_deadlock(model):
    count = 128
    ids, starts = np.arange(count, dtype=np.int32), np.array([0, count], np.int32)
    ballast = {"unused": np.zeros(1 << 20, np.int32)}
    plan = StepPlan(
        ids, starts, starts[1:], (ids[None],), ids, num_logprobs=301, token_inputs=ballast
    )
    with closing(start(model, distributed_executor_backend="mp", worker_timeout=30)) as executor:
        first, *_, last = [executor.submit(plan) for _ in range(4)]
        assert last.result().top_ids.shape == (count, 301)
        assert (first.result().top_logprobs == last.result().top_logprobs).all()


SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from engine import LLM, SamplingParams

print("started", flush=True)
with ThreadPoolExecutor(1) as short_lived:
    llm = short_lived.submit(
        LLM, sys.argv[1], skip_tokenizer_init=True, tensor_parallel_size=2
    ).result()
llm.generate([[1, 2]], SamplingParams(max_tokens=8))
print(llm.stats().worker_restarts, "torch" in sys.modules, flush=True)
input()
"""


@pytest.mark.slow
def test_an_unguarded_script_runs_once_without_torch_and_kill_9_leaves_nothing(model, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (temporary := tmp_path / "tmp").mkdir()
    shared = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", model],
        env=os.environ | {"TMPDIR": str(temporary)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as script:
        try:
            assert [script.stdout.readline() for _ in "ab"] == ["started\n", "0 False\n"]
            running, stopped = workers(script.pid)
            stopped.suspend()  # It cannot notice anything by itself.
        finally:
            script.kill()
    wait_for(lambda: gone(running) and gone(stopped))
    assert set(os.listdir("/dev/shm")) <= shared
    assert not [path for path in temporary.rglob("*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number"),
    [("server", signal.SIGINT), ("server", signal.SIGTERM), ("worker", signal.SIGKILL)],
)
def test_a_signal_during_start_up_ends_the_server_and_every_worker(model, victim, number):
    flags = "--skip-tokenizer-init", "--tensor-parallel-size=2", "--port=0"
    command = [sys.executable, "-m", "engine", "serve", model, *flags]
    command = ["env", "--default-signal=INT", *command]  # A shell's background job ignores it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            wait_for(lambda: len(workers(server.pid)) == 2, 60)
            both = workers(server.pid)
            both[0].suspend()
            (server if victim == "server" else both[1]).send_signal(number)
            log = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert server.returncode != 0
    assert "Traceback" not in log
    assert ("Worker 1 was killed by signal 9" in log) == (victim == "worker")
    wait_for(lambda: all(map(gone, both)))
