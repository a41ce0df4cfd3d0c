"""Stream several chats at once. The engine batches them, so their pieces arrive interleaved."""

import asyncio

from engine import AsyncLLM, RequestOutputKind, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=16, output_kind=RequestOutputKind.DELTA)


async def ask_capital(llm: AsyncLLM, country: str) -> None:
    prompt = llm.chat_prompt([{"role": "user", "content": f"What is the capital of {country}?"}])
    async for delta in llm.generate(prompt, PARAMS):
        print(f"{country}: {delta.outputs[0].text!r}")  # ... Tokyo ...


async def main() -> None:
    async with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        await asyncio.gather(*(ask_capital(llm, country) for country in ("France", "Japan")))


asyncio.run(main())
