import asyncio

import pytest

from engine import AsyncLLM, EngineStoppedError, SamplingParams
from engine.outputs.request import Choice
from tests.executor.workers import tiny


def test_a_failure_over_a_requests_last_token_ends_it_and_does_not_hang(tiny_llama, monkeypatch):
    def fail(choice):
        raise ZeroDivisionError

    async def ask(llm):
        await (await llm.submit([3], SamplingParams(max_tokens=1))).result()

    monkeypatch.setattr(Choice, "detokenize", fail)
    with tiny(tiny_llama, AsyncLLM) as llm, pytest.raises(EngineStoppedError, match="ZeroDivision"):
        asyncio.run(asyncio.wait_for(ask(llm), 10))
