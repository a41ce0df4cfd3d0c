"""Stream several chats at once. The engine batches them, so their pieces arrive interleaved."""

import asyncio
import sys

from engine import AsyncLLM, RequestOutputKind, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = SamplingParams(temperature=0, max_tokens=16, output_kind=RequestOutputKind.DELTA)


async def ask_capital(llm: AsyncLLM, country: str) -> None:
    prompt = llm.chat_prompt([{"role": "user", "content": f"What is the capital of {country}?"}])
    async for delta in llm.generate(prompt, PARAMS):
        print(f"{country}: {delta.outputs[0].text!r}")  # ... Tokyo ...


async def main() -> None:
    async with AsyncLLM(MODEL) as llm:
        await asyncio.gather(*(ask_capital(llm, country) for country in ("France", "Japan")))


asyncio.run(main())
