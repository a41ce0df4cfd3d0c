"""The loop in a process of its own. The reference is the same loop on a thread."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from engine import (
    LLM,
    AsyncLLM,
    EngineError,
    EngineStoppedError,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from engine.discovery import build_config, load_plugins
from engine.runtime import loop_process, recovery
from engine_cpu.platform import CpuPlatform
from tests.executor.workers import POISON, gone, tiny, workers, write_crashing_plugin
from tests.support import pooling
from tests.support.adapters import save_adapter
from tests.support.server import serve, wait_for

loops = partial(workers, module="engine.runtime.loop_child")
SEEDED = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
ENDLESS = replace(SEEDED, max_tokens=None)
LETTERS = StructuredOutputsParams(regex="[a-z ]{900}")
MIXED = [
    replace(SEEDED, n=2, logprobs=2, prompt_logprobs=1, presence_penalty=1, repetition_penalty=1.3),
    replace(SEEDED, n=2, structured_outputs=LETTERS, bad_words=["a"]),
    replace(SEEDED, structured_outputs=LETTERS, stop="e"),
    replace(SEEDED, max_tokens=0),
]


def form(**given):
    return {"structured_outputs": StructuredOutputsParams(**given)}


def mixed(llm):
    prompts = ["Once upon a time", "Write", "Stop soon", "Nothing"]
    return [(out.outputs, out.prompt_logprobs) for out in llm.generate(prompts, MIXED)]


@pytest.fixture(scope="module")
def expected(tiny_chat_llama):
    with LLM(tiny_chat_llama, cpu_threads=1) as llm:
        return mixed(llm), llm.stats()


@pytest.fixture(scope="module")
def llm(tiny_chat_llama, tmp_path_factory):
    settings = {"cpu_threads": 1, "profile_dir": tmp_path_factory.mktemp("profiles")}
    with LLM(tiny_chat_llama, loop_mode="process", **settings) as llm:
        yield llm


def test_outputs_and_counts_are_those_of_a_thread(llm, expected):
    outputs, stats = expected
    assert len(loops()) == 1
    assert mixed(llm) == outputs
    assert outputs[2][0][0].stop_reason == "e"
    for name in ("prompt_tokens", "generated_tokens", "finished", "kv_blocks_total"):
        assert getattr(llm.stats(), name) == getattr(stats, name)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_every_process_of_a_service_leaves_it_to_drain(llm, expected, number):
    before = loops()
    before[0].send_signal(number)
    assert mixed(llm) == expected[0]
    assert loops() == before


def test_an_abort_frees_the_blocks(llm):
    before = llm.stats().finished["abort"]
    stream = llm.stream("Go on", ENDLESS)
    next(stream)
    stream.close()
    wait_for(lambda: llm.stats().finished["abort"] == before + 1)
    wait_for(lambda: not (llm.stats().kv_blocks_used or llm.stats().stalled_seconds))


def test_a_request_that_fails_there_fails_alone(llm):
    class Local(str):
        pass

    with pytest.raises(RequestError, match="min_tokens") as caught:
        llm.generate("a", replace(SEEDED, min_tokens=1, ignore_eos=False, **form(regex="")))
    assert caught.value.param == "min_tokens"
    with pytest.raises(RequestError, match="plain dicts"):
        llm.generate("a", replace(SEEDED, **form(choice=[Local("yes")])))
    assert llm.stats().worker_restarts == 0


def test_it_sleeps_wakes_and_profiles(llm, expected):
    llm.sleep(2)
    assert llm.is_sleeping()
    with pytest.raises(EngineStoppedError, match="asleep"):
        mixed(llm)
    llm.wake_up()
    llm.start_profile()
    assert mixed(llm) == expected[0]
    assert "total ms" in llm.stop_profile()


@pytest.mark.slow
def test_kill_9_in_mid_reply_changes_no_output_and_loses_no_count(llm, expected, monkeypatch):
    take, before, (old,), steps = loop_process.LoopProcess._take, llm.stats(), loops(), []

    def take_and_kill(process, message):
        if getattr(message, "updates", None):
            steps.append(message)
        if len(steps) < 8 or process._child._process.pid != old.pid:
            take(process, message)
        else:  # What it has sent since is lost too.
            old.kill()

    monkeypatch.setattr(loop_process.LoopProcess, "_take", take_and_kill)
    assert mixed(llm) == expected[0]
    after = llm.stats()
    assert after.worker_restarts == before.worker_restarts + 1
    assert after.prompt_tokens - before.prompt_tokens >= expected[1].prompt_tokens
    assert after.generated_tokens - before.generated_tokens == expected[1].generated_tokens


@pytest.mark.slow
def test_one_that_dies_asleep_is_replaced_only_on_waking(llm, expected):
    llm.sleep(1)
    (old,) = loops()
    old.kill()
    wait_for(lambda: not old.is_running())
    llm.sleep(1)
    assert (llm.is_sleeping(), loops()) == (True, [])
    llm.wake_up()
    assert mixed(llm) == expected[0]


@pytest.mark.slow
def test_a_hung_one_shows_as_a_stall_and_is_replaced(llm, expected, monkeypatch):
    (old,) = loops()
    old.suspend()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(mixed, llm)
        wait_for(lambda: llm.stats().stalled_seconds > 0.2)
        with monkeypatch.context() as patch:
            patch.setattr(loop_process, "_GRACE_SECONDS", -llm._model.config.worker_timeout)
            wait_for(lambda: gone(old))
        assert answer.result() == expected[0]


@pytest.mark.slow
def test_a_request_that_crashes_it_fails_alone_and_changed_files_stop_the_engine(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    write_crashing_plugin(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(recovery, "PAUSES", (0, 0, 0, 0))
    folder, others = shutil.copytree(tiny_llama, tmp_path / "model"), loops()

    async def main(llm):
        calm = await (await llm.submit([3], SEEDED)).result()
        good, bad = await llm.submit([3], SEEDED), await llm.submit(POISON, SEEDED)
        with pytest.raises(EngineError, match=r"again and again.*Segmentation fault"):
            await bad.result()
        assert (await good.result()).outputs == calm.outputs
        assert (await (await llm.submit([3], SEEDED)).result()).outputs == calm.outputs
        assert "The loop's process was killed by signal 11" in caplog.text

        os.utime(folder / "model.safetensors", (0, 0))
        (child,) = set(loops()) - set(others)
        child.kill()
        with pytest.raises(EngineStoppedError, match="has changed"):
            await (await llm.submit([3], SEEDED)).result()

    with tiny(folder, AsyncLLM, loop_mode="process", cpu_threads=1) as llm:
        asyncio.run(asyncio.wait_for(main(llm), 240))


@pytest.mark.slow
def test_copies_in_worker_processes_serve_an_adapter(tiny_llama, tmp_path):
    save_adapter(tiny_llama, tmp_path)
    found, others = [], loops()
    for settings in ({}, {"loop_mode": "process", "data_parallel_size": 2}):
        with tiny(tiny_llama, lora_modules=[f"a={tmp_path}"], **settings) as llm:
            outputs = llm.generate([[3, 4]] * 4, SEEDED, lora_request=["a", None] * 2)
            found.append([output.outputs[0].token_ids for output in outputs])
            family = [p for c in set(loops()) - set(others) for p in (c, *workers(c.pid))]
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]
    assert len(family) == 3
    wait_for(lambda: all(map(gone, family)))


@pytest.mark.slow
def test_the_platform_chooses_for_a_server_alone_and_embeddings_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "loop_mode", "process")
    folder, plugins, found = str(pooling.save_tiny(tmp_path, "BertModel")), load_plugins(), []
    for serving, mode in ((True, "auto"), (False, "auto"), (True, "thread")):
        config = build_config(plugins, {"model": folder, "loop_mode": mode})
        with LLM._from_config(config, serving=serving) as llm:
            found.append(("loop" in llm.notes, [x.outputs for x in llm.embed(["one", "two more"])]))
    assert found == [(own, found[1][1]) for own in (True, False, False)]


@pytest.mark.slow
def test_a_refusal_at_start_up_is_passed_on_and_leaves_no_process(tiny_llama):
    others = loops()
    with pytest.raises(EngineError, match="context is 1,024"):
        tiny(tiny_llama, loop_mode="process", max_model_len=9999)
    assert loops() == others


SCRIPT = """
import sys
from engine import LLM, SamplingParams

llm = LLM(sys.argv[1], skip_tokenizer_init=True, loop_mode="process", cpu_threads=1)
try:
    print("torch" in sys.modules, flush=True)
    while True:
        llm.generate([[1, 2]], SamplingParams(max_tokens=None, ignore_eos=True))
except KeyboardInterrupt:
    llm.generate([[1, 2]])
    print(llm.stats().worker_restarts, llm.stats().running, flush=True)
input()
"""


@pytest.mark.slow
def test_it_outlives_ctrl_c_but_not_its_parent(tiny_llama):
    command = ["env", "--default-signal=INT", sys.executable, "-c", SCRIPT, tiny_llama]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, process_group=0) as script:
        try:
            assert script.stdout.readline() == "False\n"
            os.killpg(script.pid, signal.SIGINT)  # As a terminal sends it.
            assert script.stdout.readline() == "0 0\n"
            (child,) = loops(script.pid)
            child.suspend()  # It cannot notice anything by itself.
        finally:
            script.kill()
    wait_for(lambda: gone(child))


@pytest.mark.slow
def test_a_server_holds_a_model_to_a_tool_and_ends_it_on_ctrl_c(tiny_chat_llama):
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    function = {"name": "pick", "parameters": schema | {"additionalProperties": False}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tool_choice": "required"}
    body |= {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
    with serve(tiny_chat_llama, "--loop-mode=process", "--cpu-threads=1") as server:
        reply = server.http.post("/v1/chat/completions", json=body | {"seed": 0}).json()
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"n": 7}
        assert server.metrics()["engine_steps_total"] > 0
        (child,) = loops(server.process.pid)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        assert gone(child)
        assert "Traceback" not in server.log
