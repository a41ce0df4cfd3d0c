import subprocess
import sys

import numpy as np
import pytest

from engine.plugin import EngineError, Retention
from engine.scheduler import ImageSpan, Sampling, Sequence
from tests.scheduler.fake_worker import WorkerDiedError, make_scheduler, run, serve

PREFIX = [0, 1, 2, 3, 4] * 8


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("budget", [7, 500])
def test_requests_that_arrive_together_compute_their_prefix_once(budget, mixed, in_flight):
    scheduler, worker = make_scheduler(max_tokens=budget, mixed=mixed, in_flight=in_flight)
    seqs = run(scheduler, [[*PREFIX, i // 4, i % 4] for i in range(16)], max_tokens=1)
    assert worker.computed_tokens == len(PREFIX) + 16 * 2
    assert [seq.cached_tokens for seq in seqs] == [0] + [len(PREFIX)] * 15


def test_a_prompt_that_is_cached_whole_still_computes_its_last_block():
    scheduler, _ = make_scheduler()
    first, second = run(scheduler, [PREFIX]) + run(scheduler, [PREFIX])
    assert second.cached_tokens == len(PREFIX) - 4
    assert second.output_ids == first.output_ids


def test_a_reply_is_cached_for_the_next_turn():
    scheduler, _ = make_scheduler()
    [first] = run(scheduler, [PREFIX], max_tokens=9)
    [second] = run(scheduler, [[*first.tokens, 1, 2]], max_tokens=1)
    assert second.cached_tokens == len(PREFIX) + 8


def test_only_the_same_salt_shares_a_prefix():
    scheduler, _ = make_scheduler()
    hits = [run(scheduler, [[*PREFIX, 0]], salt)[0].cached_tokens for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, len(PREFIX)]


def test_the_prefix_cache_can_be_turned_off():
    scheduler, _ = make_scheduler(prefix_caching=False)
    assert [seq.cached_tokens for seq in run(scheduler, [PREFIX] * 2)] == [0, 0]


def test_eviction_takes_the_end_of_the_least_recently_used_prompt():
    scheduler, _ = make_scheduler(num_blocks=8, max_model_len=32)
    old, recent = [1] * 13, [2] * 13
    run(scheduler, [old], max_tokens=1)
    run(scheduler, [recent], max_tokens=1)
    run(scheduler, [[3] * 9], max_tokens=1)
    assert run(scheduler, [recent], max_tokens=1)[0].cached_tokens == 12
    assert run(scheduler, [old], max_tokens=1)[0].cached_tokens == 8


def test_freed_blocks_are_reused_before_new_pages_are_touched():
    scheduler, worker = make_scheduler(num_blocks=1000, prefix_caching=False)
    for token in range(5):
        run(scheduler, [[token] * 9], max_tokens=4)
    assert max(plan.block_tables[0].max() for plan in worker.plans) == 2


@pytest.mark.parametrize("in_flight", [1, 2])
def test_preempted_request_resumes_with_identical_tokens(in_flight):
    prompts = [[token] * 5 for token in range(5)]
    sampling = {"max_tokens": 40, "temperature": 1.0, "seed": 3, "logprobs": 1}
    tight, _ = make_scheduler(num_blocks=16, in_flight=in_flight)
    squeezed, free = run(tight, prompts, **sampling), run(make_scheduler()[0], prompts, **sampling)
    assert tight.counts.preemptions > 0
    assert [seq.logprobs for seq in squeezed] == [seq.logprobs for seq in free]


def test_a_step_is_planned_before_the_token_it_needs_is_known():
    scheduler, worker = make_scheduler(in_flight=2)
    run(scheduler, [[1, 2], [3]], max_tokens=3)
    assert [plan.token_ids.tolist() for plan in worker.plans] == [[1, 2, 3], [-1, -2], [-1, -2]]


@pytest.mark.parametrize("mixed", [True, False])
def test_a_long_prompt_does_not_halt_a_stream(mixed):
    scheduler, _ = make_scheduler(max_tokens=4, mixed=mixed)
    stream, long = Sequence([1], Sampling(max_tokens=60)), Sequence(PREFIX, Sampling())
    scheduler.add(stream)
    scheduler.add(long)
    while not long.output_ids:
        scheduler.step()
    assert len(stream.output_ids) >= len(PREFIX) // 4 - 1


@pytest.mark.parametrize("in_flight", [1, 2])
def test_logits_that_are_not_finite_fail_only_their_sequence(in_flight):
    scheduler, worker = make_scheduler(in_flight=in_flight)
    worker.poisoned = 5
    good, bad = run(scheduler, [[1, 2], [5, 2]])
    assert (bad.finish_reason, bad.output_ids) == ("error", [])
    assert "not finite" in str(bad.error)
    assert good.output_ids == run(make_scheduler()[0], [[1, 2]])[0].output_ids
    assert scheduler.pool.used == 0


def test_a_prompt_that_fills_the_context_can_be_scored_but_not_continued():
    scheduler, _ = make_scheduler(max_model_len=40, max_logit_rows=7)
    [seq] = run(scheduler, [PREFIX], max_tokens=0, prompt_logprobs=0)
    assert [scored.token for scored in seq.prompt_logprobs] == PREFIX[1:]
    with pytest.raises(EngineError, match="does not fit"):
        run(scheduler, [PREFIX], max_tokens=1)


def test_uniforms_are_even_and_unrelated_across_seeds_and_positions():
    scheduler, worker = make_scheduler(
        max_seqs=64, max_tokens=64, max_logit_rows=64, num_blocks=999
    )
    for seed in range(64):
        scheduler.add(Sequence([1], Sampling(max_tokens=48, temperature=1.0, seed=seed)))
    run(scheduler, [])
    uniforms = np.array([plan.sampling[:, 4] for plan in worker.plans])  # [positions, seeds]
    counts, _ = np.histogram(uniforms, bins=8, range=(0, 1))
    assert np.abs(counts / uniforms.size - 1 / 8).max() < 0.02
    for a, b in [(uniforms[1:], uniforms[:-1]), (uniforms[:, 1:], uniforms[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.06


def pictured(digest=b"cat", whole=False, **sampling):
    image = ImageSpan(6, 12, digest, np.zeros(12 * whole), whole)
    return Sequence(PREFIX[:19], Sampling(**sampling), images=[image])


@pytest.mark.parametrize(("whole", "chunks"), [(False, [13, 6]), (True, [6, 13])])
def test_a_whole_image_is_never_split_across_steps(whole, chunks):
    scheduler, worker = make_scheduler(max_tokens=13)
    serve(scheduler, pictured(whole=whole, max_tokens=1))
    assert [len(plan.token_ids) for plan in worker.plans] == chunks


@pytest.mark.parametrize(
    ("digest", "whole", "cached"), [(b"cat", False, 16), (b"dog", False, 4), (b"cat", True, 4)]
)
def test_a_prefix_hit_stops_at_another_image_and_splits_no_whole_one(digest, whole, cached):
    _, second = serve(make_scheduler()[0], pictured(whole=whole), pictured(digest, whole))
    assert second.cached_tokens == cached


@pytest.mark.parametrize(
    ("limits", "sampling", "words"),
    [
        ({"max_tokens": 11}, {}, "--max-num-batched-tokens"),
        ({"max_logit_rows": 11}, {"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"num_blocks": 2, "tables": (Retention(window=4),)}, {}, "--kv-cache-memory-bytes"),
        ({"whole_prompts": True}, {}, "cannot generate"),
    ],
)
def test_what_could_never_run_is_refused(limits, sampling, words):
    with pytest.raises(EngineError, match=words):
        make_scheduler(**limits)[0].add(pictured(whole=True, **sampling))


def test_scoring_may_not_leave_out_the_last_token_of_a_whole_image():
    image = ImageSpan(1, 3, b"cat", np.zeros(3), whole=True)
    seq = Sequence(PREFIX[:4], Sampling(max_tokens=0, prompt_logprobs=0), images=[image])
    assert "end in an image" in make_scheduler()[0].refusal(seq)


@pytest.mark.parametrize("in_flight", [1, 2])
def test_whole_prompts_are_packed_into_steps_and_may_fill_the_context(in_flight):
    scheduler, worker = make_scheduler(whole_prompts=True, in_flight=in_flight)
    lengths = [32, 10, 10, 10, 10, 22]
    seqs = serve(scheduler, *(Sequence(PREFIX[:n], Sampling(), pooling=True) for n in lengths))
    assert [plan.seq_lens.tolist() for plan in worker.plans] == [[32], [10, 10, 10], [10, 22]]
    assert {(seq.finish_reason, seq.pooled.shape) for seq in seqs} == {("stop", (6,))}
    assert "does not fit" in scheduler.refusal(Sequence(PREFIX[:33], Sampling(), pooling=True))


def test_each_stage_of_a_pipeline_has_its_share_of_the_sequences():
    scheduler, worker = make_scheduler(stages=3)
    run(scheduler, [[token] for token in range(6)], max_tokens=5)
    assert worker.most_in_flight == 3
    assert [len(plan.seq_lens) for plan in worker.plans[1:10]] == [2] * 9


@pytest.mark.parametrize("in_flight", [1, 2])
def test_the_sequence_that_kills_workers_is_found_by_running_suspects_alone(in_flight):
    prompts, sampling = [[1, 2], [5, 0, 5, 0, 5], [3], [4]], Sampling(temperature=1.0, logprobs=1)
    scheduler, worker = make_scheduler(in_flight=in_flight, max_seqs=3)
    seqs = [Sequence(prompt, sampling) for prompt in prompts]
    worker.dies = lambda plan: not seqs[1].finish_reason and plan.seq_lens.max() >= 9
    deaths = []
    for seq in seqs:
        scheduler.add(seq)
    while scheduler.busy:
        try:
            scheduler.step()
        except WorkerDiedError:
            deaths.append(suspects := scheduler.in_flight)
            if len(suspects) == 1:
                scheduler.finish(suspects[0], "error")
            worker.restart()
            scheduler.reset(alone=suspects)
    assert (deaths[0], deaths[-1]) == (seqs[:3], [seqs[1]])
    assert scheduler.counts.prompt_tokens == sum(map(len, prompts))
    calm = serve(make_scheduler()[0], *(Sequence(prompt, sampling) for prompt in prompts))
    assert [seqs[i].logprobs for i in (0, 2, 3)] == [calm[i].logprobs for i in (0, 2, 3)]


def test_asking_what_is_cached_changes_nothing():
    scheduler, _ = make_scheduler()
    seq = Sequence([*PREFIX[:22], 5], Sampling())
    assert scheduler.cached_length(seq) == 0
    run(scheduler, [PREFIX])
    assert (scheduler.cached_length(seq), scheduler.pool.used, scheduler.busy) == (20, 0, False)
    scheduler.add(seq)
    serve(scheduler)
    assert seq.cached_tokens == 20


def test_the_scheduler_and_the_api_import_nothing_heavy():
    heavy = "torch", "fastapi", "pydantic", "tokenizers", "jinja2", "llguidance", "transformers"
    code = f"import sys, engine.scheduler, engine.api; print({set(heavy)} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
