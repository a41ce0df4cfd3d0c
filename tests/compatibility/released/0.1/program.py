"""A program as a user could write it for 0.1. Its model has random weights, and a token a byte."""

import asyncio
from pathlib import Path

from engine import (
    LLM,
    AsyncLLM,
    EngineError,
    EngineStoppedError,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

MODEL = Path(__file__).with_name("model")
SETTINGS = {"load_format": "dummy", "platform": "cpu", "kv_cache_memory_bytes": "4M"}
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2)


def refusal(action):
    try:
        action()
    except EngineError as error:
        return error
    raise AssertionError("It was not refused.")


with LLM(MODEL, max_model_len=128, dtype="float32", **SETTINGS) as llm:
    assert (llm.task, llm.max_model_len) == ("generate", 128)
    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode("Hello", add_special_tokens=False)
    assert tokenizer.decode(ids) == "Hello"

    first, second = llm.generate(["Hello", {"prompt_token_ids": ids}], GREEDY)
    reply = first.outputs[0]
    assert (first.finished, first.prompt, first.prompt_token_ids) == (True, "Hello", ids)
    assert (reply.index, reply.finish_reason, len(reply.token_ids)) == (0, "length", 6)
    assert reply.token_ids == second.outputs[0].token_ids
    best = [each[token] for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]
    assert all(each.rank == 1 for each in best)
    assert abs(sum(each.logprob for each in best) - reply.cumulative_logprob) < 1e-4
    assert "".join(part.outputs[0].text for part in llm.stream("Hello", GREEDY)) == reply.text

    choice = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(n=2, seed=1, temperature=0.8, top_p=0.9, structured_outputs=choice)
    [answer] = llm.chat([{"role": "user", "content": "Is it?"}], params, use_tqdm=False)
    assert len(answer.outputs) == 2
    assert {each.text for each in answer.outputs} <= {"yes", "no"}

    assert refusal(lambda: SamplingParams(temperature=-1)).param == "temperature"
    assert isinstance(refusal(lambda: llm.generate("x" * 500)), RequestError)
    llm.sleep(level=1)
    assert llm.is_sleeping()
    llm.wake_up()
    assert llm.generate("Hello", GREEDY)[0].outputs[0].token_ids == reply.token_ids
    assert llm.stats().generated_tokens >= 24
assert isinstance(refusal(lambda: llm.generate("Hello")), EngineStoppedError)


async def main():
    params = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    async with AsyncLLM(MODEL, max_model_len=128, dtype="float32", **SETTINGS) as llm:
        parts = [part async for part in llm.generate("Hello", params, "mine")]
        assert parts[-1].finished
        assert parts[-1].request_id == "mine"
        assert [token for part in parts for token in part.outputs[0].token_ids] == reply.token_ids
        with await llm.submit("Hello", GREEDY) as stream:
            assert (await stream.result()).outputs[0].text == reply.text
        assert not await llm.is_sleeping()


asyncio.run(main())
