"""The names that `engine` gives, and what a script written for vLLM does with them."""

import asyncio
from importlib import metadata

import pytest

import engine
from engine import LLM, AsyncLLM, EngineError, EngineStoppedError, RequestError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny_chat_llama):
    with LLM(model=tiny_chat_llama, max_model_len=128) as llm:
        yield llm


def test_the_package_lists_its_names_and_no_others():
    assert dir(engine) == sorted(engine.__all__)
    assert all(hasattr(engine, name) for name in dir(engine))
    assert engine.__version__ == metadata.version("engine")
    assert not hasattr(engine, "lark_json")


def test_the_tokenizer_equals_transformers_or_says_what_to_use(llm, hf_tokenizer):
    ours, text, words = llm.get_tokenizer(), "é 12<|im_end|>", ["<|im_start|>", "Ġso"]
    ids = hf_tokenizer.encode(text)
    assert ours.encode(text) == ids
    assert ours.eos_token_id == hf_tokenizer.eos_token_id
    for given in (words, words[0]):
        assert ours.convert_tokens_to_ids(given) == hf_tokenizer.convert_tokens_to_ids(given)
    for given in (ids, ids[-1]):
        for skip in (False, True):
            expected = hf_tokenizer.decode(given, skip_special_tokens=skip)
            assert ours.decode(given, skip_special_tokens=skip) == expected
    with pytest.raises(AttributeError, match=r"llm\.chat_prompt"):
        ours.apply_chat_template(QUESTION)


def test_chat_takes_one_conversation_or_several_and_the_templates_options(llm):
    prompt = llm.chat_prompt(QUESTION, add_generation_prompt=False)["prompt"]
    assert prompt != llm.chat_prompt(QUESTION)["prompt"]
    for given, count in ((QUESTION, 1), ([QUESTION] * 2, 2), ((tuple(QUESTION),) * 2, 2)):
        outputs = llm.chat(messages=given, sampling_params=GREEDY, add_generation_prompt=False)
        assert [output.prompt for output in outputs] == [prompt] * count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lora_request": object()}, "name of an adapter"),
        ({"lora_request": [None]}, "2 prompts but 1 adapters"),
        ({"sampling_params": [GREEDY]}, "2 prompts but 1 SamplingParams"),
        ({"sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
    ],
)
def test_an_argument_of_the_wrong_shape_is_named(llm, arguments, message):
    with pytest.raises(RequestError, match=message) as caught:
        llm.generate(prompts=["a", "b"], **arguments)
    assert caught.value.param == min(arguments)


@pytest.mark.parametrize("prompt", [QUESTION, ["a", "b"]])
def test_stream_says_that_it_takes_one_prompt(llm, prompt):
    with pytest.raises(RequestError, match=r"one text.*chat_prompt"):
        llm.stream(prompt)


def test_an_async_engine_sleeps_wakes_and_profiles_by_await(tiny_llama, tmp_path):
    async def main():
        async with AsyncLLM(tiny_llama, skip_tokenizer_init=True, profile_dir=tmp_path) as llm:
            with pytest.raises(EngineError, match="skip_tokenizer_init"):
                llm.get_tokenizer()
            await llm.sleep(level=2)
            assert await llm.is_sleeping()
            with pytest.raises(EngineStoppedError, match="asleep"):
                await llm.submit([5], GREEDY)
            await llm.wake_up()
            await llm.start_profile()
            assert (await (await llm.submit([5], GREEDY)).result()).finished
            assert "total ms" in await llm.stop_profile()

    asyncio.run(main())
