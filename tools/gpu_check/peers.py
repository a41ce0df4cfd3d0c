"""Other engines, on the same shapes and requests."""

import os
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from tools.gpu_check.workloads import Request, Workloads


def time_transformers(
    emit: Callable[[dict[str, Any]], None],
    folder: str,
    device: torch.device,
    dtype: str,
    loads: Workloads,
) -> None:
    """The decode batch through `generate`, with its default attention and cache."""
    from transformers import AutoConfig, AutoModelForCausalLM

    build: Any = AutoModelForCausalLM.from_config
    config = AutoConfig.from_pretrained(folder, eos_token_id=None, pad_token_id=0)
    with device:
        model = build(config, dtype=getattr(torch, dtype)).eval()
        ids = torch.tensor([request.prompt for request in loads.decodes()["batch_decode"]])

    def run(tokens: int) -> float:
        start, mask = time.perf_counter(), torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)
        return float(output[:, loads.prompt :].cpu().numel() / (time.perf_counter() - start))

    run(4)
    emit({"batch_tokens_per_second": run(loads.output)})


class Vllm:
    """With its own defaults, but like ours without a tokenizer or a prefix cache."""

    def __init__(self, folder: str, dtype: str) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        self._vllm = import_module("vllm")
        self._llm = self._vllm.LLM(
            folder,
            dtype=dtype,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
        )
        self._counts: dict[str, int] = {}
        self._added = 0

    def add(self, request: Request) -> None:
        self._added += 1
        params = self._vllm.SamplingParams(
            max_tokens=request.output_tokens,
            ignore_eos=True,
            detokenize=False,
            **{"temperature": 0.0} | request.sampling,
        )
        name, prompt = str(self._added), {"prompt_token_ids": request.prompt}
        self._llm.llm_engine.add_request(name, prompt, params)
        self._counts[name] = 0

    def step(self) -> list[int]:
        for output in self._llm.llm_engine.step():
            self._counts[output.request_id] = len(output.outputs[0].token_ids)
        return list(self._counts.values())

    def clear(self) -> None:
        self._counts = {}
