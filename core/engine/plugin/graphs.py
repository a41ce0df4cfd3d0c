"""Running a step many times without running its Python again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin.buckets import Axis, Bucket
    from engine.plugin.ops import Ops
    from engine.plugin.plan import Limits


@dataclass(frozen=True)
class Step:
    """A function of ops over persistent buffers. Only the buffers' contents change between runs."""

    function: Callable[..., Tensor]
    """Called as `function(ops, **inputs)`. See also `GraphWrapper.several_outputs`."""
    inputs: Mapping[str, Tensor]
    """A plugin whose `Ops.feed_tokens` returns a `DeviceArray` reads this anew for each replay."""
    axes: Mapping[str, Axis]
    """The row axis of each input."""
    counts: Tensor
    """[3] int32: how many rows of each `Axis` are live. The rest are padding, which a replay may
    compute or leave out."""
    compiled: bool = False
    """The function runs compiled code, so `record` cannot take it."""

    def run(self, ops: Ops) -> Tensor:
        """Run it eagerly, over every row of the bucket."""
        return self.function(ops, **self.inputs)


class GraphWrapper:
    """Captures steps for replay. This default captures nothing, so every step runs eagerly."""

    captures_compiled: bool = False
    """True if `capture` keeps whatever the step launches, as a device graph does, and so can take
    compiled code. `--compile` then also gives it the stretches between attentions as steps."""

    several_outputs: bool = False
    """True if a replay returns a tuple where the step's function does. Else such steps run
    eagerly."""

    def constrain(self, limits: Limits) -> Limits:
        """Narrow the steps that the scheduler may plan."""
        return limits

    def buckets(self, limits: Limits) -> list[Bucket]:
        """The shapes to capture, each of which `Bucket.largest(limits)` must hold. A step takes
        the smallest that holds it, or else runs eagerly."""
        return []

    def capture(self, step: Step, bucket: Bucket) -> Callable[[], Tensor]:
        """Return a function that runs `step` on whatever its buffers then hold.

        Buckets come largest first, with buffers that hold only padding, so running the step here
        is harmless. A replay's result is read before the next replay begins. It may be a
        `DeviceArray`.
        """
        raise NotImplementedError(f"{type(self).__name__} lists buckets but cannot capture them")

    def describe(self) -> str:
        """How steps run, for the start-up log. Called after the captures."""
        return "eager"
