"""When the scheduler turns to the disk, and when it does without."""

from dataclasses import replace

import numpy as np
import pytest

from engine.plugin import Page, Retention, StoreState
from engine.scheduler import Sampling, Sequence
from tests.scheduler.fake_disk import FakeDisk
from tests.scheduler.fake_worker import FULL, RECURRENT, make_scheduler, run, serve

PROMPT = np.random.default_rng(0).integers(5, size=290).tolist()


def start(disk, **machine):
    sizes = {"block_size": 50, "max_tokens": 512, "max_model_len": 400, "forced": False}
    return make_scheduler(disk=disk, **sizes | machine)


def stored(**machine):
    """A disk that has PROMPT and its reply, and that sequence."""
    scheduler, _ = start(disk := FakeDisk(), **machine)
    [seq] = run(scheduler, [PROMPT], max_tokens=5)
    scheduler.flush(10)
    return disk, seq


@pytest.mark.parametrize(
    ("tables", "cached"),
    [((FULL,), 250), ((FULL, Retention(window=60)), 250), ((FULL, RECURRENT), 294)],
)
def test_a_next_turn_finds_the_last_after_a_restart(tables, cached):
    disk, first = stored(tables=tables)
    turn = [*first.tokens, 1]
    [resumed], [fresh] = (run(start(each, tables=tables)[0], [turn]) for each in (disk, None))
    assert (resumed.cached_tokens, resumed.output_ids) == (cached, fresh.output_ids)


def test_a_damaged_snapshot_gives_way_to_an_earlier_one():
    disk, first = stored(tables=(FULL, RECURRENT), block_size=100)
    disk.pages |= {page: None for page in disk.pages if (page.table, page.length) == (1, 294)}
    scheduler, _ = start(disk, tables=(FULL, RECURRENT), block_size=100)
    assert run(scheduler, [[*first.tokens, 1]])[0].cached_tokens == 274


def test_what_is_on_disk_is_not_written_again():
    disk, _ = stored()
    scheduler, _ = start(disk)
    run(scheduler, [PROMPT + [5] * 20], max_tokens=1)
    scheduler.flush(10)
    assert (scheduler.counts.disk_restored_blocks, scheduler.counts.disk_saved_blocks) == (5, 1)


def test_others_decode_while_a_prompt_waits_for_a_stuck_disk_and_then_it_is_computed():
    disk, first = stored()
    disk.late = 1
    scheduler, _ = start(disk)
    scheduler.add(other := Sequence([5], Sampling(max_tokens=9)))
    scheduler.step()
    scheduler.add(seq := Sequence(PROMPT, Sampling(max_tokens=5)))
    assert (scheduler.step(), seq.cached_tokens) == ([other], None)
    for _ in range(7):
        assert other in scheduler.step()
    assert (seq.cached_tokens, seq.output_ids) == (0, first.output_ids)


def test_a_long_step_of_another_prompt_is_not_blamed_on_the_disk():
    disk, _ = stored()
    scheduler, worker = start(disk)
    transfer = disk.transfer

    def never_at_once(transfers, *blocks):  # A real store begins to read when it is asked.
        state, asked = transfer(transfers, *blocks), disk.transfers[-2].reads
        return replace(state, read={page: True for page in state.read if page in asked})

    disk.transfer = never_at_once
    seqs = [Sequence(prompt, Sampling(max_tokens=9)) for prompt in ([5] * 200, PROMPT)]
    worker.token_seconds = 1
    assert [seq.cached_tokens for seq in serve(scheduler, *seqs)] == [0, 250]


@pytest.mark.parametrize("forced", [False, True])
def test_a_disk_that_is_slower_than_computing_is_used_only_if_forced(forced):
    disk, _ = stored()
    disk.page_seconds = 10  # Computing its 50 tokens takes about 4.
    scheduler, _ = start(disk, forced=forced)
    run(scheduler, [[5] * 290], max_tokens=1)
    scheduler.flush(10)
    assert scheduler.counts.disk_saved_blocks == 5 * forced
    assert run(scheduler, [PROMPT])[0].cached_tokens == 250 * forced


def test_short_prompts_and_those_in_memory_cost_no_call():
    scheduler, _ = start(disk := FakeDisk())
    run(scheduler, [PROMPT[:200]], max_tokens=5)
    scheduler.flush(10)
    run(scheduler, [PROMPT], max_tokens=5)
    assert not disk.transfers


def test_saving_keeps_to_the_hours_pace_until_no_request_runs():
    scheduler, worker = start(FakeDisk(), block_bytes=2**20, bytes_per_hour=360 * 2**20)
    run(scheduler, [PROMPT], max_tokens=1)
    run(scheduler, [[5]], max_tokens=35)  # 38 seconds, at a page in 10. The first turn searches.
    assert scheduler.counts.disk_saved_blocks == 2
    worker.seconds += scheduler.idle_wait(60)
    scheduler.idle()
    assert (scheduler.counts.disk_saved_blocks, scheduler.idle_wait(60)) == (5, 60)


def test_only_what_every_worker_has_counts():
    a, b, c = (Page(0, length, b"", b"") for length in range(3))
    ours = StoreState(found={1: frozenset("xy"), 2: frozenset()}, read={a: True, b: True, c: True})
    theirs = StoreState(found={1: frozenset("yz")}, read={a: True, b: False}, unwritten=3)
    both = StoreState(found={1: frozenset("y")}, read={a: True, b: False}, unwritten=3)
    assert ours & theirs == theirs & ours == both
