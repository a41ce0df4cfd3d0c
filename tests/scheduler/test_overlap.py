"""With two steps in flight, penalties and grammars cost a request no steps, and the device none."""

from dataclasses import replace
from random import Random

import pytest

from engine.plugin import EngineError, Retention
from engine.scheduler import Sampling, Sequence
from engine.scheduler.edits import PlanEdits
from engine.scheduler.sampling import LogitEditor
from tests.scheduler import test_properties as properties
from tests.scheduler.fake_worker import FULL, RECURRENT, VOCABULARY, make_scheduler, serve
from tests.support.constraints import NoRepeats

PLAIN = Sampling(max_tokens=100, temperature=1.0, seed=5)
PENALISED = replace(PLAIN, repetition_penalty=1.3, frequency_penalty=0.1, presence_penalty=0.7)
ROOMY = {"max_model_len": 128, "num_blocks": 400}


def traffic(**grammar):
    return [
        Sequence([1, 2, 3], PLAIN),
        Sequence([2, 3], PENALISED),
        Sequence([4], PLAIN, constraint=NoRepeats(**grammar)),
        Sequence([5, 5], PENALISED, constraint=NoRepeats(**grammar)),
    ]


def outputs(seqs):
    return [seq.output_ids for seq in seqs]


@pytest.fixture(scope="module")
def one_at_a_time():
    return outputs(serve(make_scheduler(**ROOMY)[0], *traffic()))


@pytest.mark.parametrize("kept_edits", [0, 2, VOCABULARY])
def test_penalties_and_grammars_get_a_token_every_step(one_at_a_time, kept_edits):
    scheduler, worker = make_scheduler(in_flight=2, kept_edits=kept_edits, **ROOMY)
    seqs = serve(scheduler, *traffic())
    assert outputs(seqs) == one_at_a_time
    assert [len(seq.output_ids) for seq in seqs] == [100] * 4
    assert (len(worker.plans), worker.reads, worker.idle_reads) == (100, 100, 1)


def test_a_large_batch_is_given_the_draws_of_small_ones():
    def draws(size):
        scheduler, worker = make_scheduler(
            max_seqs=size, max_logit_rows=size, max_tokens=200, **ROOMY
        )
        settings = [
            Sampling(1, temperature=i % 7 / 3, top_k=i, top_p=1 - i / 99, min_p=i / 200, seed=i)
            for i in range(48)
        ]
        serve(scheduler, *(Sequence([1] * (1 + s.seed % 3), s) for s in settings))
        return [row for plan in worker.plans for row in plan.sampling.tolist()], len(worker.plans)

    assert draws(48) == (draws(4)[0], 1)


def test_plain_requests_are_submitted_whole():
    scheduler, worker = make_scheduler(in_flight=2, **ROOMY)
    serve(scheduler, Sequence([1], replace(PLAIN, logit_bias={2: 1.0}, min_tokens=9)))
    assert (worker.early_plans, worker.idle_reads) == (0, 1)


def test_a_plan_carries_one_change_for_each_penalised_sequence():
    scheduler, worker = make_scheduler(in_flight=2, kept_edits=VOCABULARY, **ROOMY)
    serve(scheduler, Sequence(range(VOCABULARY), PENALISED), Sequence([0, 1], PENALISED))
    assert [len(plan.kept_edits.index) for plan in worker.plans] == [VOCABULARY + 2] + [2] * 99
    assert not any(plan.edits for plan in worker.plans)


def test_kept_edits_have_the_bits_of_those_that_are_sent():
    random, kept = Random(0), {}
    sampling = replace(PENALISED, logit_bias={3: 0.3, 9: -1e-3}, frequency_penalty=0.123456789)
    editor = LogitEditor(sampling, [1, 2, 3])
    for generated in range(300):
        edits = PlanEdits(64)
        edits.keep(0, editor, generated, 0)
        changes = edits.kept()
        for (_, entry, token), values in zip(changes.index, changes.values, strict=True):
            kept[entry] = token, values.tobytes()
        wanted = [(t, v.tobytes()) for t, v in zip(*editor.edits(generated), strict=True)]
        assert [kept[entry] for entry in range(changes.rows[0, 2])] == wanted
        editor.observe(random.randrange(20))


@pytest.mark.parametrize("tables", [(FULL,), (Retention(window=2),), (FULL, RECURRENT)])
def test_a_late_mask_holds_up_its_own_sequence_alone(one_at_a_time, tables):
    scheduler, worker = make_scheduler(in_flight=2, tables=tables, block_size=1, **ROOMY)
    plain, penalised, *slow = seqs = traffic(delay=lambda count: 3 * (count % 10 == 0))
    for seq in seqs:
        scheduler.add(seq)
    for _ in range(100):
        scheduler.step()
    assert (plain.finish_reason, penalised.finish_reason) == ("length", "length")
    assert worker.idle_reads <= 1
    # Each late mask costs the step that ran ahead, and three. A recurrent model then stops that.
    least = 40 if RECURRENT in tables else 70
    assert all(least <= len(seq.output_ids) < 100 for seq in slow)
    serve(scheduler)
    assert outputs(seqs) == one_at_a_time
    again = worker.computed_tokens - sum(len(seq.tokens) - 1 for seq in seqs)
    assert again <= len(slow) * (12 if RECURRENT in tables else 9)


@pytest.mark.parametrize("how", ["abort", "error"])
def test_a_sequence_may_end_while_its_next_step_runs(one_at_a_time, how):
    def fail():
        raise EngineError("too hard")

    scheduler, _ = make_scheduler(in_flight=2, kept_edits=VOCABULARY, **ROOMY)
    *others, ended = seqs = traffic()
    for seq in seqs:
        scheduler.add(seq)
    for _ in range(7):
        scheduler.step()
    if how == "abort":
        scheduler.finish(ended)
    else:
        ended.constraint.ready = fail
    serve(scheduler)
    assert (ended.finish_reason, ended.output_ids) == (how, one_at_a_time[-1][:7])
    assert outputs(others) == one_at_a_time[:-1]
    assert scheduler.pool.used == 0


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 100), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("tables", properties.TABLES)
def test_running_ahead_survives_preemption_aborts_and_lost_workers(tables, seeds):
    """The traffic of the property test, with a grammar for every other request."""
    early = 0
    for seed in seeds:
        random = Random(f"ahead {tables} {seed}")
        machine = properties.random_machine(random, properties.TABLES[tables])
        machine |= {"in_flight": 2, "stages": 1}
        if machine["speculation"]:  # So that it is now on, now off.
            machine["speculation"] = {**properties.SPECULATIONS[1], "disable_by_batch_size": 2}
        scheduler, worker = make_scheduler(max_model_len=properties.CONTEXT, **machine)
        requests = [properties.random_request(random, grammars=0.5) for _ in range(8)]
        requests = [request for request in requests if not scheduler.refusal(request.seq)]
        try:
            properties.serve(scheduler, worker, requests, random)
            for request in requests:
                properties.check(request, machine["rope_switch"])
        except Exception as error:
            error.add_note(f"seed {seed}: {machine}")
            raise
        early += worker.early_plans
    assert early > 5 * len(seeds)
