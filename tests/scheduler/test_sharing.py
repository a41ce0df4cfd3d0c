"""One large request delays another by a few steps, not by its length."""

import sys
from random import Random

import pytest

from engine.scheduler import Sampling, Sequence
from tests.scheduler.fake_worker import VOCABULARY, make_scheduler, serve

ROOMY = {"num_blocks": 4096, "max_model_len": 1024}


def prompt(length, seed):
    return Random(seed).choices(range(VOCABULARY), k=length)


def request(seqs):
    group = object()
    for seq in seqs:
        seq.group = group
    return seqs


def inputs(count, length):
    return request([Sequence(prompt(length, i), Sampling(), pooling=True) for i in range(count)])


def choices(count, length=6, new=30):
    samplings = (Sampling(new, temperature=1.0, seed=seed) for seed in range(count))
    return request([Sequence(prompt(length, "shared"), each) for each in samplings])


def prompts(count, length, new=30):
    return request([Sequence(prompt(length, i), Sampling(new)) for i in range(count)])


def bystander(length=5, new=4):
    return Sequence(prompt(length, "bystander"), Sampling(new))


def steps_for(scheduler, seqs, behind=(), after=5):
    """How many steps `seqs` take, if they come `after` so many steps of the others."""
    for seq in behind:
        scheduler.add(seq)
    for _ in range(after):
        scheduler.step()
    start = scheduler.counts.steps
    for seq in seqs:
        scheduler.add(seq)
    while not all(seq.finish_reason for seq in seqs):
        scheduler.step()
    return scheduler.counts.steps - start


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("length", [1, 10, 32])
def test_2048_inputs_to_embed_delay_a_bystander_by_a_step_or_two(length, in_flight):
    scheduler, _ = make_scheduler(whole_prompts=True, max_seqs=8, in_flight=in_flight, **ROOMY)
    assert steps_for(scheduler, inputs(1, 5), inputs(2048, length)) <= 2 + in_flight


def test_requests_share_tokens_and_not_inputs():
    alone = steps_for(make_scheduler(whole_prompts=True, **ROOMY)[0], inputs(160, 2))
    scheduler, _ = make_scheduler(whole_prompts=True, **ROOMY)
    assert steps_for(scheduler, inputs(160, 2), inputs(2048, 32)) <= 3 * alone


MACHINES = {
    "plain": {},
    "overlapped": {"in_flight": 2},
    "unmixed": {"mixed": False},
    "uncached": {"prefix_caching": False},
    "few blocks": {"num_blocks": 24, "max_model_len": 64},
    "two at once": {"max_seqs": 2},
}
CROWDS = {
    "choices that fill the batch": lambda: choices(16),
    "more choices than that": lambda: choices(24),
    "many prompts": lambda: prompts(24, 20),
}


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize("machine", MACHINES)
def test_a_bystander_gets_into_a_full_batch_and_no_output_changes(machine, crowd):
    settings = ROOMY | MACHINES[machine]
    scheduler, _ = make_scheduler(**settings)
    others, late = CROWDS[crowd](), bystander()
    assert steps_for(scheduler, [late], others, after=20) <= (10 if machine == "unmixed" else 6)
    serve(scheduler)
    calm = serve(make_scheduler(**ROOMY)[0], *CROWDS[crowd](), bystander())
    assert [seq.tokens for seq in (*others, late)] == [seq.tokens for seq in calm]


def test_when_blocks_run_out_the_request_that_has_most_gives_way():
    scheduler, _ = make_scheduler(num_blocks=32)
    youngest = bystander(new=40)
    for seq in (*choices(8, new=50), youngest):
        scheduler.add(seq)
    while not youngest.finish_reason:
        assert youngest in scheduler.running or not youngest.output_ids
        scheduler.step()
    assert scheduler.counts.preemptions


def test_two_large_requests_end_up_with_half_of_the_batch_each():
    scheduler, _ = make_scheduler(**ROOMY)
    first, second = choices(64, new=60), choices(64, new=60)
    for seq in first:
        scheduler.add(seq)
    for step in range(30):
        for seq in second if step == 10 else ():
            scheduler.add(seq)
        scheduler.step()
    assert [sum(seq in each for seq in scheduler.running) for each in (first, second)] == [8, 8]
    assert scheduler.counts.preemptions == 8


def test_a_bystander_gets_in_behind_more_large_requests_than_the_batch_has_shares():
    scheduler, _ = make_scheduler(**ROOMY)
    crowd = [seq for _ in range(20) for seq in choices(64, new=4)]
    assert steps_for(scheduler, [bystander()], crowd) <= 20  # The crowd takes 320.


@pytest.mark.parametrize("mixed", [True, False])
def test_a_short_prompt_passes_a_long_one(mixed):
    scheduler, _ = make_scheduler(mixed=mixed, **ROOMY)
    assert steps_for(scheduler, [bystander(100, new=1)], prompts(1, 1000)) <= 8


def test_a_long_prompt_keeps_half_of_the_steps_whatever_passes_it():
    scheduler, _ = make_scheduler(**ROOMY)
    [long] = prompts(1, 320, new=1)
    scheduler.add(long)
    for seed in range(200):
        scheduler.add(Sequence(prompt(32, f"short {seed}"), Sampling(1)))
    for _ in range(2 * 320 // 32):
        scheduler.step()
    assert long.finish_reason


def test_a_prompt_does_not_pass_one_that_is_about_to_compute_its_prefix():
    scheduler, worker = make_scheduler(**ROOMY)
    long = prompt(400, 0)
    serve(scheduler, Sequence(long, Sampling(1)), Sequence([*long[:120], 0], Sampling(1)))
    assert worker.computed_tokens == 400 + 1


def test_prompts_that_wait_for_each_others_blocks_both_finish():
    scheduler, _ = make_scheduler(num_blocks=24, max_tokens=8, max_model_len=96)
    seqs = [*prompts(1, 60), bystander(24)]
    for seq in seqs:
        scheduler.add(seq)
    for _ in range(2):
        scheduler.step()
    assert [seq.computed for seq in seqs] == [8, 8]
    taken = [scheduler.pool.allocate() for _ in range(scheduler.pool.free)]
    for _ in range(2):
        scheduler.step()
    assert (scheduler.running, seqs[0].computed) == (seqs[:1], 16)
    scheduler.pool.release(taken)
    serve(scheduler)
    assert [seq.finish_reason for seq in seqs] == ["length"] * 2


@pytest.mark.parametrize("n", [1, 2])
def test_small_requests_are_served_whole_and_in_order_of_arrival(n):
    scheduler, _ = make_scheduler(**ROOMY)
    requests = [request([Sequence(prompt(70, i), Sampling(3)) for _ in range(n)]) for i in range(9)]
    seqs, finished = [seq for each in requests for seq in each], []
    for seq in seqs:
        scheduler.add(seq)
    while scheduler.busy:
        finished += [seq for seq in scheduler.step() if seq.finish_reason]
    assert (finished, scheduler.counts.preemptions) == (seqs, 0)


@pytest.mark.parametrize("size", [1, 4, 10**6], ids=["singles", "fours", "one request"])
def test_a_step_runs_no_more_lines_for_a_longer_queue(size):
    def lines_run(queued):
        scheduler, _ = make_scheduler(max_tokens=16, **ROOMY)
        seqs = [Sequence(prompt(40, i), Sampling(9)) for i in range(queued)]
        for start in range(0, queued, size):
            for seq in request(seqs[start : start + size]):
                scheduler.add(seq)
        count = 0

        def trace(frame, event, _):
            nonlocal count
            if "engine/scheduler" not in frame.f_code.co_filename:
                return None  # Such as a finaliser, which runs whenever garbage is collected.
            count += 1
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(30):
                scheduler.step()
        finally:
            sys.settrace(earlier)
        return count

    assert lines_run(1000) == lines_run(200)


@pytest.mark.parametrize("caching", [True, False])
def test_no_room_is_made_for_a_prompt_until_the_long_one_before_it_is_done(caching):
    scheduler, _ = make_scheduler(prefix_caching=caching, **ROOMY)
    first, second = prompts(1, 600, new=30), [bystander(600, new=1)]
    steps_for(scheduler, [*first, *second], choices(15, new=400))
    assert scheduler.counts.preemptions == 1


def test_room_is_made_for_a_short_prompt_behind_two_long_ones():
    scheduler, _ = make_scheduler(**ROOMY)
    crowd = [*choices(15, new=400), *prompts(1, 600), Sequence(prompt(600, 1), Sampling(1))]
    assert steps_for(scheduler, [bystander(new=1)], crowd, after=8) <= 3
