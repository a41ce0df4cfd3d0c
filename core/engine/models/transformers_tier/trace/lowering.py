"""From a graph to a program, working back from what is wanted.

Elements are asked for in the order that their reader needs. That wish passes down through
elementwise ops and norms to a linear layer, whose rows are then loaded in that order. So a traced
model gets the calls that a native one makes: one matrix for queries, keys and values, one for a
gated MLP, and `Ops.rope` whichever elements the checkpoint pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, get_args

import numpy as np
from torch import Tensor

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.transformers_tier.trace.graph import (
    Addresses,
    Graph,
    Level,
    Node,
    UntraceableError,
    fingerprint,
)
from engine.models.transformers_tier.trace.program import Line, Program, cast
from engine.models.transformers_tier.trace.rotary import find_rotation, pairing_order
from engine.models.transformers_tier.trace.rules import BINARY, COMMUTATIVE, UNARY
from engine.models.transformers_tier.trace.weights import Stack, Weights
from engine.plugin import Activation

_MOST_PARTS = 128  # of one concatenation


def lower(graph: Graph, logits: Addresses, parts: Parts, caches: Sequence[LayerCache]) -> Program:
    """`caches` has one for each attention call."""
    lowering = _Lowering(graph, Weights(graph, parts), caches)
    # Layer by layer, so that the recursion stays shallow and caches are written in their order.
    attended = [lowering.get(node.addresses) for node in graph.nodes if node.op == "attend"]
    result = lowering.shaped(logits, logits.size)
    lowering.line(lambda rows, x: x, result.shape, result)
    for stack in lowering.stacks:
        stack.declare(parts)
    return Program(lowering.lines, attended[-1])


class _Lowering:
    def __init__(self, graph: Graph, weights: Weights, caches: Sequence[LayerCache]) -> None:
        self.lines: list[Line] = []
        self.stacks: list[Stack] = []
        self._graph = graph
        self._weights = weights
        self._caches = caches
        self._made: dict[Hashable, Line] = {}
        self._open: dict[Hashable, tuple[Stack, Line]] = {}
        """The stacks that may still grow, by their input."""

    def line(self, function: Callable[..., Any], shape: Sequence[int], *inputs: Line) -> Line:
        self.lines.append(line := Line(function, inputs, tuple(shape)))
        line.number = len(self.lines) - 1
        return line

    def get(self, wanted: Addresses) -> Line:
        """These elements in this order, in whatever shape they come."""
        if (key := fingerprint(wanted)) not in self._made:
            self._made[key] = self._make(wanted.reshape(-1, wanted.shape[-1] if wanted.ndim else 1))
        return self._made[key]

    def shaped(self, wanted: Addresses | Line, *shape: int) -> Line:
        x = wanted if isinstance(wanted, Line) else self.get(wanted)
        if x.shape == shape:
            return x
        return self.line(lambda rows, x: rows.ops.reshape(x, shape), shape, x)

    def _grouped(self, wanted: Addresses) -> Line:
        """[groups, size], or [size] if there is one."""
        return self.shaped(wanted, *wanted.shape[len(wanted) == 1 :])

    def _make(self, wanted: Addresses) -> Line:
        graph, node = self._graph, self._graph.owner(wanted)
        for owner, _ in graph.owners(wanted):
            if owner.op == "unknown":
                raise UntraceableError(owner.detail)
        if graph.level(wanted) < Level.TOKEN:
            return self._looked_up(wanted)
        if rotation := find_rotation(graph, wanted):
            return self._rope(rotation.source, self._weights.rope_table(rotation))
        if len(wanted) > 1 and (wanted == wanted[0]).all():
            return self._concat([self.shaped(wanted[0], wanted.shape[1])] * len(wanted))
        if node is None:
            return self._joined(wanted)
        if node.op == "linear":
            return self._linear(node, wanted)
        whole, places = node.is_all(wanted), wanted - node.start
        if (node.op in (*UNARY, *BINARY, "neg")) and (whole or not _cut(places, node.width)):
            operands = (each[places] if np.ndim(each) else each for each in node.operands)
            return self._elementwise(node, *operands)
        if node.op == "norm" and wanted.size == node.width:
            groups = places.reshape(node.operands[0].shape)
            natural, order = np.arange(node.width).reshape(groups.shape), groups[0]
            if np.array_equal(np.sort(order), natural[0]) and (groups == natural[:, order]).all():
                return self._norm(node, order, wanted.shape)
        if whole:
            return getattr(self, f"_{node.op}")(node, *node.operands)  # type: ignore[no-any-return]
        if not (cut := _cut(places, node.width)):
            raise UntraceableError(f"it rearranges the result of {node.module}")
        return self._narrow(self.get(node.addresses), *cut)

    # Moving

    def _narrow(self, x: Line, groups: int, start: int, stop: int) -> Line:
        outer = (groups,) * (groups > 1)
        x = self.shaped(x, *outer, x.width // groups)
        x = self.line(lambda rows, x: rows.ops.narrow(x, start, stop), (*outer, stop - start), x)
        return self._concat([x]) if outer else x  # Not every op takes rows with gaps.

    def _concat(self, parts: Sequence[Line]) -> Line:
        def concat(rows: Rows, *values: Tensor) -> Tensor:
            mixed = len({each.dtype for each in values}) > 1
            return rows.ops.concat([cast(rows, each, True) for each in values] if mixed else values)

        width = sum(part.shape[-1] for part in parts)
        return self.line(concat, (*parts[0].shape[:-1], width), *parts)

    def _joined(self, wanted: Addresses) -> Line:
        owners = self._graph.owner_numbers(wanted)
        if (owners != owners[0]).any():
            wanted, owners = wanted.reshape(1, -1), owners.reshape(1, -1)
        edges = np.flatnonzero(np.diff(owners[0], prepend=-1, append=-1))
        if len(edges) > _MOST_PARTS:
            module = self._graph.nodes[owners.max()].module
            raise UntraceableError(f"it interleaves the result of {module} with others")
        return self._concat([self._grouped(wanted[:, a:b]) for a, b in pairwise(edges)])

    def _looked_up(self, wanted: Addresses) -> Line:
        if self._graph.level(wanted) == Level.POSITION:
            table = self._weights.table(wanted)
            return self.line(partial(_at_positions, table), (wanted.size,))
        row, zeros = self._weights.constant(wanted.reshape(1, -1), False), self._weights.first_row()
        return self.line(
            lambda rows: rows.ops.take_rows(row.value, _at_positions(zeros, rows)), (wanted.size,)
        )

    # Arithmetic

    def _elementwise(self, node: Node, a: Addresses, b: Any = None) -> Line:
        graph, wide = self._graph, node.wide
        kind: Any = node.op
        if kind in UNARY:
            x = self.get(a)
            return self.line(lambda rows, x: rows.ops.unary(kind, cast(rows, x, wide)), x.shape, x)
        if kind == "neg":
            kind, b = "mul", -1.0
        if kind == "mul" and (gated := self._gated(a, b) or self._gated(b, a)):
            return gated

        def binary(rows: Rows, a: Tensor, b: Tensor | float) -> Tensor:
            b = b if isinstance(b, float) else cast(rows, b, wide)
            return rows.ops.binary(kind, cast(rows, a, wide), b)

        if isinstance(b, float):
            x = self.get(a)
            return self.line(lambda rows, x: binary(rows, x, b), x.shape, x)
        if kind in COMMUTATIVE and _repeats(a)[1].size < _repeats(b)[1].size:
            a, b = (b, a) if graph.level(b) == Level.TOKEN else (a, b)
        shape, distinct = _repeats(b)
        if graph.level(b) == Level.TOKEN and distinct.size == b.size and b.max() > a.max():
            self.get(b)  # As in `_norm`.
        x = self.get(a)
        if graph.level(b) == Level.CONSTANT:
            alike = distinct.ravel() if distinct.size == 1 else b.reshape(x.shape)
            constant = self._weights.constant(alike, wide)
            return self.line(lambda rows, x: binary(rows, x, constant.value), x.shape, x)
        if distinct.size == b.size:
            return self.line(binary, x.shape, x, self.shaped(b, *x.shape))
        return self.line(
            binary, shape, self.shaped(x, *shape), self.shaped(distinct, *distinct.shape)
        )

    def _gated(self, activated: Any, up: Any) -> Line | None:
        """If the gate and the up projection can be the halves of one product."""
        graph, function = self._graph, self._graph.owner(activated)
        if not (function and function.op in get_args(Activation) and (second := graph.owner(up))):
            return None
        kind: Any = function.op
        if not (first := graph.owner(gate := graph.operand(activated, kind))):
            return None
        if first.op == second.op == "linear" and _input_of(first) == _input_of(second):
            stack, x = self._stack(first, 2 * up.size, "gate_up")
            stack.append(first, gate)
            stack.append(second, up)
        elif first is second and first.is_all(halves := np.concatenate([gate, up], -1)):
            x = self._grouped(halves)
        else:
            return None
        shape = (*x.shape[:-1], x.shape[-1] // 2)
        return self.line(lambda rows, x: rows.ops.gated_act(kind, cast(rows, x)), shape, x)

    def _stack(self, node: Node, width: int, role: str | None = None) -> tuple[Stack, Line]:
        x = self.shaped(node.operands[0], node.operands[0].size)
        self.stacks.append(stack := Stack(node.detail, role))
        return stack, self.line(stack.multiply, (width,), x)

    def _linear(self, node: Node, wanted: Addresses) -> Line:
        if (key := _input_of(node)) not in self._open:
            self._open[key] = self._stack(node, 0)
        stack, product = self._open[key]
        start = stack.append(node, wanted)
        return self.line(partial(stack.part, start, stack.width), (wanted.size,), product)

    def _norm(self, node: Node, order: Addresses, shape: Sequence[int]) -> Line:
        """With each group's elements in this order."""
        graph, (x, scales, shifts), (eps, centred) = self._graph, node.operands, node.detail
        # Sixteen bits would round a computed weight, such as 1 + w.
        wide = scales is not None and getattr(graph.owner(scales), "op", None) != "weight"
        weight, bias = (
            None if each is None else self._weights.constant(each[order], wide)
            for each in (scales, shifts)
        )
        weight = weight or self._weights.ones(len(order), wide)

        def norm(rows: Rows, x: Tensor) -> Tensor:
            x = cast(rows, x, wide)
            if centred:
                return rows.ops.layer_norm(x, weight.value, bias.value if bias else None, eps)
            return rows.ops.rms_norm(x, weight.value, eps)

        def add_norm(rows: Rows, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
            return rows.ops.add_rms_norm(cast(rows, a), cast(rows, b), weight.value, eps)

        x, total = x[:, order], graph.owner(x)
        terms = [graph.operand(x, "add", side) for side in (0, 1)]
        plain = total and len(x) == 1 and not (centred or wide or total.wide)
        is_sum = all(graph.level(t) == Level.TOKEN and _repeats(t)[1].size == t.size for t in terms)
        if plain and is_sum and fingerprint(x) not in self._made:
            # The later term first: its own norm may give the earlier, the residual stream.
            both = self.line(
                add_norm, (x.size,), *map(self._grouped, sorted(terms, key=np.max)[::-1])
            )
            normed, self._made[fingerprint(x)] = self._both(both)
            return normed
        self.get(x.reshape(shape))  # As heads, if that is how they are wanted.
        grouped = self._grouped(x)
        return self.line(norm, grouped.shape, grouped)

    def _both(self, pair: Line) -> tuple[Line, Line]:
        first = self.line(lambda rows, pair: pair[0], pair.shape, pair)
        return first, self.line(lambda rows, pair: pair[1], pair.shape, pair)

    def _rope(self, heads: Addresses, table: Constant) -> Line:
        def rope(rows: Rows, x: Tensor) -> Tensor:
            return rows.ops.rope(cast(rows, x), rows["positions"], table.value)

        return self.line(rope, heads.shape, self.shaped(heads, *heads.shape))

    # Nodes that are made whole, each by the method of its name

    def _token_ids(self, node: Node) -> Line:
        return self.line(lambda rows: rows["token_ids"], ())

    def _embed(self, node: Node, ids: Addresses) -> Line:
        self._weights.keep(matrix := node.detail)
        x = self.shaped(ids)
        return self.line(lambda rows, x: rows.ops.embed(x, matrix.value), (node.width,), x)

    def _head(self, node: Node, x: Addresses) -> Line:
        head = node.detail
        self._weights.keep(head.matrix, head.bias)
        given = self.shaped(x, x.size)
        return self.line(lambda rows, x: head(rows, cast(rows, x)), (node.width,), given)

    def _reduce(self, node: Node, groups: Addresses) -> Line:
        x, kind, wide = self._grouped(groups), node.detail, node.wide
        shape = (*x.shape[:-1], 1)
        return self.line(lambda rows, x: rows.ops.reduce(kind, cast(rows, x, wide)), shape, x)

    def _top_k(self, node: Node, groups: Addresses) -> Line:
        x, k = self._grouped(groups), node.detail
        pair = self.line(lambda rows, x: rows.ops.top_k(x, k), (*x.shape[:-1], k), x)
        values, self._made[node] = self._both(pair)
        return values

    def _indices(self, node: Node, values: Addresses) -> Line:
        self.get(values)
        return self._made[self._graph.owner(values)]

    def _gather(self, node: Node, x: Addresses, indices: Addresses) -> Line:
        inputs = map(self._grouped, (x, indices))
        return self.line(lambda rows, x, at: rows.ops.gather(x, at), (node.width,), *inputs)

    def _segment_linear(self, node: Node, x: Addresses, chosen: Addresses) -> Line:
        self._weights.keep(matrix := node.detail)
        outputs = node.width // chosen.size

        def multiply(rows: Rows, segments: Tensor, x: Tensor) -> Tensor:
            return rows.ops.segment_linear(cast(rows, x), matrix.value, segments, outputs)

        inputs = self.shaped(chosen, chosen.size), self.shaped(x, *x.shape)
        return self.line(multiply, (chosen.size, outputs), *inputs)

    def _weighted_sum(self, node: Node, x: Addresses, weights: Addresses) -> Line:
        def add_up(rows: Rows, weights: Tensor, x: Tensor) -> Tensor:
            return rows.ops.weighted_sum(cast(rows, x), cast(rows, weights))

        inputs = self.shaped(weights, weights.size), self.shaped(x, *x.shape)
        return self.line(add_up, (node.width,), *inputs)

    def _attend(self, node: Node, q: Addresses, k: Addresses, v: Addresses, sinks: Any) -> Line:
        graph, cache, table = self._graph, self._caches[node.detail], None
        order = pairing_order(graph, k)  # Both in one order, which leaves their products the same.
        q, k = q[:, order], k[:, order]
        of_q, of_k = find_rotation(graph, q), find_rotation(graph, k)
        if of_q and of_k and all(map(np.array_equal, of_q[1:], of_k[1:])):
            q, k, table = of_q.source, of_k.source, self._weights.rope_table(of_k)
        sinks = self._weights.constant(sinks, wide=True) if cache.spec.sinks else None

        def attend(rows: Rows, *inputs: Tensor) -> Tensor:
            ops, (q, k, v) = rows.ops, (cast(rows, each) for each in inputs)
            k, v = cache.scaled(ops, k, v)
            if table:
                q = ops.rope_write_kv(q, k, v, rows["positions"], table.value, *cache.place)
            else:
                ops.write_kv(k, v, *cache.place)
            return ops.reshape(cache.attend(ops, q, sinks.value if sinks else None), (width,))

        width, inputs = node.width, [self.shaped(each, *each.shape) for each in (q, k, v)]
        self._open.clear()
        return self.line(attend, (width,), *inputs)


def _at_positions(table: Constant, rows: Rows) -> Tensor:
    return rows.ops.take_rows(table.value, rows["positions"])


def _input_of(linear: Node) -> Hashable:
    """The same for linear layers that can share a matrix."""
    matrix = linear.detail.matrix
    apart = None if matrix.quantize else matrix
    return fingerprint(linear.operands[0]), linear.detail.bias is None, apart


def _cut(places: Addresses, width: int) -> tuple[int, int, int] | None:
    """If they are one range of each of so many equal groups: that number, and the range."""
    flat, start = places.ravel(), int(places.flat[0])
    count = 1 + int(np.count_nonzero(np.diff(flat) != 1))
    size, stride = flat.size // count, width // count
    ranges = start + np.arange(count)[:, None] * stride + np.arange(size)
    fits = width % count == 0 and start + size <= stride and np.array_equal(flat, ranges.ravel())
    return (count, start, start + size) if fits else None


def _repeats(addresses: Addresses) -> tuple[tuple[int, ...], Addresses]:
    """A shape for them, and as few of them as are broadcast to it."""
    flat = addresses.ravel()
    firsts = np.flatnonzero(flat == flat[0])
    if len(firsts) in (1, flat.size) or flat.size % len(firsts):
        return flat.shape, flat[:1] if len(firsts) == flat.size else flat
    runs, periods = flat.reshape(-1, len(firsts)), flat.reshape(len(firsts), -1)
    if (runs == runs[:, :1]).all():
        return runs.shape, runs[:, :1]
    return (periods.shape, periods[:1]) if (periods == periods[0]).all() else (flat.shape, flat)
