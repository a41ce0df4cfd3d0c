"""Recognising RoPE, however it is spelled: pairs of elements that turn by a position's angle."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from engine.models.transformers_tier.trace.graph import NOWHERE, Addresses, Graph, Level


class Rotation(NamedTuple):
    """The arguments of `Ops.rope`."""

    source: Addresses
    """[heads, size]"""
    table: Addresses
    """[size]: the cosines and then the sines, but for their signs. NOWHERE if it does not turn."""
    signs: Addresses


class _Term(NamedTuple):
    """sign * x * factor"""

    x: Addresses
    factor: Addresses
    sign: Addresses


def pairing_order(graph: Graph, heads: Addresses) -> Addresses:
    """The order of a head's elements in which `Ops.rope` would pair them as the model does."""
    first, second = _terms(graph, heads[0])
    pairs: dict[frozenset[int], list[int]] = {}
    turning = (first.x != NOWHERE) & (second.x != NOWHERE)
    for place in np.flatnonzero(turning).tolist():
        pairs.setdefault(frozenset((first.x[place], second.x[place])), []).append(place)
    still = np.flatnonzero(~turning)
    if not pairs or len(still) % 2 or any(len(pair) != 2 for pair in pairs.values()):
        return np.arange(heads.shape[1])
    return np.concatenate([np.array(list(pairs.values())).T, still.reshape(2, -1)], 1).ravel()


def find_rotation(graph: Graph, heads: Addresses) -> Rotation | None:
    """If these elements, in this order, are what `Ops.rope` gives."""
    if heads.ndim != 2 or heads.shape[1] % 2:
        return None
    lower, upper = np.split(heads, 2, axis=1)
    (a, b), (c, d) = _terms(graph, lower), _terms(graph, upper)
    turning = (a.x != NOWHERE) & (b.x != NOWHERE)
    if not turning.any():
        return None
    # lower = a + b = u * cos - v * sin, and upper = c + d = v * cos + u * sin.
    swapped = c.x != b.x
    c, d = _Term(*np.where(swapped, d, c)), _Term(*np.where(swapped, c, d))
    is_rotation = (c.x == b.x) & (c.factor == a.factor) & (c.sign == a.sign)
    is_rotation &= (d.x == a.x) & (d.factor == b.factor) & (d.sign == -b.sign)
    both = np.tile(turning, 2)
    table = np.where(both, np.concatenate([a.factor, d.factor], 1), NOWHERE)
    signs = np.where(both, np.concatenate([a.sign, d.sign], 1), 0)
    if not is_rotation[turning].all() or (table != table[0]).any() or (signs != signs[0]).any():
        return None
    return Rotation(np.where(both, np.concatenate([a.x, b.x], 1), heads), table[0], signs[0])


def _terms(graph: Graph, sums: Addresses) -> tuple[_Term, _Term]:
    first, second = (
        _term(graph, np.maximum(graph.operand(sums, "add", side), graph.operand(sums, "sub", side)))
        for side in (0, 1)
    )
    subtracted = graph.operand(sums, "sub") != NOWHERE
    return first, second._replace(sign=np.where(subtracted, -second.sign, second.sign))


def _term(graph: Graph, products: Addresses) -> _Term:
    x, factor = graph.operand(products, "mul"), graph.operand(products, "mul", 1)
    by_position = np.zeros(products.shape, bool)
    for node, part in graph.owners(factor):
        by_position[part] = node.level == Level.POSITION
    negated = graph.operand(x, "neg")
    x = np.where(negated == NOWHERE, x, negated)
    return _Term(np.where(by_position, x, NOWHERE), factor, np.where(negated == NOWHERE, 1, -1))
