"""Parallelism and recovery with other features."""

import itertools

import numpy as np
import pytest

from engine import LLM, EngineError, SamplingParams, StructuredOutputsParams
from engine.executor import WorkerLostError
from engine.executor.remote import RemoteExecutor
from engine_cpu.device import CpuDevice
from tests.executor.workers import PROMPTS, around_plans, greedy, tiny
from tests.support import images, pooling
from tests.support.adapters import save_adapter
from tests.support.families import assert_parity, save_tiny
from tests.support.models import save_tiny_llama


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tensor", "pipeline", "decode_context"])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "granitemoehybrid"])
def test_windows_experts_and_states_agree_with_transformers(in_threads, tmp_path, family, way):
    # A page grows with a state and with the workers, and must fit in the shared prefix.
    small = {"mamba_d_state": 4} if family == "granitemoehybrid" else {}
    assert_parity(save_tiny(family, tmp_path, **small), **{f"{way}_parallel_size": 2})


@pytest.mark.parametrize("way", ["tensor", "pipeline"])
def test_a_device_that_runs_ahead_gives_the_same_tokens(in_threads, tiny_llama, monkeypatch, way):
    with tiny(tiny_llama) as llm:
        expected = greedy(llm)
    monkeypatch.setattr(CpuDevice, "asynchronous", True)
    with tiny(tiny_llama, speculative_config=None, **{f"{way}_parallel_size": 2}) as llm:
        assert llm._model.capacity.steps_in_flight == 2
        assert greedy(llm) == expected
        llm.sleep()
        llm.wake_up()
        assert greedy(llm) == expected


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tensor", "pipeline", "decode_context"])
@pytest.mark.usefixtures("untimed_guesses")
def test_a_draft_model_is_divided_too(in_threads, tiny_llama, way):
    with tiny(tiny_llama) as llm:
        expected = greedy(llm)
    settings = {"speculative_config": {"model": str(tiny_llama)}, f"{way}_parallel_size": 2}
    with tiny(tiny_llama, **settings) as llm:
        assert [greedy(llm, [prompt])[0] for prompt in PROMPTS] == expected
        assert llm.stats().accepted_tokens > llm.stats().draft_tokens / 2 > 0


@pytest.mark.slow
def test_shares_are_quantised_as_the_whole_is(in_threads, tmp_path):
    model = save_tiny_llama(tmp_path, hidden_size=192)  # Heads of one quantisation group.
    params, found = SamplingParams(max_tokens=1, prompt_logprobs=0), []
    for settings in (
        {},
        {"quantization": "int8"},
        {"quantization": "int8", "tensor_parallel_size": 2},
    ):
        with tiny(model, **settings) as llm:
            (output,) = llm.generate([PROMPTS[3]], params)
        found.append(
            np.array([e.logprob for at in output.prompt_logprobs[1:] for e in at.values()])
        )
    exact, whole, divided = found
    assert abs(divided - exact).mean() < 1.5 * abs(whole - exact).mean()


def lose_workers(monkeypatch, *steps):
    """Lose them as the plans of these numbers are sent."""
    numbers = itertools.count(1)

    def counted(plan):
        if next(numbers) in steps:
            raise WorkerLostError("Worker 0 has choked.")

    around_plans(monkeypatch, before=counted)


def scores(positions):
    return [entry.logprob for at in positions or () if at for entry in at.values()]


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["pipeline", "draft", "offload"])
def test_recovery_keeps_grammars_logprobs_and_adapters(
    in_threads, tiny_chat_llama, tmp_path, monkeypatch, feature
):
    save_adapter(tiny_chat_llama, tmp_path)
    settings = {
        "pipeline": {"pipeline_parallel_size": 2},
        "draft": {"speculative_config": {"model": str(tiny_chat_llama)}},
        "offload": {"swap_space": 0.01, "kv_cache_memory_bytes": 2**18},
    }[feature] | {"lora_modules": [f"a={tmp_path}"], "max_num_batched_tokens": 64}
    common = {"max_tokens": 30, "seed": 1, "ignore_eos": True}
    params = [
        SamplingParams(**common, logprobs=1, presence_penalty=1),
        SamplingParams(
            max_tokens=30, seed=1, structured_outputs=StructuredOutputsParams(regex="[a-z]{400}")
        ),
        SamplingParams(**common, n=2),
        SamplingParams(**common, prompt_logprobs=1),
    ]

    def run(llm):
        results = llm.generate(PROMPTS, params, lora_request=["a", None, "a", None])
        choices = [choice for result in results for choice in result.outputs]
        logprobs = scores(results[3].prompt_logprobs) + scores(choices[0].logprobs)
        return [choice.token_ids for choice in choices], logprobs

    with LLM(
        tiny_chat_llama, dtype="float32", distributed_executor_backend="mp", **settings
    ) as llm:
        tokens, logprobs = run(llm)
        lose_workers(monkeypatch, 4, 9, 25)
        assert run(llm) == (tokens, pytest.approx(logprobs, abs=1e-4))
        assert llm.stats().worker_restarts == 3
        assert feature != "offload" or llm.stats().saved_blocks


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tensor", "pipeline"])
def test_recovery_encodes_images_again(in_threads, tmp_path, monkeypatch, way):
    folder = images.save_tiny_vlm(tmp_path, "gemma3")
    chat = images.question(images.noise(70, 41), "What is this?")
    _, expected, _ = images.Reference(folder).answer(chat, 8)
    with LLM(folder, dtype="float32", **{f"{way}_parallel_size": 2}) as llm:
        lose_workers(monkeypatch, 4)
        (result,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=8))
        assert (result.outputs[0].token_ids, llm.stats().worker_restarts) == (expected, 1)


@pytest.mark.slow
def test_recovery_keeps_embeddings(in_threads, tmp_path, monkeypatch):
    folder, texts = pooling.save_tiny(tmp_path, "BertModel"), ["one", "two words", "and three more"]
    with LLM(folder, distributed_executor_backend="mp", max_num_seqs=2) as llm:
        lose_workers(monkeypatch, 2)
        disturbed, calm = (pooling.embeddings(llm.embed(texts)) for _ in range(2))
        assert llm.stats().worker_restarts == 1
    assert np.allclose(disturbed, calm, atol=1e-5)


def test_a_copy_that_is_lost_does_not_part_ways_with_the_other(
    in_threads, tiny_llama, tmp_path, monkeypatch
):
    send, fatal, heard = RemoteExecutor._send, ["start_profile", "sleep"], []

    def flaky(copy, message):
        if isinstance(message, tuple):
            if copy._ranks[0] and message[0] in fatal:
                fatal.remove(message[0])
                raise WorkerLostError("Worker 1 has choked.")
            heard.append((copy._ranks[0], message[0]))
        send(copy, message)

    monkeypatch.setattr(RemoteExecutor, "_send", flaky)
    with tiny(tiny_llama, data_parallel_size=2, profile_dir=tmp_path) as llm:
        expected = greedy(llm, tokens=3)
        with pytest.raises(EngineError, match="choked"):
            llm.start_profile()
        assert (0, "stop_profile") in heard
        llm.sleep()
        with pytest.raises(EngineError, match="asleep"):
            greedy(llm)
        llm.wake_up()
        llm.start_profile()
        assert "rank 1: no steps" in llm.stop_profile()
        assert greedy(llm, tokens=3) == expected
