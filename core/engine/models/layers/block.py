"""What a decoder asks of its blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from engine.models.builder.rows import Rows

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.builder.parts import Parts

Function = Callable[[Rows, "Tensor"], "Tensor"]


class Block(NamedTuple):
    mix: Function | None
    """The part that needs every token of the step, if any."""
    finish: Function
    """The rest, which works row by row."""


class BlockSpec(Protocol):
    def build(self, parts: Parts, hidden: int) -> Block: ...
