"""A step as a flat list of op calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from engine.plugin.attention import Attention
from engine.plugin.buckets import Axis
from engine.plugin.communicator import Communicator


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

    @property
    def stateful(self) -> bool:
        """Whether it uses an `Attention` or a `Communicator`. Such calls keep their order."""
        return any(isinstance(arg, Attention | Communicator) for arg in self.args.values())

    def arguments(self) -> Iterator[Any]:
        """All of its arguments, with the items of a list one by one."""
        for arg in self.args.values():
            yield from arg if isinstance(arg, list) else [arg]

    def inputs(self) -> Iterator[Value]:
        """The values that it reads."""
        return (arg for arg in self.arguments() if isinstance(arg, Value))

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

    def readers(self, value: Value) -> Sequence[Call]:
        """The calls that read a value, in order."""
        return self._readers.get(value, ())

    @cached_property
    def _readers(self) -> dict[Value, list[Call]]:
        readers: dict[Value, list[Call]] = {}
        for call in self.calls:
            for value in call.inputs():
                readers.setdefault(value, []).append(call)
        return readers
