"""longrope's two sets of frequencies, against transformers' own `generate`."""

import numpy as np
import pytest
import torch

from engine import SamplingParams
from engine.scheduler import Scheduler
from tests.support.families import (
    SWITCH,
    assert_matches,
    assert_parity,
    load_eagerly,
    save_tiny,
    tiny_llm,
)
from tests.support.tier import save_shrunken

NEW = 12
GREEDY = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True, logprobs=3)
TEXT = np.random.default_rng(0).integers(3, 300, size=9).tolist() * 11
# They share their first block, and end before the switch, at it, just after it and well after.
PROMPTS = [TEXT[:n] for n in (90, 5, 33, SWITCH - 1, SWITCH, SWITCH + 1, SWITCH + 1 - NEW)]
CODES = {
    "native": {},
    "transformers": {"model_impl": "transformers", "allow_unverified_model": True},
}


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return save_tiny("phi3", tmp_path_factory.mktemp("phi3"))


@pytest.fixture(scope="module")
def alone(phi3):
    with tiny_llm(phi3, enable_prefix_caching=False) as llm:
        return [llm.generate([prompt], GREEDY)[0].outputs for prompt in PROMPTS]


@pytest.mark.parametrize("code", CODES)
def test_replies_before_across_and_after_the_switch_are_those_of_generate(phi3, code):
    with tiny_llm(phi3, **CODES[code]) as llm:
        assert llm.max_model_len == 1024
        outputs = llm.generate(PROMPTS, GREEDY)
    reference = load_eagerly(phi3)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        theirs = reference.generate(
            torch.tensor([prompt]),
            max_new_tokens=NEW,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        [ours], tokens = output.outputs, theirs.sequences[0, len(prompt) :].tolist()
        assert ours.token_ids == tokens
        for entries, logits in zip(ours.logprobs, theirs.logits, strict=True):
            expected = logits[0].log_softmax(-1)[list(entries)]
            np.testing.assert_allclose([e.logprob for e in entries.values()], expected, atol=1e-3)


@pytest.mark.parametrize("length", [SWITCH, SWITCH + 1])
def test_a_prompt_is_scored_as_one_pass_over_it_does(phi3, length):
    with tiny_llm(phi3, max_num_batched_tokens=16) as llm:
        params = SamplingParams(max_tokens=0, logprobs=0, prompt_logprobs=3)
        assert_matches(llm.generate([TEXT[:length]], params)[0], load_eagerly(phi3))


@pytest.mark.parametrize(
    ("settings", "counter"),
    [
        ({"max_num_batched_tokens": 7}, "cached_tokens"),
        ({"max_model_len": 102}, "cached_tokens"),
        ({"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}, "draft_tokens"),
        ({"speculative_config": "itself", "max_num_seqs": 2}, "accepted_tokens"),
        pytest.param({"pipeline_parallel_size": 2}, "cached_tokens", marks=pytest.mark.slow),
    ],
    ids=["chunks", "context", "lookup", "draft", "stages"],
)
def test_the_bits_do_not_depend_on_the_load(phi3, alone, settings, counter):
    if settings.get("speculative_config") == "itself":
        settings = settings | {"speculative_config": {"model": str(phi3)}}
    with tiny_llm(phi3, **settings) as llm:
        for prompts, expected in ((PROMPTS, alone), (PROMPTS[::-1], alone[::-1])):
            assert [output.outputs for output in llm.generate(prompts, GREEDY)] == expected
        stats = llm.stats()
    assert getattr(stats, counter)
    if counter == "accepted_tokens":  # The draft switches where the model does.
        assert stats.accepted_tokens == stats.draft_tokens


@pytest.mark.parametrize("caching", [True, False])
def test_nor_on_the_step_at_which_a_reply_is_preempted(phi3, alone, caching, monkeypatch):
    step = Scheduler.step

    def preempting(scheduler):
        for seq in scheduler.running:
            if len(seq.tokens) == length:
                scheduler._batch.preempt(seq)
                lengths.append(length)
        return step(scheduler)

    monkeypatch.setattr(Scheduler, "step", preempting)
    lengths, around = [], range(SWITCH - 1, SWITCH + 3)
    with tiny_llm(phi3, enable_prefix_caching=caching) as llm:
        for length in around:  # noqa: B007
            assert llm.generate([PROMPTS[2]], GREEDY)[0].outputs == alone[2]
    assert set(lengths) == set(around)


def test_a_draft_may_switch_sooner_than_its_model(phi3, alone, tmp_path):
    draft = save_tiny("phi3", tmp_path, original_max_position_embeddings=8)
    with tiny_llm(phi3, speculative_config={"model": str(draft)}, max_num_seqs=2) as llm:
        assert [output.outputs for output in llm.generate(PROMPTS, GREEDY)] == alone


def longrope(pairs, **more):
    factors = {"short_factor": [1.5] * pairs, "long_factor": np.linspace(1, 9, pairs).tolist()}
    settings = {"rope_type": "longrope", "rope_theta": 1e3, "factor": 4.0} | factors | more
    return {"rope_parameters": settings | {"original_max_position_embeddings": SWITCH}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("phimoe", longrope(8, short_mscale=1.1, long_mscale=1.4)),
        ("minicpm3", longrope(8)),
        ("deepseek_v2", longrope(8)),  # Its rotations are complex numbers.
        ("deepseek_v32", longrope(8)),
        ("llama4_text", longrope(8)),  # It has a second table by position.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_architectures_switch_too(tmp_path, model_type, config):
    assert_parity(save_shrunken(model_type, tmp_path, **config))


@pytest.mark.slow
@pytest.mark.parametrize("code", CODES)
def test_compiled_code_switches(phi3, code, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path))
    assert_parity(phi3, compile=True, compile_backend="eager", **CODES[code])
