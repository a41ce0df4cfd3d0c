"""The weights and tables of a traced model, listed in `Parts`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from engine.models.builder.parts import Constant, Linear, Matrix, Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.reader import ReadTensor
from engine.models.checkpoint.stored import Stored
from engine.models.layers.projection import as_range
from engine.models.transformers_tier.trace.graph import Addresses, Graph, Node, fingerprint
from engine.models.transformers_tier.trace.program import cast
from engine.models.transformers_tier.trace.rotary import Rotation

_TABLE_VALUES = 1 << 21  # made at a time


@dataclass(eq=False)
class Stack:
    """Rows of linear layers that take the same input, as one matrix."""

    like: Linear
    role: str | None = None
    pieces: list[Stored] = field(default_factory=list)
    width: int = 0
    linear: Linear = field(init=False)

    def append(self, node: Node, addresses: Addresses) -> int:
        """Returns where they begin."""
        [stored] = node.detail.matrix.pieces
        rows = (
            None if node.is_all(addresses) else as_range((addresses.ravel() - node.start).tolist())
        )
        self.pieces.append(replace(stored, rows=rows))
        self.width += addresses.size
        return self.width - addresses.size

    def declare(self, parts: Parts) -> None:
        like = self.like.matrix
        parts.layer, role = like.layer, self.role or ("qkv" if self.pieces[1:] else like.role)
        self.linear = parts.linear(role, *self.pieces, bias=self.like.bias is not None)
        self.linear.matrix.quantize, self.linear.matrix.wide = like.quantize, like.wide
        parts.layer = None

    def multiply(self, rows: Rows, x: Tensor) -> Tensor:
        return self.linear(rows, cast(rows, x, self.linear.matrix.wide))

    def part(self, start: int, stop: int, rows: Rows, x: Tensor) -> Tensor:
        return x if stop - start == self.width else rows.ops.narrow(x, start, stop)


class Weights:
    def __init__(self, graph: Graph, parts: Parts) -> None:
        self._graph = graph
        self._parts = parts

    def keep(self, matrix: Matrix, bias: Constant | None = None) -> None:
        """One that is used just as it was adopted."""
        if matrix not in self._parts.matrices:
            self._parts.matrices.append(matrix)
        if bias:
            self._parts.constants.append(bias)

    def constant(self, addresses: Addresses, wide: bool) -> Constant:
        graph = self._graph

        def make(read: ReadTensor) -> Tensor:
            return graph.evaluate(addresses, read)[0].float()

        constant = self._parts.constant("traced", make, wide)
        constant.size = addresses.size
        return constant

    def ones(self, size: int, wide: bool) -> Constant:
        return self._parts.constant("norm", lambda _: torch.ones(size), wide)

    def first_row(self) -> Constant:
        """A 0 for each position."""
        parts, context = self._parts, self._parts.context

        def make(_: ReadTensor) -> Tensor:
            return torch.zeros(context, dtype=torch.int32)

        return parts.shared("first row", lambda: parts.constant("positions", make, wide=True))

    def table(self, addresses: Addresses) -> Constant:
        """Float32 [context, width], of values that depend on the position."""
        flat = addresses.ravel()
        return self._table(flat, np.ones(flat.size), np.zeros(flat.size))

    def rope_table(self, rotation: Rotation) -> Constant:
        table, signs = rotation.table, rotation.signs
        still_cosines = (signs == 0) & (np.arange(signs.size) < signs.size // 2)
        return self._table(np.where(signs == 0, table.max(), table), signs, still_cosines)

    def _table(self, addresses: Addresses, times: np.ndarray, plus: np.ndarray) -> Constant:
        graph, parts, context, width = self._graph, self._parts, self._parts.context, addresses.size

        def make(read: ReadTensor) -> Tensor:
            table = torch.empty(context, width)
            for positions in torch.arange(context).split(max(_TABLE_VALUES // width, 1)):
                table[positions] = graph.evaluate(addresses, read, positions).float()
            return table.mul_(torch.tensor(times).float()).add_(torch.tensor(plus).float())

        key: Hashable = fingerprint(addresses), times.tobytes()
        table = parts.shared(key, lambda: parts.constant("positions", make, wide=True))
        table.position_bytes = 4 * width
        return table
