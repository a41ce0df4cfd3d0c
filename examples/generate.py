"""Continue several prompts in one batch, with no server."""

import sys

from engine import LLM, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

prompts = ["The capital of France is", "def fibonacci(n):", "Water boils at"]
params = SamplingParams(temperature=0, max_tokens=16)

with LLM(MODEL) as llm:
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        print(f"{prompt!r} -> {output.outputs[0].text!r}")  # ... Paris ...
