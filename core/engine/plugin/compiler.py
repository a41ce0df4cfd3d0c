"""What `--compile` asks of a platform: a compiler for pieces of a model, and passes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.fx import GraphModule

    from engine.plugin.recording import Recording

Pass = Callable[["Recording"], tuple["Recording", int]]
"""Rewrites a model's calls, and says in how many places. The log calls it by its `__name__`.

It may add a call of any method of the device's `Ops`. A size that varies is a string in a value's
shape, such as "tokens". The torch ops in a transformers model are calls too: "aten.mul.Tensor".
"""


class Compiler(ABC):
    """Turns the graphs between a model's attentions into code that can be stored."""

    name: str
    """What the log and the cache call it."""

    inlined: frozenset[str] = frozenset()
    """The ops to compile from their reference, although the device has kernels for them. Its other
    ops are called between the compiled pieces."""

    def passes(self) -> Sequence[Pass]:
        """The platform's own. They run before core's fusions."""
        return ()

    def factors(self) -> Mapping[str, str]:
        """Whatever else the code depends on, such as a toolchain's version or a chip's model.

        The cache's key already covers the settings, the model, the plugins and torch. It does not
        see this object's attributes, nor a file or an environment variable that it or a pass reads.
        """
        return {}

    @abstractmethod
    def compile(self, graph: GraphModule, inputs: Sequence[Tensor]) -> bytes:
        """Compile a graph of ATen ops, which changes no input and returns a tuple.

        Weights are inputs, and all inputs and results are contiguous. `inputs` are fake tensors.
        Their symbolic sizes have the largest value as their hint, and may be 1 at run time.
        """

    @abstractmethod
    def load(self, code: bytes) -> Callable[..., Sequence[Tensor]]:
        """The function that `compile` made, perhaps on another machine with the same factors."""
