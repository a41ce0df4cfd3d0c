"""One part of a model, as the worker hands it over to be compiled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from engine.graph.compile.contents import Contents, contents_of
from engine.plugin import Attention, Axis, Limits, Ops


@dataclass(frozen=True)
class ModelPart:
    name: str
    """Such as "backbone", "draft" or "encoder"."""
    rank: int
    model: Callable[..., Tensor]
    """Called as `model(ops, **inputs)`."""
    recordable: bool
    """Whether it is written in ops alone."""
    ops: Ops
    inputs: Mapping[str, Tensor]
    """Examples. Only their types, and the shapes of their rows, are read."""
    attentions: Sequence[Attention]
    limits: Limits

    @cached_property
    def contents(self) -> Contents:
        return contents_of(self.model)

    @property
    def axes(self) -> dict[str, Axis]:
        """The row axis of each input."""
        return {name: "logit_rows" if name == "logit_rows" else "tokens" for name in self.inputs}

    @property
    def ranges(self) -> dict[str, range]:
        """How many rows each axis may have."""
        return {
            "tokens": range(1, self.limits.max_tokens + 1),
            "logit_rows": range(1, self.limits.max_logit_rows + 1),
        }
