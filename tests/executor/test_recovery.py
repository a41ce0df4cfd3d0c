import asyncio
import gc
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine import AsyncLLM, EngineError, EngineStoppedError, RequestOutputKind, SamplingParams
from engine.executor import WorkerLostError
from engine.executor.remote import RemoteExecutor
from engine.runtime import mailbox
from engine.worker.loader import Loader
from tests.executor.workers import (
    POISON,
    PROMPTS,
    around_plans,
    gone,
    greedy,
    tiny,
    workers,
    write_crashing_plugin,
)
from tests.support.server import serve, wait_for

IN_A_PROCESS = {"distributed_executor_backend": "mp"}


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with tiny(tiny_llama, **IN_A_PROCESS) as llm:
        yield llm


def sixteen(tokens):
    """Prompts and settings. Half are sampled, and some of those penalised."""
    return [
        (
            [5 + i] * (3 + 7 * i),
            SamplingParams(
                temperature=i % 2,
                seed=i,
                repetition_penalty=1.2 if i % 4 == 1 else 1,
                max_tokens=tokens,
                ignore_eos=True,
                output_kind=RequestOutputKind.DELTA,
            ),
        )
        for i in range(16)
    ]


def stream_all(llm, requests):
    def stream(request):
        return [token for delta in llm.stream(*request) for token in delta.outputs[0].token_ids]

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(stream, requests))


def disturb(monkeypatch, action, every, times):
    """Do something to a worker after every so many steps, with a step on its way to it."""
    steps = [0]

    def counted(plan):
        steps[0] += 1
        if steps[0] % every == 0 and steps[0] <= every * times:
            action(steps[0] // every)

    around_plans(monkeypatch, after=counted)


def test_kill_9_under_sixteen_streams_changes_no_token(llm, monkeypatch):
    requests, before = sixteen(80), llm.stats().worker_restarts
    expected = stream_all(llm, requests)
    disturb(monkeypatch, lambda _: workers()[0].kill(), every=40, times=1)
    assert stream_all(llm, requests) == expected
    stats = llm.stats()
    assert (stats.worker_restarts - before, stats.kv_blocks_used) == (1, 0)


def test_a_request_that_loses_workers_again_and_again_fails_alone(llm, monkeypatch):
    expected = greedy(llm)

    def poisoned(plan):
        if str(POISON)[1:-1] in str(plan.token_ids.tolist()):
            raise WorkerLostError("Worker 0 has choked.")

    around_plans(monkeypatch, before=poisoned)
    monkeypatch.setattr(RemoteExecutor, "restart", lambda copy: None)
    with ThreadPoolExecutor(2) as pool:
        good, bad = pool.submit(greedy, llm), pool.submit(greedy, llm, [POISON])
        with pytest.raises(EngineError, match=r"again and again.*choked"):
            bad.result()
        assert good.result() == expected


def test_sleep_pauses_requests_and_waking_finishes_them(tiny_llama):
    params = SamplingParams(
        seed=1, max_tokens=900, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )

    async def main(llm):
        expected = await (await llm.submit([3], params)).result()
        kept, dropped = await llm.submit([3], params), await llm.submit([4], params)
        await anext(kept)
        await llm.sleep(2)
        assert await llm.is_sleeping()
        assert (llm.stats().waiting, llm.stats().kv_blocks_used) == (2, 0)
        with pytest.raises(EngineStoppedError, match="asleep"):
            await llm.submit([3], params)
        dropped.abort()
        assert (await dropped.result()).outputs[0].finish_reason == "abort"
        await llm.wake_up()
        assert not await llm.is_sleeping()
        assert (await kept.result()).outputs[0].token_ids == expected.outputs[0].token_ids

    with tiny(tiny_llama, AsyncLLM) as llm:
        with pytest.raises(EngineError, match="1 or 2"):
            asyncio.run(llm.sleep(3))
        with pytest.raises(EngineError, match="--profile-dir"):
            asyncio.run(llm.start_profile())
        asyncio.run(asyncio.wait_for(main(llm), 60))


@pytest.mark.slow
def test_twenty_kills_in_a_row_lose_and_leak_nothing(llm, monkeypatch):
    def held():
        me = psutil.Process()
        return me.num_fds(), threading.active_count(), len(me.children())

    requests, before = sixteen(150), llm.stats().worker_restarts
    gc.collect()  # Or the descriptors of earlier tests' garbage could hide a leak.
    expected, at_first = stream_all(llm, requests), held()
    shared = set(os.listdir("/dev/shm"))
    disturb(monkeypatch, lambda _: workers()[0].kill(), every=8, times=20)
    assert stream_all(llm, requests) == expected
    assert llm.stats().worker_restarts - before == 20
    # Not equality: what earlier tests left, such as a pool's idle threads, may go meanwhile.
    wait_for(lambda: all(now <= then for now, then in zip(held(), at_first, strict=True)))
    wait_for(lambda: set(os.listdir("/dev/shm")) <= shared)


@pytest.mark.slow
def test_an_idle_or_sleeping_worker_that_dies_is_replaced(llm):
    expected, before = greedy(llm), llm.stats().worker_restarts
    workers()[0].kill()
    wait_for(lambda: llm.stats().worker_restarts == before + 1, 120)
    llm.sleep(1)
    workers()[0].kill()
    llm.wake_up()
    assert greedy(llm) == expected
    assert llm.stats().worker_restarts == before + 2


@pytest.mark.slow
@pytest.mark.parametrize("when", ["in a step", "while it starts"])
def test_closing_does_not_wait_for_a_hung_worker(tiny_llama, monkeypatch, when):
    monkeypatch.setattr(mailbox, "_CLOSE_TIMEOUT", 20)
    others = workers()
    with ThreadPoolExecutor(1) as pool, tiny(tiny_llama, **IN_A_PROCESS) as llm:
        (worker,) = set(workers()) - set(others)
        if when == "while it starts":
            worker.kill()
            wait_for(lambda: set(workers()) - {worker, *others})
            (worker,) = set(workers()) - set(others)
        worker.suspend()
        answer = pool.submit(greedy, llm)
        wait_for(lambda: (stats := llm.stats()).waiting + stats.running)
        llm.close()
        assert gone(worker)
        assert isinstance(answer.exception(), EngineStoppedError)


@pytest.mark.parametrize("level", [1, 2])
def test_an_engine_that_cannot_wake_sleeps_on(tiny_llama, monkeypatch, level):
    def no_room(*arguments):
        raise RuntimeError("out of memory")

    with tiny(tiny_llama) as llm:
        expected = greedy(llm, tokens=3)
        llm.sleep(level)
        with monkeypatch.context() as patch:
            patch.setattr(Loader, "runners", no_room)
            with pytest.raises(EngineError, match="sleeps on: out of memory"):
                llm.wake_up()
        assert llm.is_sleeping()
        llm.wake_up()
        assert greedy(llm, tokens=3) == expected


@pytest.mark.slow
def test_a_hung_rank_is_replaced_with_its_peer(tiny_llama, monkeypatch):
    others = workers()
    with tiny(tiny_llama, tensor_parallel_size=2, worker_timeout=4) as llm:
        expected, old = greedy(llm), [each for each in workers() if each not in others]
        disturb(monkeypatch, lambda _: old[1].suspend(), every=10, times=1)
        assert greedy(llm) == expected
        assert llm.stats().worker_restarts == 1
        assert all(map(gone, old))


@pytest.mark.slow
def test_a_server_outlives_a_poison_request_and_says_503_when_workers_cannot_return(
    tiny_chat_llama, tmp_path
):
    model = shutil.copytree(tiny_chat_llama, tmp_path / "model")
    write_crashing_plugin(tmp_path)
    flags = "--distributed-executor-backend", "mp", "--served-model-name", "m"
    flags += "--speculative-config", '{"method": "none"}'  # The replies must outlast the crashes.
    with serve(model, *flags, env={"PYTHONPATH": str(tmp_path)}) as server:

        def post(prompt, **more):
            body = {"model": "m", "prompt": prompt, "max_tokens": 600, "ignore_eos": True}
            return server.http.post("/v1/completions", json=body | {"temperature": 0} | more)

        def text(prompt):
            lines = post(prompt, stream=True).text.splitlines()
            chunks = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
            return "".join(chunk["choices"][0]["text"] for chunk in chunks)

        with ThreadPoolExecutor(4) as pool:
            expected = list(pool.map(text, PROMPTS))
            texts = pool.map(text, PROMPTS)
            wait_for(lambda: not server.is_idle())
            failed = post(POISON)
            assert list(texts) == expected
        assert failed.status_code == 500
        assert "Segmentation fault" in failed.json()["error"]["message"]
        assert post([3], max_tokens=2).status_code == 200
        assert server.http.get("/health").status_code == 200

        (model / "config.json").unlink()
        workers(server.process.pid)[0].kill()
        assert post([3]).status_code == 503
        assert server.http.get("/health").status_code == 503
        assert "has no config.json" in server.log
        wait_for(lambda: not workers(server.process.pid))
