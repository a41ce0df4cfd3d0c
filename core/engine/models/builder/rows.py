"""The rows that are passing through a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops


class Rows:
    """A step's ops and named inputs: for all of its tokens, or only for its logit rows."""

    def __init__(self, ops: Ops, inputs: Mapping[str, Tensor], whole: Rows | None = None) -> None:
        self.ops = ops
        self._inputs = inputs
        self._whole = whole
        self._made: dict[Hashable, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if self._whole is None:
            return self._inputs[name]
        return self.once(name, lambda: self._at_logit_rows(self._inputs[name]))

    @property
    def whole(self) -> Rows:
        """All of the step's tokens."""
        return self._whole or self

    def keep(self, name: str, value: Tensor) -> None:
        """Make a value of all the step's tokens an input, for later layers."""
        self._inputs = {**self._inputs, name: value}

    def once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """One result for all the layers that ask for it by this key."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def for_logits(self, *values: Tensor) -> tuple[Rows, list[Tensor]]:
        """Only the logit rows, and these values' part in them."""
        return Rows(self.ops, self._inputs, self), [self._at_logit_rows(x) for x in values]

    def _at_logit_rows(self, x: Tensor) -> Tensor:
        return self.ops.take_rows(x, self._inputs["logit_rows"])
