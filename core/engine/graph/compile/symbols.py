"""Fake tensors whose row counts are torch's symbols."""

from collections.abc import Mapping, Sequence
from itertools import product, starmap
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from engine.graph.compile.program import define


class Size(str):
    """A Python expression in `tokens` and `logit_rows`, where a shape or a call has an integer."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Symbols:
    """One for each axis, unless its range holds a single count."""

    def __init__(self, ranges: Mapping[str, range], device: torch.device) -> None:
        self._device = device
        self._shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._sizes: dict[str, Any] = {axis: counts[-1] for axis, counts in ranges.items()}
        self._names: dict[sympy.Expr, sympy.Symbol] = {}
        self._counts: dict[str, range] = {}
        for axis, counts in ranges.items():
            if len(counts) > 1:
                source, most = ConstantSource(axis), counts[-1]
                symbol = self._shapes.create_symbol(most, source, DimDynamic.DYNAMIC)
                self._sizes[axis] = self._shapes.create_symintnode(symbol, hint=most, source=source)
                self._names[symbol] = sympy.Symbol(axis, integer=True, positive=True)
                # torch takes a symbol to be at least 2, so that it is never broadcast.
                self._counts[axis] = range(max(counts[0], 2), most + 1)

    def tensor(self, shape: Sequence[int | str], dtype: torch.dtype) -> Tensor:
        sizes = [eval(str(size), dict(self._sizes)) for size in shape]
        with self.mode:
            return torch.empty(sizes, dtype=dtype, device=self._device)

    def size(self, count: Any) -> Any:
        """A symbolic number as a plain one, or as a `Size`."""
        if isinstance(count, int) or count.node.expr.is_Integer:
            return int(count)
        if not count.node.expr.free_symbols <= self._names.keys():
            raise ValueError("a number or a shape in it depends on the values in a tensor")
        return Size(PythonPrinter().doprint(count.node.expr.xreplace(self._names)))

    def check(self) -> None:
        """Raise if what was traced or compiled holds for only some of the counts."""
        for guard in self._shapes.guards:
            if not guard.expr.free_symbols <= self._names.keys():
                continue  # It is about a symbol of torch's own.
            condition = guard.expr.xreplace(self._names)
            axes = [str(symbol) for symbol in condition.free_symbols]
            text = PythonPrinter().doprint(condition)
            holds = define(f"def holds({', '.join(axes)}): return {text}")["holds"]
            if not all(starmap(holds, product(*(self._counts[axis] for axis in axes)))):
                raise ValueError(f"its code holds only if {condition}")
