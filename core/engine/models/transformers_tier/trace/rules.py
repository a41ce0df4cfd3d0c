"""torch's arithmetic on a token's values, as nodes that `Ops` can compute.

A rule takes the arguments of the aten op that it is named for, with addresses for tensors. Truth
values are 0 and 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from engine.models.transformers_tier.trace.graph import (
    Addresses,
    Graph,
    Level,
    Node,
    Operand,
    UntraceableError,
)

UNARY = ("silu", "gelu", "gelu_tanh", "relu", "rsqrt", "sqrt", "exp", "sigmoid", "tanh", "softplus")
BINARY = ("add", "sub", "mul", "div", "max", "min", "at_least")
COMMUTATIVE = ("add", "mul", "max", "min")
_HUGE = 1e30  # Stands in for infinity, which times 0 is not 0.


def elementwise(graph: Graph, op: str, *operands: Operand, detail: Any = None) -> Addresses:
    """What is repeated in a lone operand is computed once, and stays a repeat."""
    arrays = [each for each in operands if isinstance(each, np.ndarray)]
    shape, flat = arrays[0].shape, [each.ravel() for each in arrays]
    places = np.arange(flat[0].size)
    if len(flat) == 1 and (np.diff(flat[0]) <= 0).any():
        distinct, inverse = np.unique(flat[0], return_inverse=True)
        if distinct.size < inverse.size:
            flat, places = [distinct], inverse
    width, given = flat[0].size, iter(flat)
    operands = tuple(next(given) if isinstance(each, np.ndarray) else each for each in operands)
    return np.asarray(graph.add(op, width, *operands, detail=detail).start + places).reshape(shape)


class Elementwise:
    """All addresses have the result's shape."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def rule(self, name: str) -> Callable[..., Addresses] | None:
        if name in UNARY and not hasattr(self, name):
            return partial(elementwise, self._graph, name)
        return getattr(self, name, None)

    def binary(self, kind: str, a: Any, b: Any) -> Addresses:
        graph = self._graph
        if graph.level(a) < graph.level(b) == Level.TOKEN:
            if kind == "sub":
                return self.add(self.neg(b), a)
            a, b = (b, a) if kind in COMMUTATIVE else (self.add(self.mul(b, 0), a), b)
        if graph.level(a) < Level.TOKEN:
            raise UntraceableError("combines constants in the midst of another op")
        b = b if isinstance(b, np.ndarray) else float(b)
        if isinstance(b, float) and (kind, b) in (("mul", 1), ("div", 1), ("add", 0)):
            return np.asarray(a)
        found = _as_norm(graph, kind, a, b) if isinstance(b, np.ndarray) else None
        return elementwise(graph, kind, a, b) if found is None else found

    def add(self, a: Operand, b: Operand, alpha: float = 1) -> Addresses:
        return self.binary("add", a, b if alpha == 1 else self.mul(b, alpha))

    def sub(self, a: Operand, b: Operand, alpha: float = 1) -> Addresses:
        return self.binary("sub", a, b if alpha == 1 else self.mul(b, alpha))

    def rsub(self, a: Operand, b: Operand) -> Addresses:
        return self.sub(b, a)

    def mul(self, a: Operand, b: Operand) -> Addresses:
        return self.binary("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Addresses:
        if isinstance(b, np.ndarray) and (square := self._graph.operand(b, "sqrt")).min() >= 0:
            return self.mul(a, elementwise(self._graph, "rsqrt", square))
        return self.binary("div", a, b)

    def reciprocal(self, x: Addresses) -> Addresses:
        return self.binary("div", 1.0, x)

    def neg(self, x: Addresses) -> Addresses:
        return elementwise(self._graph, "neg", x)

    def abs(self, x: Addresses) -> Addresses:
        return self.maximum(x, self.neg(x))

    def maximum(self, a: Operand, b: Operand) -> Addresses:
        return self.binary("max", a, b)

    def minimum(self, a: Operand, b: Operand) -> Addresses:
        return self.binary("min", a, b)

    clamp_min, clamp_max = maximum, minimum

    def clamp(self, x: Addresses, min: Any = None, max: Any = None) -> Addresses:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def pow(self, x: Addresses, exponent: Any) -> Addresses:
        if isinstance(exponent, np.ndarray) or exponent not in (2, 3, 0.5, -0.5):
            raise UntraceableError("raises to a power other than 2, 3 or a half")
        if exponent in (2, 3):
            return self.mul(x, x if exponent == 2 else self.mul(x, x))
        return elementwise(self._graph, "sqrt" if exponent > 0 else "rsqrt", x)

    def gelu(self, x: Addresses, approximate: str = "none") -> Addresses:
        return elementwise(self._graph, "gelu" if approximate == "none" else "gelu_tanh", x)

    def softplus(self, x: Addresses, beta: float = 1, threshold: float = 20) -> Addresses:
        return self.div(elementwise(self._graph, "softplus", self.mul(x, beta)), beta)

    def expm1(self, x: Addresses) -> Addresses:
        return self.sub(elementwise(self._graph, "exp", x), 1.0)

    def ge(self, a: Operand, b: Operand) -> Addresses:
        return self.binary("at_least", a, b)

    def le(self, a: Operand, b: Operand) -> Addresses:
        return self.ge(self.sub(b, a), 0.0)

    def gt(self, a: Operand, b: Operand) -> Addresses:
        return self.logical_not(self.le(a, b))

    def lt(self, a: Operand, b: Operand) -> Addresses:
        return self.logical_not(self.ge(a, b))

    def logical_not(self, x: Addresses) -> Addresses:
        return self.sub(1.0, x)

    bitwise_not = logical_not

    def where(self, condition: Addresses, a: Operand, b: Operand) -> Addresses:
        if _may_overflow(self._graph, a) or _may_overflow(self._graph, b):  # Even times 0.
            raise UntraceableError("chooses between values that may be infinite")
        return self.add(self.mul(condition, a), self.mul(self.logical_not(condition), b))

    def masked_fill(self, x: Addresses, mask: Addresses, value: Any) -> Addresses:
        if isinstance(value, np.ndarray) or not math.isinf(value):
            return self.where(mask, value, x)
        return self.add(x, self.mul(mask, math.copysign(_HUGE, value)))


class AlongAxis:
    """Addresses are [groups, size], and the op works within each group. So are the results."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._each = Elementwise(graph)

    def rule(self, name: str) -> Callable[..., Any] | None:
        if name in ("mean", "sum", "amax"):
            return partial(self._reduce, name.removeprefix("a"))
        return getattr(self, name.lstrip("_"), None)

    def _reduce(self, kind: str, x: Addresses, **_: Any) -> Addresses:
        return self._graph.add("reduce", len(x), x, detail=kind).addresses[:, None]

    def softmax(self, x: Addresses, **_: Any) -> Addresses:
        self._graph.wide = True
        below = self._each.sub(x, np.broadcast_to(self._reduce("max", x), x.shape))
        powers = elementwise(self._graph, "exp", below)
        return self._each.div(powers, np.broadcast_to(self._reduce("sum", powers), x.shape))

    def topk(self, x: Addresses, k: int, largest: bool = True, **_: Any) -> tuple[Addresses, ...]:
        if not largest:
            raise UntraceableError("looks for the smallest values")
        values = self._graph.add("top_k", len(x) * k, x, detail=k).addresses
        indices = self._graph.add("indices", values.size, values).addresses
        return values.reshape(-1, k), indices.reshape(-1, k)

    def gather(self, x: Addresses, index: Addresses, **_: Any) -> Addresses:
        if len(x) > 1:
            raise UntraceableError("gathers within parts of a token's values")
        return self._graph.add("gather", index.size, x, index).addresses[None]

    def scatter(self, x: Addresses, index: Addresses, value: Any = None, **_: Any) -> Addresses:
        """Only the usual way to mark the best k."""
        graph = self._graph
        blank, indices = graph.owner(x), graph.owner(index)
        zeros = blank and blank.op == "literal" and not blank.detail().any()
        if not (zeros and value == 1 and indices and indices.op == "indices"):
            raise UntraceableError("scatters values")
        best = graph.owner(indices.operands[0])
        if not (best and indices.is_all(index) and best.operands[0].shape == x.shape):
            raise UntraceableError("scatters values")
        least = best.addresses.reshape(index.shape)[:, -1:]
        return self._each.ge(best.operands[0], np.broadcast_to(least, x.shape))

    def native_layer_norm(
        self, x: Addresses, weight: Any, bias: Any, eps: float, **_: Any
    ) -> Addresses:
        result = _norm(self._graph, x, None, None, (eps, True)).reshape(x.shape)
        for kind, vector in (("mul", weight), ("add", bias)):
            if vector is not None:
                result = self._each.binary(kind, result, np.broadcast_to(vector, x.shape))
        return result


def _may_overflow(graph: Graph, x: Operand) -> bool:
    """Whether it grows with an uncapped exponential. A tiny model's values would not show it."""
    pending, seen = [x], set[Node]()
    while pending:
        if not isinstance(each := pending.pop(), np.ndarray):
            continue
        for node in {node for node, _ in graph.owners(each)} - seen:
            seen.add(node)
            if node.op == "exp" and getattr(graph.owner(node.operands[0]), "op", None) != "min":
                return True
            if node.op in ("add", "sub", "mul", "neg"):
                pending += node.operands
    return False


def _norm(graph: Graph, x: Addresses, weight: Any, bias: Any, how: tuple[float, bool]) -> Addresses:
    """`how`: its epsilon, and whether it subtracts the mean."""
    return graph.add("norm", x.size, x, weight, bias, detail=how).addresses


def _as_norm(graph: Graph, kind: str, a: Addresses, b: Addresses) -> Addresses | None:
    """The norm that this product or sum completes, if it does."""
    if (norm := graph.owner(a)) and norm.op == "norm" and graph.level(b) == Level.CONSTANT:
        (x, weight, bias), centred = norm.operands, norm.detail[1]
        vectors = b.reshape(x.shape) if norm.is_all(a) else None
        if vectors is None or (vectors != vectors[0]).any() or bias is not None:
            return None
        if kind == "mul" and weight is None:
            return _norm(graph, x, vectors[0], None, norm.detail).reshape(a.shape)
        if kind == "add" and centred:
            return _norm(graph, x, weight, vectors[0], norm.detail).reshape(a.shape)
    for x, scale in ((a, b), (b, a)) if kind == "mul" else ():
        total = graph.operand(scale, "rsqrt")
        if not ((added := graph.owner(total)) and added.op == "add"):
            continue
        mean, eps = _mean(graph, graph.operand(total, "add")), added.operands[1]
        if not (mean and isinstance(eps, float)):
            continue
        x, squares = x.reshape(mean.operands[0].shape), mean.operands[0]
        if all(np.array_equal(graph.operand(squares, "mul", side), x) for side in (0, 1)):
            whole, centre = graph.operand(x, "sub"), _mean(graph, graph.operand(x, "sub", 1))
            centred = bool(centre and np.array_equal(centre.operands[0], whole))
            return _norm(graph, whole if centred else x, None, None, (eps, centred)).reshape(
                a.shape
            )
    return None


def _mean(graph: Graph, addresses: Addresses) -> Node | None:
    """The node, if these are its means, each repeated over its own group."""
    node = graph.owner(addresses)
    if not (node and node.op == "reduce" and node.detail == "mean"):
        return None
    repeated = node.addresses.repeat(node.operands[0].shape[1])
    return node if np.array_equal(addresses.ravel(), repeated) else None
