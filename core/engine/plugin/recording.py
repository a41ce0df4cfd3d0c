"""A step as a flat list of op calls."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engine.plugin.buckets import Axis


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor in a recording. It holds no data, so a torch op on it raises."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: Axis | None
    """Whose live count applies to its rows. None: all rows are live."""


@dataclass(frozen=True, eq=False)
class Call:
    """A call of the `Ops` method `op`, with every argument by name.

    Where the method takes a tensor, the argument is a `Value`, or a real tensor if it is constant.
    """

    op: str
    args: Mapping[str, Any]
    outputs: tuple[Value, ...]

    def inputs(self) -> Iterator[Value]:
        """The values that it reads."""
        for arg in self.args.values():
            yield from (
                v for v in (arg if isinstance(arg, list) else [arg]) if isinstance(v, Value)
            )

    def bind(self, lookup: Callable[[Value], Any]) -> dict[str, Any]:
        """Its arguments, with `lookup(value)` in place of each `Value`."""

        def resolve(arg: Any) -> Any:
            if isinstance(arg, list):
                return [resolve(item) for item in arg]
            return lookup(arg) if isinstance(arg, Value) else arg

        return {name: resolve(arg) for name, arg in self.args.items()}


@dataclass(frozen=True)
class Recording:
    """A step's calls in order. Each value is an input or the output of exactly one call."""

    inputs: Mapping[str, Value]
    calls: tuple[Call, ...]
    outputs: tuple[Value, ...]
