"""A compiler that only writes its graphs down, so that they can be read and stepped through."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.fx import GraphModule

from engine.graph.compile.program import define
from engine.plugin import Compiler, Pass


class Eager(Compiler):
    """It gets the same graphs as the platform's compiler would."""

    name = "eager"

    def __init__(self, platforms: Compiler) -> None:
        self.inlined = platforms.inlined
        self._platforms = platforms

    def passes(self) -> Sequence[Pass]:
        return self._platforms.passes()

    def factors(self) -> Mapping[str, str]:
        return self._platforms.factors()  # Its passes may depend on them.

    def compile(self, graph: GraphModule, inputs: Sequence[Tensor]) -> bytes:
        return graph.code.encode()

    def load(self, code: bytes) -> Callable[..., Sequence[Tensor]]:
        return partial(define(code.decode())["forward"], None)
