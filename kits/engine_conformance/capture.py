"""What the replay check needs of a graph wrapper: its limits, its buckets, and steps for them."""

from collections.abc import Iterator
from dataclasses import astuple
from itertools import chain, zip_longest

import numpy as np

from engine.plugin import Attention, Axis, Bucket, Device, GraphWrapper, Limits, Ops, StepPlan
from engine.worker.buffers import Addressing, StepBuffers
from engine_conformance.case import Declined, expect
from engine_conformance.plans import make_plan
from engine_conformance.tiny_model import VOCABULARY

INPUT_AXES: dict[str, Axis] = {
    "token_ids": "tokens",
    "positions": "tokens",
    "logit_rows": "logit_rows",
}


class Capture:
    """Raises `Declined` if the device captures nothing."""

    def __init__(self, device: Device, ops: Ops, attention: Attention, quick: bool) -> None:
        self.device, self.ops, self.attention, self.quick = device, ops, attention, quick
        block, wrapper = attention.block_size, device.graph_wrapper(ops, [attention])
        self.several_outputs = wrapper.several_outputs
        self._asked = asked = Limits(24, 3, 3, block + 24) if quick else Limits(45, 4, 7, 600)
        self.limits = limits = wrapper.constrain(asked)
        wider = any(new > old for new, old in zip(astuple(limits), astuple(asked), strict=True))
        expect(not wider, f"constrain widens {asked} to {limits}")
        self.buckets = sorted(wrapper.buckets(limits), key=astuple, reverse=True)
        if not self.buckets:
            raise Declined("it lists no buckets, so every step runs eagerly")
        for bucket in self.buckets:
            expect(Bucket.largest(limits).holds(bucket), f"{bucket} is larger than {limits} allow")
        self.blocks = limits.max_seqs * -(-limits.max_model_len // block)

    def new_wrapper(self) -> GraphWrapper:
        """One that has been asked all that a worker asks before its first capture."""
        wrapper = self.device.graph_wrapper(self.ops, [self.attention])
        wrapper.buckets(wrapper.constrain(self._asked))
        return wrapper

    def new_buffers(self) -> StepBuffers:
        return StepBuffers(self.device, self.limits, [Addressing(self.attention.block_size)])

    def script(self) -> list[tuple[Bucket, StepPlan]]:
        """Buckets take turns, as they share the buffers and may share an arena."""
        plans = [[(bucket, plan) for plan in self.plans(bucket)] for bucket in self.buckets]
        return [entry for entry in chain(*zip_longest(*plans)) if entry]

    def plans(self, bucket: Bucket) -> Iterator[StepPlan]:
        """Steps that are nearly empty, full, and in between, each with lengths of its own."""
        random, block = np.random.default_rng(astuple(bucket)), self.attention.block_size
        total, width = self.blocks, -(-bucket.context // block)
        for fill in (0.0, 1.0, 0.5) if self.quick else (0.0, 1.0, 0.5, 0.0, 0.8, 0.3):
            tokens = max(1, round(fill * bucket.tokens))
            seqs = min(tokens, max(1, round(fill * bucket.seqs)))
            counts = 1 + random.multinomial(tokens - seqs, random.dirichlet(np.ones(seqs)))
            counts = counts.clip(max=min(bucket.query_len, bucket.context))
            if counts.max() > 1 and not self.limits.mixed_batches:
                counts = counts[[counts.argmax()]]
            lengths = random.integers(counts, bucket.context + 1)
            # The first sequence reads the cache's first and last slots, where stray writes land.
            lengths[0] = min(block + 1 + counts[0] + random.integers(3), bucket.context)
            order = [total - 1, 0, *random.permutation(np.arange(1, total - 1))]
            tables = np.array(order[: len(counts) * width]).reshape(-1, width)
            ids = random.integers(VOCABULARY, size=counts.sum())
            others = random.permutation(np.arange(counts[0], len(ids)))
            rows = [counts[0] - 1, *others, *range(counts[0] - 1)][
                : 1 + int(fill * bucket.logit_rows)
            ]
            rows = sorted(rows[: bucket.logit_rows])
            yield make_plan(counts.tolist(), lengths.tolist(), tables, ids, rows)
