from unittest.mock import patch

import pytest

from engine import SamplingParams
from engine.plugin import Retention
from engine.scheduler import Sampling, Scheduler, Sequence
from tests.scheduler.fake_worker import FULL, RECURRENT, make_scheduler, run
from tests.support.families import save_tiny, tiny_llm

TEXT = [0, 1, 2, 3, 4] * 8


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize(
    ("table", "most"), [(Retention(window=9), 3), (Retention(chunk=8), 2), (RECURRENT, 1)]
)
def test_use_of_blocks_stops_growing(table, most, in_flight):
    scheduler, _ = make_scheduler(tables=(table,), in_flight=in_flight)
    scheduler.add(Sequence(TEXT[:21], Sampling(max_tokens=40)))
    used = []
    while scheduler.busy:
        scheduler.step()
        used.append(scheduler.pool.used)
    assert max(used) == most


@pytest.mark.parametrize(("family", "most"), [("mistral", 2), ("gemma2", 2 + 10)])
def test_a_real_models_windowed_layers_stop_growing(tmp_path, family, most):
    """Mistral's layers are all windowed. Half of Gemma's are, and the others need 10 blocks."""
    step, used = Scheduler.step, []

    def watched(scheduler):
        used.append(llm.stats().kv_blocks_used)
        return step(scheduler)

    folder = save_tiny(family, tmp_path)
    with tiny_llm(folder, block_size=32) as llm, patch.object(Scheduler, "step", watched):
        llm.generate([5] * 20, SamplingParams(max_tokens=300, ignore_eos=True))
    assert (len(used), max(used)) == (300, most)


@pytest.mark.parametrize("table", [Retention(window=5), Retention(chunk=4), RECURRENT])
def test_a_long_prompt_fits_a_pool_of_two_blocks(table):
    tight, _ = make_scheduler(tables=(table,), num_blocks=2, state_caching="all")
    assert tight.max_model_len == 64
    assert run(tight, [TEXT])[0].output_ids == run(make_scheduler()[0], [TEXT])[0].output_ids


def test_a_hit_is_the_longest_that_every_table_can_serve():
    scheduler, _ = make_scheduler(tables=(FULL, Retention(window=5)))
    [first] = run(scheduler, [TEXT], max_tokens=1)
    again = Sequence(TEXT, Sampling())
    hits = []
    for table, index in [(1, 2), (1, 8), (1, 7), (0, 3)]:
        del scheduler.pool._by_key[table, first.hash_of(index, 4)]
        hits.append(scheduler.cached_length(again))
    assert hits == [36, 32, 28, 8]


@pytest.mark.parametrize(
    ("mode", "hits"), [("none", [0, 0]), ("align", [36, 0]), ("all", [36, 16])]
)
def test_the_mode_says_which_states_are_cached(mode, hits):
    scheduler, _ = make_scheduler(tables=(FULL, RECURRENT), state_caching=mode, max_tokens=64)
    run(scheduler, [TEXT], max_tokens=1)
    found = [run(scheduler, [prompt])[0].cached_tokens for prompt in (TEXT, [*TEXT[:18], 5])]
    assert found == hits


def test_a_state_is_no_hit_in_the_step_that_writes_it():
    scheduler, _ = make_scheduler(tables=(RECURRENT,), max_tokens=20)
    assert [seq.cached_tokens for seq in run(scheduler, [TEXT[:10]] * 3)] == [0, 0, 8]


@pytest.mark.parametrize("tables", [(FULL,), (FULL, Retention(window=6), RECURRENT)])
def test_evicted_blocks_come_back_from_the_host(tables):
    scheduler, _ = make_scheduler(tables=tables, num_blocks=20, host_blocks=200)
    [first] = run(scheduler, [TEXT])
    run(scheduler, [[5] * 40, [4] * 40])
    [second] = run(scheduler, [TEXT])
    assert (second.cached_tokens, second.output_ids) == (36, first.output_ids)
    assert scheduler.counts.restored_blocks == 9 + 3 * (len(tables) > 1)


def test_making_room_for_restored_blocks_does_not_push_them_out_of_the_host():
    scheduler, _ = make_scheduler(num_blocks=11, host_blocks=10, max_tokens=64)
    first, _, second = (run(scheduler, [p], max_tokens=1)[0] for p in (TEXT, [5] * 41, TEXT))
    assert (second.cached_tokens, second.output_ids) == (36, first.output_ids)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_preempted_sequence_recomputes_less_than_a_block(prefix_caching):
    scheduler, worker = make_scheduler(num_blocks=16, host_blocks=99, prefix_caching=prefix_caching)
    run(scheduler, [[token] * 5 for token in range(5)], max_tokens=40)
    assert min(scheduler.counts.preemptions, scheduler.counts.restored_blocks) > 0
    assert worker.computed_tokens - 5 * 44 < 4 * scheduler.counts.preemptions
