"""A hybrid's next turn resumes from the end of its last one."""

import numpy as np
import pytest

from engine import SamplingParams
from engine.plugin import Retention
from engine.scheduler import snapshots
from tests.scheduler.fake_worker import FULL, RECURRENT, make_scheduler, run
from tests.support.families import VOCAB, save_tiny, tiny_llm

PROMPT = np.random.default_rng(0).integers(5, size=190).tolist()


def hybrid(**machine):
    sizes = {"block_size": 100, "max_tokens": 512, "max_model_len": 400}
    return make_scheduler(**{"tables": (FULL, RECURRENT)} | sizes | machine)


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("tables", [(FULL, RECURRENT), (RECURRENT, Retention(window=30))])
def test_a_turn_resumes_from_the_end_of_the_last_reply(tables, in_flight):
    scheduler, _ = hybrid(tables=tables, in_flight=in_flight)
    [first] = run(scheduler, [PROMPT], max_tokens=25)
    turns = [[*first.tokens, 1, 2, last] for last in (3, 4)]
    resumed = run(scheduler, turns, max_tokens=3)
    assert [seq.cached_tokens for seq in resumed] == [len(first.tokens) - 1] * 2
    fresh = run(hybrid(prefix_caching=False)[0], turns, max_tokens=3)
    assert [seq.output_ids for seq in resumed] == [seq.output_ids for seq in fresh]


@pytest.mark.parametrize(("length", "cached"), [(190, 174), (102, 86), (130, 100), (40, 0)])
def test_a_turn_whose_template_rewrites_the_last_reply_resumes_just_before_it(length, cached):
    scheduler, _ = hybrid()
    run(scheduler, [PROMPT[:length]], max_tokens=5)
    [second] = run(scheduler, [PROMPT[: length - 4] + [5] * 30], max_tokens=1)
    assert second.cached_tokens == cached


def test_prompts_that_pause_for_a_snapshot_still_share_their_steps():
    scheduler, worker = hybrid()
    run(scheduler, [[token, *PROMPT[:89]] for token in range(5)], max_tokens=1)
    assert [len(plan.token_ids) for plan in worker.plans] == [5 * 74, 5 * 16]


def test_a_snapshot_comes_back_from_the_host():
    scheduler, _ = hybrid(num_blocks=8, host_blocks=50)
    [first] = run(scheduler, [PROMPT], max_tokens=5)
    run(scheduler, [[5] * 290, [4] * 290], max_tokens=1)
    [second] = run(scheduler, [[*first.tokens, 0]], max_tokens=1)
    assert (second.cached_tokens, scheduler.counts.restored_blocks) == (194, 3)


def test_a_real_hybrid_gives_the_same_bits_from_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_LEAST_GAIN", 1)  # Its blocks are short.
    params = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, logprobs=2)
    prompt = np.random.default_rng(0).integers(3, VOCAB, size=90).tolist()
    with tiny_llm(save_tiny("granitemoehybrid", tmp_path)) as llm:
        [first] = llm.generate(prompt, params)
        turns = [[*prompt, *first.outputs[0].token_ids, 7], [*prompt[:-3], 7, 8, 9]]
        resumed = llm.generate(turns, params)
        apart = [{"prompt_token_ids": turn, "cache_salt": str(i)} for i, turn in enumerate(turns)]
        fresh = llm.generate(apart, params)
    assert [each.num_cached_tokens for each in resumed] == [98, 74]
    assert [each.outputs for each in resumed] == [each.outputs for each in fresh]
