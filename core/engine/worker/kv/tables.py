"""Dealing layers out to block tables, so that a page of any table takes about the same bytes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.plugin import AttentionSpec, Retention

_TABLE_COST = 0.02  # One more table costs the host about as much as this share of memory is worth.
_MOST_TABLES = 10  # for one kind of layer
_STATE_SLACK = 1.1  # Each table costs a sequence a page, which a slightly smaller one cannot repay.
_STATE_SPACING = 256  # Tokens between the recurrent states that can be cached, where we may choose.


@dataclass(frozen=True)
class Tables:
    retentions: tuple[Retention, ...]
    of_layer: tuple[int, ...]
    """Each layer's table."""
    least_tokens: int
    """How many tokens of KV would fill a page that holds a recurrent state."""


class _Kind(NamedTuple):
    """What the layers behind one table have in common."""

    retention: Retention
    compressed: bool = False


def plan_tables(layers: Sequence[AttentionSpec]) -> Tables:
    """It depends on the whole model's shape alone, so that every worker comes to the same."""
    sizes = [_nominal_bytes(layer) for layer in layers]
    classes: dict[_Kind, list[int]] = defaultdict(list)
    for index, layer in enumerate(layers):
        window = None if layer.kind == "encoder" else layer.window  # Its texts are in one step.
        retention = Retention(window, layer.chunk, layer.recurrent)
        classes[_Kind(retention, layer.compression > 1)].append(index)

    def deal(members: list[int], count: int) -> tuple[int, list[int]]:
        """The largest table's bytes, and each member's table."""
        loads, places = [0] * count, []
        for member in members:
            places.append(loads.index(min(loads)))
            loads[places[-1]] += sizes[member]
        return max(loads), places

    def fewest(members: list[int], most_bytes: float) -> int:
        counts = range(1, min(len(members), _MOST_TABLES) + 1)
        return min(counts, key=lambda count: max(deal(members, count)[0], most_bytes))

    def layout(most_bytes: int) -> tuple[float, int, dict[_Kind, int]]:
        counts = {kind: fewest(members, most_bytes) for kind, members in paged.items()}
        page = max(deal(paged[kind], count)[0] for kind, count in counts.items())
        # Every kind counts alike: in a long context, a few full layers hold most of the pages.
        taken = (page * counts[kind] / sum(sizes[i] for i in paged[kind]) for kind in paged)
        return sum(taken) / len(paged) + _TABLE_COST * sum(counts.values()), page, counts

    paged = {kind: members for kind, members in classes.items() if not kind.retention.recurrent}
    candidates = {deal(m, count)[0] for m in paged.values() for count in range(1, _MOST_TABLES + 1)}
    if any(kind.compressed for kind in paged):
        # Such keys are small beside a window's, yet they alone grow: take the least page there is.
        candidates = {max(deal(members, _MOST_TABLES)[0] for members in paged.values())}
    layouts = (layout(size) for size in sorted(candidates))
    _, token_bytes, counts = min(layouts, key=lambda each: each[0], default=(0, 0, {}))
    least_tokens = 1
    if states := classes.get(kind := _Kind(Retention(recurrent=True))):
        states.sort(key=lambda index: -sizes[index])  # The small ones then fill the gaps.
        enough = max(token_bytes * _STATE_SPACING, _STATE_SLACK * deal(states, _MOST_TABLES)[0])
        count = counts[kind] = fewest(states, enough) if paged else 1
        least_tokens = -(-deal(states, count)[0] // token_bytes) if paged else _STATE_SPACING

    retentions: list[Retention] = []
    of_layer = {}
    for kind, count in counts.items():
        for member, place in zip(classes[kind], deal(classes[kind], count)[1], strict=True):
            of_layer[member] = len(retentions) + place
        retentions += [kind.retention] * count
    return Tables(tuple(retentions), tuple(of_layer[i] for i in range(len(layers))), least_tokens)


def _nominal_bytes(layer: AttentionSpec) -> int:
    """Of one token, or of one state."""
    element = 4 if layer.recurrent else {"float32": 4, "fp8": 1}.get(layer.kv_dtype, 2)
    return -(-element * math.prod(layer.state_shape) // layer.compression)
