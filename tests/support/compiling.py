"""Starting compiled engines, and reading what they say of themselves."""

import re

import numpy as np
import torch

from engine import SamplingParams
from engine.graph.compile.model_part import ModelPart
from engine.graph.compile.part_compiler import PartCompiler
from engine.plugin import Config, Limits
from tests.support.families import tiny_llm

BUDGET = 24


def start(model, **settings):
    usual = {"platform": "acme", "compile": True, "max_num_batched_tokens": BUDGET}
    return tiny_llm(model, **usual | {"max_model_len": 96} | settings)


def counters(note):
    """Those of the start-up line "compile"."""
    return {name.strip(): int(n) for name, n in re.findall(r"([a-z_ ]+) (\d+)(?=[,;]|$)", note)}


def greedy(llm, batches=((1,), (2,), (BUDGET,), (BUDGET + 9, 3, 7)), new=4):
    """For each batch of prompts of these lengths, the tokens and their logprobs."""
    random, tokens, logprobs = np.random.default_rng(0), [], []
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, logprobs=0)
    for lengths in batches:
        prompts = [{"prompt_token_ids": random.integers(3, 300, n).tolist()} for n in lengths]
        for output in llm.generate(prompts, params):
            [choice] = output.outputs
            tokens += choice.token_ids
            logprobs += [
                each[t].logprob for each, t in zip(choice.logprobs, choice.token_ids, strict=True)
            ]
    return tokens, logprobs


def assert_same(found, expected):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], rtol=0, atol=2e-4)


def assert_like_eager(model, *, batches=None, **settings):
    """Returns the compiled engine's notes."""
    run = (lambda llm: greedy(llm, batches)) if batches else greedy
    with start(model, **settings | {"compile": False, "enforce_eager": True}) as eager:
        expected = run(eager)
    with start(model, **settings) as compiled:
        assert_same(run(compiled), expected)
        return compiled.notes


def compile_function(device, model, ops=None, *, inputs=None, recordable=True, config=None):
    """Compile `model(ops, **inputs)` with no engine around it. Returns it, and the counters."""
    limits = Limits(BUDGET, 4, 4, 96)
    compiler = PartCompiler(config or Config("model"), device, limits)
    ops, inputs = ops or device.ops("float32"), inputs or {"x": torch.ones(2, 8)}
    part = ModelPart("backbone", 0, model, recordable, ops, inputs, [], limits)
    compiled = compiler.compile(part)
    return compiled and compiled.model, counters(compiler.describe())
