"""What depends on no token is left to torch, and is computed when the model is loaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from engine.models.transformers_tier.trace.graph import UntraceableError
from engine.models.transformers_tier.trace.shadows import TOKENS


@dataclass(frozen=True)
class Replay:
    """A call of torch's, to be made again on other tensors, and in float32."""

    func: Any
    written: str
    """Its other arguments, by which like calls are known."""
    arguments: Any = field(compare=False)

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Replay:
        if func._schema.is_mutable:
            plain = getattr(torch.ops.aten, func.overloadpacket.__name__.removesuffix("_"), None)
            if (func := plain) is None:
                raise UntraceableError("fills a tensor in place")
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs = kwargs | {"dtype": torch.float32}
        arguments = tree_map_only(Tensor, lambda _: ..., (args, kwargs))
        return cls(func, repr(arguments), arguments)

    def __call__(self, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        args, kwargs = tree_map_only(type(...), lambda _: next(given), self.arguments)
        return self.func(*args, **kwargs)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Batched:
    """Its call knows the number of tokens that it was traced with, and gets so many at a time."""

    call: Callable[..., Tensor]
    axes: tuple[int | None, ...]
    axis: int | None

    def __call__(self, *rows: Tensor) -> Tensor:
        if self.axis is None:
            return self.call(*(each[0] for each in rows))
        count = max(map(len, rows))
        batches = (torch.arange(count + -count % TOKENS) % count).view(-1, TOKENS)
        inputs = [
            each[0] if axis is None else each[batches].movedim(1, axis + 1)
            for each, axis in zip(rows, self.axes, strict=True)
        ]
        dims = tuple(None if axis is None else 0 for axis in self.axes)
        result: Tensor = torch.vmap(self.call, dims)(*inputs)
        return result.movedim(self.axis + 1, 1).flatten(0, 1)[:count]
