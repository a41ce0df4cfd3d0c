"""Answers about images against transformers', in float32."""

import asyncio
from unittest import mock

import pytest
from numpy.testing import assert_allclose

from engine import LLM, AsyncLLM, EngineError, RequestError, SamplingParams
from engine.api import async_llm
from engine.worker import images
from tests.support.images import IMAGE_TOKEN_ID, Reference, drawing, noise, question, save_tiny_vlm
from tests.support.models import SMOLVLM, real_folder

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
CHATS = [
    question(noise(70, 41), "What is this?"),
    question("Compare these three", noise(20, 90, 1), noise(33, 33, 2), "and", noise(70, 41)),
    question("No image here."),
]


@pytest.fixture(scope="module", params=["idefics3", "gemma3"])
def folder(request, tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp(request.param), request.param)


def assert_same(output, expected):
    prompt, reply, logprobs = expected
    [choice] = output.outputs
    assert (output.prompt_token_ids, choice.token_ids) == (prompt, reply)
    ours = [table[token].logprob for table, token in zip(choice.logprobs, reply, strict=True)]
    assert_allclose(ours, logprobs, atol=1e-3)


def test_answers_match_whole_in_chunks_and_from_the_cache(folder):
    reference = Reference(folder)
    expected = [reference.answer(chat, GREEDY.max_tokens) for chat in CHATS]
    for tokens in (1024, 21):  # A tile is 16, so steps of 21 would cut most of them.
        with LLM(folder, dtype="float32", max_num_batched_tokens=tokens) as llm:
            for _ in range(2):
                outputs = llm.chat(CHATS, GREEDY)
                for output, each in zip(outputs, expected, strict=True):
                    assert_same(output, each)
            assert outputs[1].num_cached_tokens >= 32


def test_caches_go_by_an_images_content(folder):
    def ask(text, image, **more):
        prompt = llm.chat_prompt(question(text, {"url": image, "detail": "low"}, "Well? " * 20))
        return llm.generate(prompt | more, GREEDY)[0]

    spy = mock.patch.object(
        images.ImageEncoder, "encode", autospec=True, side_effect=images.ImageEncoder.encode
    )
    with spy as encode, mock.patch.object(images, "_CACHE_BYTES", 0), LLM(folder) as llm:
        first, other = ask("", noise(9, 9)), ask("", noise(9, 9, 1))
        assert first.prompt_token_ids == other.prompt_token_ids
        assert other.num_cached_tokens == 0
        assert first.outputs[0].logprobs != other.outputs[0].logprobs
        moved = ask("After other words", noise(9, 9))
        assert (moved.num_cached_tokens, encode.call_count) == (0, 2)
        ask("", noise(9, 9), cache_salt="apart")  # The cache holds two, so `other` goes.
        ask("Once more", noise(9, 9))
        assert encode.call_count == 3
        ask("Once more", noise(9, 9, 1))
        assert encode.call_count == 4
        salted = ask("", noise(9, 9), cache_salt="again")
        assert salted.outputs[0].token_ids == first.outputs[0].token_ids

        texts = ("<image> <fake_token_around_image> <ima", "ge>")
        typed = llm.chat(question(*texts, noise(9, 9)), GREEDY)[0]
        plain = llm.chat(question(noise(9, 9)), GREEDY)[0]
        counts = [each.prompt_token_ids.count(IMAGE_TOKEN_ID) for each in (typed, plain)]
        assert counts[0] == counts[1] > 0
        with pytest.raises(RequestError, match="1 images but 0 of <"):
            llm.generate({"prompt": "Where?", "multi_modal_data": {"image": noise(9, 9)}})
        with pytest.raises(RequestError, match="9 images and the limit is 8"):
            llm.chat(question(*[b"never read"] * 9))


def test_choices_scores_and_guesses_survive_preemption(folder):
    def ask(**settings):
        params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, n=2)
        params.prompt_logprobs = 0
        chats = [question("a b " * 6, {"url": noise(9, 9, i), "detail": "low"}) for i in range(3)]
        with LLM(folder, dtype="float32", max_model_len=128, **settings) as llm:
            outputs = llm.chat(chats, params)
            tables = [table for output in outputs for table in output.prompt_logprobs[1:]]
            scores = [each.logprob for table in tables for each in table.values()]
            tokens = [choice.token_ids for output in outputs for choice in output.outputs]
            return tokens, scores, llm.stats().preemptions

    tokens, scores, _ = ask(kv_cache_memory_bytes="1M")
    guesses = {"method": "ngram", "num_speculative_tokens": 3}
    tight = ask(kv_cache_memory_bytes=75_000, max_num_batched_tokens=21, speculative_config=guesses)
    assert tight[0] == tokens
    assert tokens[0] == tokens[1] != tokens[2]
    assert_allclose(tight[1], scores, atol=1e-3)
    assert tight[2] > 0


@pytest.mark.parametrize("folder", ["gemma3"], indirect=True)
def test_steps_too_small_for_an_image_that_attends_both_ways_are_refused(folder):
    with pytest.raises(EngineError, match="16 tokens in one step"):
        LLM(folder, max_num_batched_tokens=15)


@pytest.mark.parametrize("folder", ["idefics3"], indirect=True)
def test_images_wait_while_others_hold_too_many_tiles(folder, monkeypatch):
    async def main():
        async with AsyncLLM(folder) as llm:
            prompt = llm.chat_prompt(CHATS[0])
            first = await llm.submit(prompt, SamplingParams(max_tokens=100, ignore_eos=True))
            second = await llm.submit(prompt, GREEDY)
            assert llm.stats().finished["length"] >= 1
            assert (await first.result()).finished == (await second.result()).finished is True

    monkeypatch.setattr(async_llm, "_MAX_TILE_BYTES", 1)
    asyncio.run(main())


@pytest.mark.slow
def test_smolvlm_answers_as_transformers_does():
    reference = Reference(real_folder(SMOLVLM))
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0)
    cases = [
        (drawing("circle", "red"), "What colour is the shape?", "low", "red"),
        (drawing("square", "blue"), "What shape is this?", "low", "square"),
        (drawing("circle", "green", (800, 190)), "What colour is the shape?", "high", "green"),
    ]
    with LLM(SMOLVLM, dtype="float32") as llm:
        for image, text, detail, word in cases:
            [output] = llm.chat(question({"url": image, "detail": detail}, text), params)
            split = detail == "high"
            assert_same(
                output, reference.answer(question(image, text), 12, do_image_splitting=split)
            )
            assert word in output.outputs[0].text.lower()
