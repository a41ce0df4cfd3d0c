"""One layer's state: keys and values in pages, or a recurrent state for each sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from engine.models.builder.slot import Slot
from engine.plugin import Attention, AttentionSpec

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Communicator, Ops

_LEAST = -1e30  # Stands in for minus infinity, which would make NaNs in the padding rows.


class Scales(NamedTuple):
    """Each is [heads, 1]. The first two divide, and the last two multiply."""

    keys: Slot[Tensor]
    values: Slot[Tensor]
    queries: Slot[Tensor]
    results: Slot[Tensor]


@dataclass(eq=False)
class LayerCache:
    """The worker groups like layers into one `Attention`, and then sets `place`."""

    spec: AttentionSpec
    local: bool
    peers: Slot[Communicator]
    """The workers that hold the rest of a partial cache."""
    source: LayerCache | None = None
    """The layer whose keys and values it reads, if it stores none."""
    scales: Scales | None = None
    """What brings keys and values into the range of an fp8 cache."""
    place: tuple[Attention, int] = field(init=False, repr=False, default=None)  # type: ignore[assignment]
    """The arguments `attention` and `layer` of the ops that use it."""

    def scaled(self, ops: Ops, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """As they are to be stored. Keys may be rotated before or after."""
        if not self.scales:
            return keys, values
        stored = ops.binary("div", keys, self.scales.keys.value)
        if self.spec.kind == "mla":
            return stored, stored
        return stored, ops.binary("div", values, self.scales.values.value)

    def attend(
        self, ops: Ops, queries: Tensor, sinks: Tensor | None = None, selected: Tensor | None = None
    ) -> Tensor:
        """`Ops.attend`, over all of the keys, whichever workers hold them."""
        if not self.scales:
            return self._attend(ops, queries, sinks, selected)
        queries = ops.binary("mul", queries, self.scales.queries.value)
        result = self._attend(ops, queries, sinks, selected)
        return ops.binary("mul", result, self.scales.results.value)

    def _attend(
        self, ops: Ops, queries: Tensor, sinks: Tensor | None, selected: Tensor | None
    ) -> Tensor:
        own = ops.attend(queries, *self.place, sinks, selected)
        if not self.spec.partial:
            return own
        everyone, width = ops.all_gather(own, self.peers.value), own.shape[-1]
        starts = range(0, everyone.shape[-1], width)
        partials = [ops.narrow(everyone, start, start + width) for start in starts]
        return ops.cast(merge_partials(ops, partials), queries.dtype)


def merge_partials(ops: Ops, partials: Sequence[Tensor]) -> Tensor:
    """Attention over all of their keys, in float32. See `AttentionSpec.partial`."""
    size = partials[0].shape[-1] - 1
    totals = ops.concat([ops.narrow(each, size, size + 1) for each in partials])
    totals = ops.binary("max", totals, _LEAST)
    weights = ops.unary("exp", ops.binary("sub", totals, ops.reduce("max", totals)))
    weights = ops.binary("div", weights, ops.reduce("sum", weights))
    result, *others = (
        ops.binary("mul", ops.narrow(each, 0, size), ops.narrow(weights, i, i + 1))
        for i, each in enumerate(partials)
    )
    for other in others:
        result = ops.binary("add", result, other)
    return result
