"""What a model computes for one token, element by element.

Every element has an address, and an operand is an array of addresses. So all that only moves data
(views, slices, transposes, joins) leaves no trace but the order of the addresses.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from hashlib import blake2b
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.models.checkpoint.reader import ReadTensor

Addresses: TypeAlias = NDArray[np.int64]
Operand: TypeAlias = "Addresses | float"

NOWHERE = -1


class UntraceableError(Exception):
    """Its text says what has no counterpart in `Ops`."""


class Level(IntEnum):
    """What a value depends on. Those below TOKEN are computed once, when the model is loaded."""

    CONSTANT = 0
    POSITION = 1
    TOKEN = 2


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    operands: tuple[Any, ...]
    """Addresses, numbers or None. An elementwise op's addresses are flat."""
    detail: Any
    """Below `Level.TOKEN`, a function that computes it: [positions or 1, width]."""
    start: int
    width: int
    level: Level
    wide: bool
    """The model computes it in float32."""
    module: str

    @property
    def addresses(self) -> Addresses:
        return np.arange(self.start, self.start + self.width)

    def is_all(self, addresses: Addresses) -> bool:
        return addresses.size == self.width and np.array_equal(addresses.ravel(), self.addresses)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.module = ""  # Both go into the nodes that are added.
        self.wide = False
        self._starts: list[int] = []
        self._known: dict[Hashable, Node] = {}

    def add(
        self, op: str, width: int, *operands: Any, detail: Any = None, level: Level | None = None
    ) -> Node:
        """Or else the node that already computes the same."""
        key = op, detail, *(_hashable(each) for each in operands)
        if key not in self._known:
            start = self.nodes[-1].start + self.nodes[-1].width if self.nodes else 0
            level = max(map(self.level, operands)) if level is None else level
            node = Node(op, operands, detail, start, width, level, self.wide, self.module)
            self._known[key] = node
            self.nodes.append(node)
            self._starts.append(start)
        return self._known[key]

    def literal(self, values: Tensor) -> Addresses:
        """Equal values get one address."""
        distinct, places = values.unique(return_inverse=True)
        node = self.add("literal", len(distinct), detail=_Literal(distinct), level=Level.CONSTANT)
        return np.asarray(node.start + places.numpy())

    def owner(self, addresses: Any) -> Node | None:
        """The node that has them all."""
        if not isinstance(addresses, np.ndarray) or (least := addresses.min()) < 0:
            return None
        node = self.nodes[bisect_right(self._starts, least) - 1]
        return node if addresses.max() < node.start + node.width else None

    def owner_numbers(self, addresses: Addresses) -> Addresses:
        return np.searchsorted(self._starts, addresses, "right") - 1

    def owners(self, addresses: Addresses) -> Iterator[tuple[Node, Any]]:
        """Each with the index of its part in them."""
        if node := self.owner(addresses):
            yield node, ...
            return
        numbers = self.owner_numbers(addresses)
        for number in np.unique(numbers[numbers >= 0]):
            yield self.nodes[number], numbers == number

    def level(self, operand: Any) -> Level:
        if not isinstance(operand, np.ndarray):
            return Level.CONSTANT
        return max((node.level for node, _ in self.owners(operand)), default=Level.CONSTANT)

    def operand(self, addresses: Addresses, op: str, number: int = 0) -> Addresses:
        """What the elementwise `op` made each of. NOWHERE for those that it did not make."""
        found = np.full(addresses.shape, NOWHERE)
        for node, part in self.owners(addresses):
            if node.op == op and isinstance(node.operands[number], np.ndarray):
                found[part] = node.operands[number][addresses[part] - node.start]
        return found

    def evaluate(
        self, addresses: Addresses, read: ReadTensor, positions: Tensor | None = None
    ) -> Tensor:
        """Values below `Level.TOKEN`: [positions or 1, *addresses.shape]."""
        made: dict[Node, Tensor] = {}

        def value(node: Node) -> Tensor:
            if node.op == "positions":
                assert positions is not None
                return positions[:, None]
            if node not in made:
                inputs = [read] if node.op == "weight" else map(gather, node.operands)
                made[node] = node.detail(*inputs).reshape(-1, node.width)
            return made[node]

        def gather(wanted: Addresses) -> Tensor:
            nodes, places, before = [], np.empty_like(wanted), 0
            for node, part in self.owners(wanted):
                places[part] = wanted[part] - node.start + before
                nodes.append(value(node))
                before += node.width
            count = max(map(len, nodes))
            joined = torch.cat([each.expand(count, -1) for each in nodes], 1)
            return joined[:, torch.from_numpy(places.ravel())].reshape(count, *wanted.shape)

        return gather(addresses)


class _Literal:
    def __init__(self, values: Tensor) -> None:
        self._values = values.float() if values.is_floating_point() else values
        self._key = str(values.dtype), *values.tolist()

    def __call__(self) -> Tensor:
        return self._values

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Literal) and self._key == other._key


def _hashable(operand: Any) -> Hashable:
    return (operand.shape, fingerprint(operand)) if isinstance(operand, np.ndarray) else operand


def fingerprint(addresses: Addresses) -> bytes:
    """The same for the same addresses in the same order, whatever their shape."""
    return blake2b(np.ascontiguousarray(addresses).data, digest_size=16).digest()
