"""Real models give what transformers gives."""

from functools import cache

import numpy as np
import pytest
import torch

from engine import LLM, SamplingParams
from tests.support.models import (
    DISTILGPT2,
    GPT2,
    MEDIUM,
    SMALL,
    load_reference,
    real_folder,
    reference_logprobs,
)
from tests.support.texts import PROMPTS, code, english

slow = pytest.mark.slow
MODELS = [DISTILGPT2, *(pytest.param(model, marks=slow) for model in (GPT2, SMALL, MEDIUM))]


@pytest.fixture(scope="module")
def reference():
    load = cache(load_reference)
    yield load
    load.cache_clear()


@pytest.fixture(scope="module")
def exact(reference):
    """transformers' float32 scores, [passages, tokens]. Each passage is run once for all tests."""
    score = cache(lambda model, ids: their_scores(reference(model), [ids]))
    return lambda model, prompts: np.array([score(model, tuple(ids)) for ids in prompts])


def passages(llm, count, length=384):
    """`count` of English and as many of code."""
    texts = [llm.get_tokenizer().encode(text) for text in (english(), code())]
    assert all(len(ids) >= count * length for ids in texts)
    return [ids[i * length : (i + 1) * length] for ids in texts for i in range(count)]


def our_scores(llm, prompts):
    outputs = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    tables = [table for output in outputs for table in output.prompt_logprobs[1:]]
    return np.array([entry.logprob for table in tables for entry in table.values()])


def their_scores(model, prompts):
    rows = [reference_logprobs(model, ids)[np.arange(len(ids) - 1), ids[1:]] for ids in prompts]
    return np.concatenate(rows)


@pytest.mark.parametrize("model", MODELS)
def test_float32_greedy_tokens_and_logprobs_equal_transformers(reference, model):
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True, logprobs=5)
    with LLM(real_folder(model), dtype="float32") as llm:
        outputs = llm.generate(PROMPTS, params)
    for output in outputs:
        prompt, [reply] = output.prompt_token_ids, output.outputs
        # If each token is transformers' choice after the ones before it, the replies are equal.
        expected = reference_logprobs(reference(model), prompt + reply.token_ids)
        expected = expected[len(prompt) - 1 : -1]
        assert len(reply.token_ids) == 64
        assert reply.token_ids == expected.argmax(axis=1).tolist()
        for table, row in zip(reply.logprobs, expected, strict=True):
            found = [entry.logprob for entry in table.values()]
            assert found == pytest.approx(row[list(table)], abs=1e-3)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_bfloat16_is_no_further_from_float32_than_transformers_own(exact, model):
    with LLM(real_folder(model), dtype="bfloat16") as llm:
        whole = passages(llm, 1)
        prompts = [ids[:256] for ids in whole]
        ours = our_scores(llm, prompts)
    truth = exact(model, whole)[:, :255].ravel()
    theirs = their_scores(load_reference(model, torch.bfloat16), prompts)
    print(f"ours {np.abs(ours - truth).mean():.4f}, theirs {np.abs(theirs - truth).mean():.4f}")
    assert np.abs(ours - truth).mean() <= np.abs(theirs - truth).mean()


@pytest.mark.parametrize(
    ("model", "count"),
    [(SMALL, 1), pytest.param(SMALL, 6, marks=slow), pytest.param(MEDIUM, 2, marks=slow)],
)
def test_int8_perplexity_is_within_one_percent_of_float32(exact, model, count):
    with LLM(real_folder(model), quantization="int8") as llm:
        prompts = passages(llm, count)
        ours = our_scores(llm, prompts)
    ratio = np.exp(exact(model, prompts).mean() - ours.mean())
    print(f"perplexity ratio {ratio:.4f} over {len(ours)} tokens")
    assert ratio == pytest.approx(1, abs=0.01)
