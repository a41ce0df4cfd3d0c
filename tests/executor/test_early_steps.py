"""Steps that start before their edits and masks are known, through executors and wrappers."""

import itertools

import pytest

from engine import SamplingParams, StructuredOutputsParams
from engine.executor import WorkerLostError
from engine.executor.remote import RemoteExecutor
from engine.grammar import masks
from engine.plugin import WorkerWrapper
from engine.worker.worker import ModelWorker
from engine_cpu.device import CpuDevice
from engine_cpu.worker import CpuWorker
from tests.executor.workers import tiny

TOKENS = 24
COMMON = {"max_tokens": TOKENS, "seed": 1}
PARAMS = [
    SamplingParams(**COMMON, ignore_eos=True),
    SamplingParams(**COMMON, ignore_eos=True, repetition_penalty=1.4, presence_penalty=0.6),
    SamplingParams(**COMMON, structured_outputs=StructuredOutputsParams(regex="[a-z]{400}")),
]


def run(llm):
    results = llm.generate([[3, 4, 5], [7, 8], [9]], PARAMS)
    return [result.outputs[0].token_ids for result in results]


@pytest.fixture(scope="module")
def expected(tiny_chat_llama):
    with tiny(tiny_chat_llama, skip_tokenizer_init=False) as llm:
        return run(llm)


@pytest.fixture
def early(expected, monkeypatch):
    """The CPU passes for an asynchronous device. The list gains each plan that starts early."""
    plans, submit_early = [], ModelWorker.submit_early
    monkeypatch.setattr(CpuDevice, "asynchronous", True)
    monkeypatch.setattr(masks, "_PATIENCE_SECONDS", 10)  # The machine may be busy.
    monkeypatch.setattr(
        ModelWorker,
        "submit_early",
        lambda self, plan: plans.append(plan) or submit_early(self, plan),
    )
    return plans


@pytest.fixture
def passed_on(monkeypatch):
    monkeypatch.setattr(
        CpuWorker, "submit_early", lambda self, plan: WorkerWrapper.submit_early(self, plan)
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_step_gives_every_request_a_token(
    in_threads, tiny_chat_llama, expected, early, passed_on, ranks
):
    with tiny(tiny_chat_llama, skip_tokenizer_init=False, tensor_parallel_size=ranks) as llm:
        assert run(llm) == expected
        assert (llm.stats().steps, len(early)) == (TOKENS, ranks * (TOKENS - 1))


def test_a_wrapper_of_submit_alone_sees_whole_plans(tiny_chat_llama, expected, early, caplog):
    with tiny(tiny_chat_llama, skip_tokenizer_init=False) as llm:
        assert run(llm) == expected
        assert (llm.stats().steps, early) == (TOKENS, [])
    assert caplog.text.count("CpuWorker overrides `submit` alone") == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["submit_early", "submit"])
def test_workers_may_be_lost_at_either_half_of_a_step(
    in_threads, tiny_chat_llama, expected, early, passed_on, monkeypatch, method
):
    send, numbers = getattr(RemoteExecutor, method), itertools.count()

    def choke(copy, plan):
        if next(numbers) == 9:
            raise WorkerLostError("Worker 0 has choked.")
        return send(copy, plan)

    monkeypatch.setattr(RemoteExecutor, method, choke)
    settings = {"skip_tokenizer_init": False, "distributed_executor_backend": "mp"}
    with tiny(tiny_chat_llama, **settings) as llm:
        assert run(llm) == expected
        assert llm.stats().worker_restarts == 1


@pytest.mark.parametrize("backend", ["uni", pytest.param("mp", marks=pytest.mark.slow)])
def test_sleep_may_come_between_the_halves(
    in_threads, tiny_chat_llama, expected, early, passed_on, monkeypatch, backend
):
    settings = {"skip_tokenizer_init": False, "distributed_executor_backend": backend}
    with tiny(tiny_chat_llama, **settings) as llm:
        engine = llm._model.client._loop
        step, naps = engine.scheduler.step, []

        def nap_once():
            if engine.scheduler.counts.steps == 5 and not naps:
                naps.append(engine.scheduler._steps[0].partial_plan)
                engine._sleep(1)
                engine._wake()
            return step()

        monkeypatch.setattr(engine.scheduler, "step", nap_once)
        assert run(llm) == expected
        assert naps[0] is not None
