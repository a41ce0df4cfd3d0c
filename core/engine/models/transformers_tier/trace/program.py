"""A traced model: a list of functions that are written in `Ops` alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.models.builder.rows import Rows
from engine.plugin import Ops


@dataclass(eq=False)
class Line:
    """`function(rows, *inputs)`. Its result has this shape for each token."""

    function: Callable[..., Any]
    inputs: tuple[Line, ...]
    shape: tuple[int, ...]
    number: int = field(init=False)

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class Program:
    """The last line gives the logits."""

    def __init__(self, lines: Sequence[Line], last_write: Line) -> None:
        last_reader = {each: line for line in lines for each in line.inputs}
        self._lines = [
            (
                line.function,
                [each.number for each in line.inputs],
                {each.number for each in line.inputs if last_reader[each] is line},
            )
            for line in lines
        ]
        self._narrow_after = last_write.number
        self._carried = [
            line.number
            for line, reader in last_reader.items()
            if line.number <= last_write.number < reader.number
        ]

    def __call__(self, ops: Ops, **inputs: Tensor) -> Tensor:
        rows = Rows(ops, inputs)
        values: dict[int, Any] = {}
        for number, (function, read, spent) in enumerate(self._lines):
            result = values[number] = function(rows, *(values[each] for each in read))
            for each in spent:
                del values[each]
            if number == self._narrow_after:  # All state is written: only the logit rows go on.
                rows, narrowed = rows.for_logits(*(values[each] for each in self._carried))
                values.update(zip(self._carried, narrowed, strict=True))
        return cast(rows, result, wide=True)


def cast(rows: Rows, x: Tensor, wide: bool = False) -> Tensor:
    """To float32, or else to the type of activations."""
    dtype = torch.float32 if wide else rows.ops.dtype
    return x if x.dtype == dtype else rows.ops.cast(x, dtype)
