"""One layer's place in the KV cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from engine.plugin import Attention, AttentionSpec

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.parts import Slot
    from engine.plugin import Communicator, Ops

_LEAST = -1e30  # Stands in for minus infinity, which would make NaNs in the padding rows.


@dataclass(eq=False)
class Cache:
    """The worker groups like layers into one `Attention`, and then sets `place`."""

    spec: AttentionSpec
    local: bool
    peers: Slot[Communicator]
    """The workers that hold the rest of a partial cache."""
    source: Cache | None = None
    """The layer whose KV it reads from the logit rows, if it stores none."""
    place: tuple[Attention, int] = field(init=False, repr=False, default=None)  # type: ignore[assignment]
    """The arguments `attention` and `layer` of the ops that use it."""

    def attend(
        self, ops: Ops, queries: Tensor, sinks: Tensor | None = None, selected: Tensor | None = None
    ) -> Tensor:
        """`Ops.attend`, over all of the keys, whichever workers hold them."""
        own = ops.attend(queries, *self.place, sinks, selected)
        if not self.spec.partial:
            return own
        everyone, width = ops.all_gather(own, self.peers.value), own.shape[-1]
        starts = range(0, everyone.shape[-1], width)
        totals = ops.concat([ops.narrow(everyone, at + width - 1, at + width) for at in starts])
        totals = ops.binary("max", totals, _LEAST)
        weights = ops.unary("exp", ops.binary("sub", totals, ops.reduce("max", totals)))
        weights = ops.binary("div", weights, ops.reduce("sum", weights))
        result, *others = (
            ops.binary(
                "mul", ops.narrow(everyone, at, at + width - 1), ops.narrow(weights, i, i + 1)
            )
            for i, at in enumerate(starts)
        )
        for other in others:
            result = ops.binary("add", result, other)
        return ops.cast(result, queries.dtype)
