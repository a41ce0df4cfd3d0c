"""Continue several prompts in one batch, with no server."""

from engine import LLM, SamplingParams

prompts = ["The capital of France is", "def fibonacci(n):", "Water boils at"]
params = SamplingParams(temperature=0, max_tokens=16)

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        print(f"{prompt!r} -> {output.outputs[0].text!r}")  # ... Paris ...
