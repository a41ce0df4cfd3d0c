"""A worker whose "model" is a hash, and that checks each plan and all that it reads.

A KV slot or a recurrent state holds the whole text that led to it, so one that is stale, that was
handed on too soon or that was never written cannot pass for the right one. A text is a tuple with
an item for each position: the token, and what else the model was given there.
"""

import zlib
from collections import deque
from dataclasses import fields

import numpy as np

from engine.discovery.speculative import SpeculativeConfig
from engine.plugin import Capacity, Limits, Retention, StepOutput
from engine.scheduler import Sampling, Scheduler, Sequence
from engine.scheduler.disk_tier import Disk

VOCABULARY = 6
FULL, RECURRENT = Retention(), Retention(recurrent=True)
_LATE_FIELDS = {"kept_edits", "edits", "masks"}


class WorkerDiedError(Exception):
    pass


def text_of(tokens, token_inputs=None, images=()):
    """What a worker should come to see of a sequence."""
    items = [[token] for token in tokens]
    for name, values in sorted((token_inputs or {}).items()):
        values = values.tolist() if np.ndim(values) else [values]
        values += values[-1:] * len(tokens)
        for item, value in zip(items, values, strict=False):
            item += [name, value] if value else []
    for image in images:
        for row in range(image.length):
            items[image.start + row] += [image.digest, row]
    return tuple(map(tuple, items))


def logits_after(text, draft=False):
    digest = zlib.crc32(repr(text).encode())
    if draft and digest % 5 == 0:
        digest //= 7
    return np.array([(digest >> 5 * i) % 32 - 16 for i in range(VOCABULARY)], np.float32) / 4


def draw(logits, uniform):
    weights = np.exp(logits - logits.max()).cumsum()
    return int(np.argmax(weights > uniform * weights[-1]))


def make_scheduler(
    *,
    block_size=4,
    num_blocks=64,
    max_tokens=32,
    max_seqs=16,
    max_logit_rows=16,
    max_model_len=64,
    mixed=True,
    whole_prompts=False,
    in_flight=1,
    prefix_caching=True,
    state_caching="align",
    speculation=None,
    disk=None,
    forced=True,
    bytes_per_hour=2**50,
    block_bytes=0,
    **capacity,
):
    limits = Limits(
        max_tokens,
        max_seqs,
        max_logit_rows,
        max_model_len,
        mixed_batches=mixed,
        whole_prompts=whole_prompts,
    )
    sizes = block_size, num_blocks, 0, block_bytes, in_flight
    worker = FakeWorker(Capacity(limits, *sizes, {}, disk_cache=bool(disk), **capacity), disk)
    speculation = speculation and SpeculativeConfig.parse(speculation)
    worker.scheduler = Scheduler(
        worker.capacity,
        worker.submit,
        prefix_caching,
        submit_early=worker.submit_early,
        state_caching=state_caching,
        speculation=speculation,
        disk=disk and Disk(worker.transfer, bytes_per_hour, forced),
        clock=lambda: worker.seconds,
    )
    return worker.scheduler, worker


def serve(scheduler, *seqs):
    for seq in seqs:
        scheduler.add(seq)
    while scheduler.busy:
        scheduler.step()
    return seqs


def run(scheduler, prompts, salt="", **sampling):
    return serve(scheduler, *(Sequence(p, Sampling(**sampling), cache_salt=salt) for p in prompts))


class FakeWorker:
    """A plan runs only when its result is read: as late as a device might run it."""

    def __init__(self, capacity, disk=None):
        self.capacity, self.disk = capacity, disk
        self.scheduler = None
        self.plans = []
        self._guessed = set()  # The texts that have ended in a guess.
        self.most_in_flight = 0
        self.seconds, self.token_seconds = 0.0, 0.08  # A step takes 1, and this for each token.
        self.early_plans = self.reads = self.idle_reads = 0  # Idle: with no step behind it.
        self.poisoned = None  # Sequences that start with this token get NaN logits.
        self.dies = lambda plan: False  # Asked when a plan is submitted, and when it is read.
        self.restart()

    def restart(self):
        self._queue = deque()
        self._outputs = deque()  # Of the queued plans that a transfer has waited for.
        self._pages, self._host = {}, {}  # Block: its table, and {(draft, offset): text}.
        self._previous = []
        self._early = self._last = None
        self._unfollowed = False
        self._lists = {}  # (List, entry): token, penalty, bias.

    @property
    def computed_tokens(self):
        return sum(len(plan.token_ids) for plan in self.plans if not plan.draft)

    def submit_early(self, plan):
        if self.dies(plan):
            raise WorkerDiedError
        assert self._early is None
        assert len(self._queue) == 1 < self.capacity.steps_in_flight
        assert [getattr(plan, name) for name in _LATE_FIELDS] == [None] * 3
        self._check_states(plan)
        self._early = plan
        self.early_plans += 1

    def submit(self, plan):
        if self.dies(plan):
            raise WorkerDiedError
        early, self._early = self._early, None
        for name in {field.name for field in fields(plan)} - _LATE_FIELDS if early else ():
            assert getattr(plan, name) is getattr(early, name), "another plan was begun"
        self._queue.append(plan)
        self.plans.append(plan)
        self.most_in_flight = max(self.most_in_flight, len(self._queue))
        assert len(self._queue) <= max(self.capacity.steps_in_flight, self.capacity.stages)
        if not (early or plan.draft):
            self._check_states(plan)
        return self

    def _check_states(self, plan):
        for table, kind in enumerate(self.capacity.tables):
            if kind.recurrent:
                for blocks, span in zip(plan.block_tables[table], _spans(plan), strict=True):
                    written = {blocks[p // self.capacity.block_size] for p in span}
                    assert not written & self.scheduler.pool._key_of.keys(), "a cached state"

    def transfer(self, transfers):
        assert self._early is None, "a wrapper may not have passed that step on"
        assert not self._unfollowed, "a page would lack the predictor's KV"
        self._outputs.extend(map(self._run, list(self._queue)[len(self._outputs) :]))
        self._copy(transfers)
        return self.disk.transfer(transfers, self._pages, self._guessed)

    def result(self):
        plan = self._queue.popleft()
        return self._outputs.popleft() if self._outputs else self._run(plan)

    def _run(self, plan):
        if self.dies(plan):
            raise WorkerDiedError
        self.reads += 1
        self.seconds += (1 + self.token_seconds * len(plan.token_ids)) * (0.3 if plan.draft else 1)
        self.idle_reads += not (self._queue or self._early)
        self._check_limits(plan)
        self._copy(plan)
        predicts = plan.draft and self.capacity.predicts
        contexts = self._predict(plan) if predicts else self._forward(plan)
        assert predicts or not self._unfollowed, "the predictor has missed a step"
        self._last, self._unfollowed = (plan, contexts), self.capacity.predicts and not predicts
        self._guessed.update(contexts[row] for row in _guess_states(plan))
        logits = np.array([logits_after(contexts[row], plan.draft) for row in plan.logit_rows])
        self._previous = tokens = self._sample(plan, logits.copy())
        for i, row in enumerate(plan.logit_rows):
            if contexts[row][0][0] == self.poisoned:
                tokens[i] = -1
        if plan.num_logprobs is None or not len(tokens):
            return StepOutput(tokens, pooled=logits)
        top = np.argsort(-logits, kind="stable")[:, : plan.num_logprobs]
        chosen = logits[np.arange(len(tokens)), tokens]
        return StepOutput(
            tokens,
            logprobs=chosen,
            top_ids=top,
            top_logprobs=np.take_along_axis(logits, top, 1),
            pooled=logits,
        )

    def _check_limits(self, plan):
        limits, counts = self.capacity.limits, np.diff(plan.query_starts)
        assert 0 < len(plan.token_ids) == counts.sum() <= limits.max_tokens
        assert len(plan.seq_lens) + len(_guess_states(plan)) <= limits.max_seqs
        assert len(plan.logit_rows) <= limits.max_logit_rows
        assert counts.min() > 0
        assert plan.seq_lens.max() <= limits.max_model_len
        assert limits.mixed_batches or len(counts) == 1 or counts.max() == 1
        assert plan.token_ids.min() >= 0 or not (plan.draft or self.capacity.stages > 1)
        if limits.whole_prompts:
            assert counts.tolist() == plan.seq_lens.tolist()
            assert len(plan.logit_rows) == len(counts)
        for kind, table in zip(self.capacity.tables, plan.block_tables, strict=True):
            assert -kind.recurrent <= table.min() <= table.max() < self.capacity.num_blocks
        for image in plan.images:  # The pixels of a whole one say how many tokens it has.
            assert len(image.pixels) in (0, len(image.tokens)), "a whole image is split"

    def _copy(self, plan):
        for copies, (source, target), (start, end) in [
            (plan.saves, (self._pages, self._host), (1, 2)),
            (plan.loads, (self._host, self._pages), (2, 1)),
        ]:
            if copies is not None:
                assert len(set(copies[:, end])) == len(copies), "two copies go to one block"
                assert copies[:, 2].max() < self.capacity.host_blocks
                for copy in copies.tolist():
                    table, slots = source[copy[start]]
                    assert table == copy[0]
                    target[copy[end]] = table, dict(slots)
        for source, target in () if plan.copies is None else plan.copies.tolist():
            table, slots = self._pages[source] if source >= 0 else (None, {})
            self._pages[target] = table, dict(slots)

    def _items(self, plan):
        items = [
            [t if t >= 0 else max(0, int(self._previous[-1 - t]))] for t in plan.token_ids.tolist()
        ]
        for name, values in sorted(plan.token_inputs.items()):
            for item, value in zip(items, values.tolist(), strict=True):
                item += [name, value] if value else []
        for image in plan.images:
            for row, index in enumerate(image.tokens.tolist(), image.first_row):
                items[index] += [image.digest, row]
        return list(map(tuple, items))

    def _forward(self, plan):
        """Returns the text up to each token. Table 0 must hold the position before a step."""
        size, kinds, items = self.capacity.block_size, self.capacity.tables, self._items(plan)
        tables, spans = [table.tolist() for table in plan.block_tables], _spans(plan)

        def slot(table, seq, position):
            offset = None if kinds[table].recurrent else position % size
            return tables[table][seq][position // size], (plan.draft, offset)

        def read(table, seq, position):
            block, key = slot(table, seq, position)
            owner, slots = self._pages[block]
            assert owner == table, "another table's block is read"
            return slots[key]

        states = {
            (table, seq): (slot(table, seq, span[0] - 1)[0], read(table, seq, span[0] - 1))
            for table, kind in enumerate(kinds)
            for seq, span in enumerate(spans)
            if kind.recurrent and span[0]
        }
        texts, writers, spares = [], {}, _guess_states(plan)
        for seq, (span, at) in enumerate(zip(spans, plan.query_starts.tolist(), strict=False)):
            before = read(0, seq, span[0] - 1) if span[0] else ()
            texts.append(text := (*before, *items[at : at + len(span)]))
            assert len(text) == span.stop, "wrong KV is read"
            for table in range(len(kinds)):
                for position in span:
                    block, key = slot(table, seq, position)
                    if kinds[table].recurrent and (row := at + position - span[0]) in spares:
                        block = spares[row][table]
                        assert block not in writers, "a guess's state is not kept apart"
                    assert block >= 0 or position != span[-1], "the last state is not stored"
                    if block >= 0:
                        assert writers.setdefault(block, (table, seq)) == (table, seq)
                        if self._pages.get(block, (None,))[0] != table:
                            self._pages[block] = table, {}
                        self._pages[block][1][key] = text[: position + 1]
        for reader, (block, state) in states.items():
            assert writers.get(block, reader) == reader, "a state is read while it is written"
            assert state == texts[reader[1]][: spans[reader[1]][0]], "a wrong state is read"
        for table, kind in enumerate(kinds):
            for seq, span in enumerate(spans if not kind.recurrent else ()):
                first = max(span[0] + 1 - kind.window, 0) if kind.window else 0
                first = span[0] // kind.chunk * kind.chunk if kind.chunk else first
                for position in range(first, span.stop):
                    assert read(table, seq, position) == texts[seq][: position + 1], "wrong KV"
        return [text[: p + 1] for text, span in zip(texts, spans, strict=True) for p in span]

    def _predict(self, plan):
        """A predictor has no texts of its own: it goes on from those of the plan before."""
        last, texts = self._last
        if plan.follows_rows is None:
            assert (last.draft, plan.block_tables) == (False, last.block_tables)
        else:
            texts = [texts[row] for row in last.logit_rows[plan.follows_rows]]
            assert (last.draft, [len(text) for text in texts]) == (True, plan.seq_lens.tolist())
        return [(*text, item) for text, item in zip(texts, self._items(plan), strict=True)]

    def _edits(self, plan):
        if kept := plan.kept_edits:
            assert len({(place, entry) for place, entry, _ in kept.index}) == len(kept.index)
            for (place, entry, token), values in zip(kept.index, kept.values, strict=True):
                assert place < self.capacity.limits.max_seqs
                assert entry < self.capacity.kept_edits
                self._lists[place, entry] = token, *values
            for row, place, count in kept.rows:
                yield from ((row, *self._lists[place, entry]) for entry in range(count))
        if edits := plan.edits:
            for pair, values in zip(edits.index, edits.values, strict=True):
                yield *pair, *values

    def _sample(self, plan, logits):
        edits = list(self._edits(plan))
        assert len({edit[:2] for edit in edits}) == len(edits)
        for row, token, penalty, bias in edits:
            x = logits[row, token]
            logits[row, token] = (x / penalty if x > 0 else x * penalty) + bias
        if plan.masks is not None:
            for row, bits in zip(plan.masks.rows, plan.masks.bits, strict=True):
                logits[row, (bits[0] >> np.arange(VOCABULARY)) & 1 == 0] = -np.inf
        tokens = np.zeros(len(logits), np.int32)
        for row, values in enumerate(logits):
            if plan.targets is not None and plan.targets[row] >= 0:
                tokens[row] = plan.targets[row]
            elif plan.sampling is not None and plan.sampling[row, 0]:
                tokens[row] = draw(values, plan.sampling[row, 4])
            else:
                tokens[row] = values.argmax()
        return tokens


def _spans(plan):
    counts = np.diff(plan.query_starts).tolist()
    return [range(stop - n, stop) for stop, n in zip(plan.seq_lens.tolist(), counts, strict=True)]


def _guess_states(plan):
    rows = [] if plan.guess_states is None else plan.guess_states.tolist()
    return {index: blocks for index, *blocks in rows}
