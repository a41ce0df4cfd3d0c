"""The rows that are passing through a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops


class Rows:
    """A step's ops and inputs: for all of its tokens, or for those at `taken`."""

    def __init__(self, ops: Ops, inputs: Mapping[str, Tensor], taken: Tensor | None = None) -> None:
        self.ops = ops
        self._inputs = inputs
        self._taken = taken
        self._cut: dict[str, Tensor] = {}
        self._looked_up: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if self._taken is None:
            return self._inputs[name]
        if name not in self._cut:
            self._cut[name] = self.ops.take_rows(self._inputs[name], self._taken)
        return self._cut[name]

    def look_up(self, table: Tensor, name: str) -> Tensor:
        """The table's rows at an input's values. An input has one table, which is read once."""
        if name not in self._looked_up:
            self._looked_up[name] = self.ops.take_rows(table, self[name])
        return self._looked_up[name]

    def for_logits(self, *values: Tensor) -> tuple[Rows, list[Tensor]]:
        """Only the rows that need logits, and these values' part in them."""
        taken = self._inputs["logit_rows"]
        return Rows(self.ops, self._inputs, taken), [self.ops.take_rows(x, taken) for x in values]
