"""Whatever the limits and the traffic, each sequence gets what it would get from a plain loop."""

from collections import Counter
from dataclasses import asdict, dataclass
from itertools import chain
from random import Random

import numpy as np
import pytest

from engine.plugin import Retention
from engine.plugin.plan import SHORT_ROPE, most_blocks
from engine.scheduler import ImageSpan, Sampling, Sequence, snapshots
from engine.scheduler.sampling import mix
from tests.scheduler.fake_disk import FakeDisk
from tests.scheduler.fake_worker import (
    FULL,
    RECURRENT,
    VOCABULARY,
    WorkerDiedError,
    draw,
    logits_after,
    make_scheduler,
    text_of,
)

CONTEXT = 24
GROUPS = [object()] * 3 + [object()]


class NoRepeats:
    """A grammar in which no token follows itself. The mask after an odd token is a step late."""

    def __init__(self):
        self.mask = np.array([-1], np.int32)

    def advance(self, token):
        self.token, self.late = token, token % 2
        return False

    def ready(self):
        late, self.late = self.late, False
        if not late:
            self.mask = np.array([~(1 << self.token)], np.int32)
        return not late


def given(tokens, extras, switch):
    """The text as the model is given it, when these are all the tokens that there are."""
    short = {SHORT_ROPE: 1} if switch and len(tokens) <= switch else {}
    return text_of(tokens, extras["token_inputs"] | short, extras["images"])


def plain_loop(prompt, s, constrained, extras, switch):
    output = []
    while len(output) < s.max_tokens and len(prompt + output) < CONTEXT:
        logits = logits_after(given(prompt + output, extras, switch))
        for token in range(VOCABULARY):
            if token in prompt + output:
                logits[token] *= s.repetition_penalty ** (-1 if logits[token] > 0 else 1)
            logits[token] += s.logit_bias.get(token, 0) - s.frequency_penalty * output.count(token)
            logits[token] -= s.presence_penalty * (token in output)
            too_soon = token in s.stop_token_ids and len(output) < s.min_tokens
            if too_soon or (constrained and output[-1:] == [token]):
                logits[token] = -np.inf
        uniform = np.float32((mix(mix(s.seed, 0), len(prompt + output)) >> 40) / 2**24)
        output.append(draw(logits, uniform) if s.temperature else int(logits.argmax()))
        if output[-1] in s.stop_token_ids:
            return output, "stop"
    return output, "length"


def rarely(random, value, usual):
    return value if random.random() < 0.25 else usual


@dataclass
class Request:
    seq: Sequence
    prompt: list
    extras: dict
    arrives: int
    aborts_after: int | None


def random_request(random, grammars=0.25):
    own = [random.randrange(VOCABULARY) for _ in range(random.randint(1, 6))]
    prompt = ([3, 0, 3, 0] * 3)[: random.randint(0, 12)] + own
    types = (np.arange(len(prompt)) >= random.choice([2, 9])).astype(np.int32)
    start, whole = random.choice([1, 6]), random.random() < 0.5
    image = ImageSpan(
        start, 4, random.choice([b"a", b"b"]) * (1 + whole), np.zeros(4 * whole), whole
    )
    extras = {
        "token_inputs": rarely(random, random.choice([{"types": types}, {"adapters": 2}]), {}),
        "images": rarely(random, [image] if len(prompt) >= start + 4 else [], []),
    }
    pooling = random.random() < 0.1
    sampling = Sampling(
        max_tokens=rarely(random, random.choice([5, 2, 1, 0]), random.choice([20, 12])),
        min_tokens=rarely(random, 3, 0),
        stop_token_ids=rarely(random, frozenset({1, 4}), frozenset()),
        temperature=rarely(random, 1.0, 0.0),
        seed=random.randrange(4),
        repetition_penalty=rarely(random, 2.0, 1.0),
        presence_penalty=rarely(random, 0.5, 0.0),
        frequency_penalty=rarely(random, 0.25, 0.0),
        logit_bias=rarely(random, {1: 6.0, 2: -1.0}, {}),
        logprobs=random.choice([None, 0, 2]),
        prompt_logprobs=rarely(random, 1, None),
    )
    seq = Sequence(
        prompt,
        Sampling() if pooling else sampling,
        cache_salt=rarely(random, "salt", ""),
        constraint=NoRepeats() if not pooling and random.random() < grammars else None,
        pooling=pooling,
        **extras,
    )
    arrives = random.choice([0, 0, 0, 1, 2, 5, 9, 30, 45])
    return Request(seq, prompt, extras, arrives, random.choice([None] * 8 + [0, 1, 3, 7]))


TABLES = {
    "full": (FULL,),
    "window": (Retention(window=5),),
    "mixed": (FULL, Retention(window=2), Retention(chunk=6), Retention(chunk=8)),
    "recurrent": (RECURRENT, RECURRENT, Retention(window=7)),
    "hybrid": (FULL, FULL, RECURRENT),
}
SPECULATIONS = [None, {"method": "ngram", "prompt_lookup_min": 1}, {"model": "draft"}]


def random_machine(random, tables):
    size = random.choice([1, 2, 4])
    least = sum(most_blocks(table, CONTEXT, size) for table in tables)
    return {
        "tables": tables,
        "block_size": size,
        "num_blocks": least + random.choice([0, 3, 12, 20, 30]) * len(tables),
        "host_blocks": random.choice([0, 2, 9, 200, 200]),
        "max_tokens": rarely(random, random.choice([4, 1]), random.choice([64, 9])),
        "max_seqs": rarely(random, random.choice([3, 1]), 8),
        "max_logit_rows": rarely(random, random.choice([4, 1]), 16),
        "mixed": rarely(random, False, True),
        "in_flight": random.choice([2, 1]),
        "stages": rarely(random, random.choice([2, 3]), 1),
        "prefix_caching": rarely(random, False, True),
        "state_caching": random.choice(["none", "align", "align", "all", "all"]),
        "rope_switch": random.choice([None, None, 8, 13]),
        "speculation": random.choice(SPECULATIONS[: 2 if RECURRENT in tables else None]),
        "kept_edits": random.choice([0, 3, VOCABULARY]),
    }


def serve(scheduler, worker, traffic, random):
    seqs, progress, idle_steps = [request.seq for request in traffic], None, 0
    crashes = set(rarely(random, random.sample(range(60), 3), ()))
    calls, pressure = iter(range(10**9)), random.choice([0, 0.3, 0.6])
    worker.dies = lambda plan: next(calls) in crashes
    for clock in range(len(seqs) * CONTEXT * 8):
        for request in traffic:
            if clock == request.arrives:
                scheduler.add(request.seq)
            if clock - request.arrives == request.aborts_after:
                scheduler.finish(request.seq)
        before = {seq: (len(seq.tokens), seq.finish_reason) for seq in seqs}
        # By itself, traffic this light would seldom cause a preemption.
        pool, pressed = scheduler.pool, len(scheduler.running) > 1 and random.random() < pressure
        taken = [pool.allocate() for _ in range(pool.free * pressed)]
        try:
            changed = scheduler.step()
        except WorkerDiedError:
            worker.restart()
            scheduler.reset(alone=random.choice([scheduler.in_flight, ()]))
            changed = []
        pool.release(taken)
        news = {seq for seq in seqs if before[seq] != (len(seq.tokens), seq.finish_reason)}
        assert (set(changed), len(changed)) == (news, len(news))
        held = {block for seq in seqs for table in seq.blocks for block in table.values()}
        held |= {c[0] for cs in scheduler._kv._copies._copies.values() for c in cs if c[0] >= 0}
        spares = scheduler._kv.guess_states._spares.values()
        held |= {block for each in spares for blocks in each for block in blocks.values()}
        assert scheduler.pool.used == len(held)
        # A prompt may have to wait for blocks until the shorter ones that passed it have ended.
        decoding = (seq for seq in scheduler.running if seq not in scheduler._batch.prefilling)
        oldest = next(chain(decoding, scheduler.running, scheduler._batch.waiting), None)
        state = oldest and (oldest, oldest.computed, len(oldest.tokens))
        idle_steps = idle_steps + (not pressed) if state and state == progress else 0
        assert idle_steps <= (40 if worker.disk else 5), "the oldest sequence is not advancing"
        progress = state
        if clock > 45 and not scheduler.busy:
            break
    assert not scheduler.busy
    assert scheduler.pool.used == 0


def check(request, switch):
    seq, prompt, extras = request.seq, request.prompt, request.extras
    if seq.pooling:
        assert not seq.output_ids
        if seq.finish_reason != "abort":
            assert seq.pooled.tolist() == logits_after(given(prompt, extras, switch)).tolist()
        return
    expected, reason = plain_loop(prompt, seq.sampling, seq.constraint is not None, extras, switch)
    if seq.finish_reason == "abort":
        assert seq.output_ids == expected[: len(seq.output_ids)]
        return
    assert (seq.output_ids, seq.finish_reason) == (expected, reason)
    tokens = prompt + expected
    texts = (
        given(tokens[: max(i, len(prompt))], extras, switch)[:i] for i in range(1, len(tokens))
    )
    scores = [(t, logits_after(text)[t]) for t, text in zip(tokens[1:], texts, strict=True)]
    for found, top, wanted in [
        (seq.prompt_logprobs, seq.sampling.prompt_logprobs, scores[: len(prompt) - 1]),
        (seq.logprobs, seq.sampling.logprobs, scores[len(prompt) - 1 :]),
    ]:
        assert [(s.token, s.logprob) for s in found] == ([] if top is None else wanted)
        assert all(len(s.top_ids) == len(s.top_logprobs) == top for s in found)


@pytest.mark.parametrize(
    "seeds", [range(50), pytest.param(range(50, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("tables", TABLES)
def test_no_sequence_is_harmed_or_starved_and_no_block_leaks(tables, seeds, monkeypatch):
    monkeypatch.setattr(snapshots, "_REPLY_OPENING", 2)
    monkeypatch.setattr(snapshots, "_LEAST_GAIN", 1)
    seen, disks = Counter(), {}
    for seed in seeds:
        random = Random(f"{tables} {seed}")
        machine = random_machine(random, TABLES[tables])
        if machine["prefix_caching"] and machine["state_caching"] != "none" and seed % 2:
            # It outlives the scheduler, as it does a server. A draft model's KV is in its pages.
            model = machine["block_size"], machine["speculation"] == SPECULATIONS[-1]
            machine["disk"] = disks.setdefault(model, FakeDisk(late=0.2, damaged=0.1))
        if seed % 5 == 0 and machine["speculation"] != SPECULATIONS[-1]:
            machine |= {"speculation": {"method": "mtp"}, "predicts": True}
        scheduler, worker = make_scheduler(max_model_len=CONTEXT, **machine)
        traffic = [random_request(random) for _ in range(random.randint(5, 9))]
        for request in traffic:
            request.seq.group = random.choice([*GROUPS, request.seq.group])
        traffic = [request for request in traffic if not scheduler.refusal(request.seq)]
        try:
            serve(scheduler, worker, traffic, random)
            for request in traffic:
                check(request, machine["rope_switch"])
        except Exception as error:
            error.add_note(f"seed {seed}: {machine}")
            raise
        seen.update(asdict(scheduler.counts), hits=scheduler.counts.cached_tokens)
        seen.update(preemptions=scheduler.counts.preemptions, early_plans=worker.early_plans)
        seen.update(kept_edits=sum(plan.kept_edits is not None for plan in worker.plans))
        if RECURRENT in TABLES[tables]:
            seen.update(copies=sum(plan.copies is not None for plan in worker.plans))
    rare = {name for name, count in seen.items() if count < 10}
    excused = (
        {"drafts", "draft_tokens", "accepted_tokens"} if RECURRENT in TABLES[tables] else set()
    )
    assert rare <= excused, f"the traffic does not reach all that it should: {seen}"
