"""The arguments that each stateless op is tried on. An op that joins `Ops` gets its own here."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor

from engine.plugin import Activation, Weight
from engine.plugin.ops import Binary, Reduction

Arguments = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class MatrixArgument:
    """To be packed by the ops under test."""

    values: Tensor
    wide: bool = False
    """In float32, whatever the model's format is."""
    packed: Weight | None = None
    """If they have packed it already."""


@dataclass(frozen=True)
class Table:
    """A constant of the model, which is never strided."""

    values: Tensor


class OpArguments:
    """Sizes fall on both sides of the usual vector and tile widths, and most are odd."""

    def __init__(self, activations: torch.dtype, model: torch.dtype, thorough: bool) -> None:
        self._dtype = activations
        self._model = model
        self._thorough = thorough
        self._random = torch.Generator().manual_seed(0)
        # Composites do part of their work in float32, whatever the activations are.
        self._dtypes = list(dict.fromkeys([activations, torch.float32]))
        # None is a lone value, which would be judged against its own size, however near zero.
        self._shapes = self._some([(3, 77)], [(40, 1), (1, 576), (17, 33), (133, 96), (2, 4111)])

    def routers(self) -> Iterator[Arguments]:
        """For `linear`: some models choose their experts in float32."""
        yield (
            self._normal(19, 104).float(),
            MatrixArgument(self._matrix(12, 104).values, wide=True),
            None,
        )

    def of(self, op: str) -> Iterator[Arguments]:
        yield from getattr(self, f"_{op}")()

    def _embed(self) -> Iterator[Arguments]:
        for rows, vocabulary, width in self._some([(5, 67, 72)], [(1, 1, 1), (133, 301, 577)]):
            yield self._indices(rows, vocabulary), self._matrix(vocabulary, width)

    def _linear(self) -> Iterator[Arguments]:
        sizes = [(7, 1), (33, 17), (96, 64), (257, 576), (1030, 40), (48, 4131)]
        for index, (outputs, inputs) in enumerate(self._some([(75, 104)], sizes)):
            matrix, bias = self._matrix(outputs, inputs), self._normal(outputs)
            every_tile = [*range(2, 41), 64, 65, 131, 259, 530]
            for rows in self._some([1, 19], every_tile if index == 0 else [6, 133]):
                yield self._normal(rows, inputs), matrix, bias if (rows + index) % 3 == 1 else None
        # Rows that one activation scale cannot serve, and one that has no scale at all.
        scales = torch.tensor([[100.0], [0.0], [0.01], [1.0]])
        yield (self._normal(4, 96) * scales).to(self._dtype), self._matrix(64, 96), None

    def _unary(self) -> Iterator[Arguments]:
        for shape in self._shapes[:3]:
            for kind in get_args(Activation):
                yield kind, self._wide(*shape)
            for kind, dtype in product(("sigmoid", "tanh", "softplus"), self._dtypes):
                yield kind, self._wide(*shape).to(dtype)
            for dtype in self._dtypes:
                yield "exp", self._wide(*shape).clamp(max=2).to(dtype)
            for kind, dtype in product(("rsqrt", "sqrt"), self._dtypes):
                yield kind, (3 * self._normal(*shape)).exp().clamp(1e-4, 1e4).to(dtype)

    def _binary(self) -> Iterator[Arguments]:
        shapes = self._some([((3, 77), (3, 77)), ((5, 3, 9), (5, 1, 9))], [((133, 33), (33,))])
        for kind, dtype in product(get_args(Binary), self._dtypes):
            for a, b in [*shapes, ((3, 77), (3, 1))]:
                yield kind, self._normal(*a).to(dtype), self._normal(*b).to(dtype)
            yield kind, self._normal(3, 77).to(dtype), 0.375

    def _reduce(self) -> Iterator[Arguments]:
        for shape, dtype in product([*self._shapes, (5, 3, 9)], self._dtypes):
            for kind in get_args(Reduction):
                yield kind, self._normal(*shape).square().to(dtype)

    def _cast(self) -> Iterator[Arguments]:
        for source, target in product(dict.fromkeys([*self._dtypes, self._model]), repeat=2):
            for shape in ((3, 77), (5, 3, 9)):
                yield torch.randn(shape, generator=self._random).to(source), target

    def _concat(self) -> Iterator[Arguments]:
        for dtype, lead in product(self._dtypes, ((3,), (5, 3))):
            yield ([self._normal(*lead, width).to(dtype) for width in (9, 1, 40)],)

    def _take_rows(self) -> Iterator[Arguments]:
        for shape, dtype in product([*self._shapes, (5, 3, 9)], self._dtypes):
            yield self._normal(*shape).to(dtype), self._indices(7, shape[0])
        yield Table(self._normal(67, 77)), self._indices(7, 67)  # as of learned positions

    def _narrow(self) -> Iterator[Arguments]:
        yield self._normal(3, 77), 5, 38
        yield self._normal(5, 3, 18), 9, 18

    def _reshape(self) -> Iterator[Arguments]:
        yield self._normal(3, 77), (7, 11)
        yield self._normal(5, 3, 9), (27,)

    def _top_k(self) -> Iterator[Arguments]:
        for (shape, k), dtype in product((((3, 77), 8), ((5, 3, 9), 2), ((9, 4), 4)), self._dtypes):
            yield (2 * self._normal(*shape)).round().to(dtype), k  # With many ties.

    def _gather(self) -> Iterator[Arguments]:
        for dtype in self._dtypes:
            yield self._normal(5, 77).to(dtype), self._indices(15, 77).view(5, 3)

    def _segment_linear(self) -> Iterator[Arguments]:
        sizes = self._some([(7, 5, 32, 104)], [(1, 3, 96, 33), (133, 4, 64, 96), (40, 9, 160, 16)])
        for rows, count, outputs, inputs in sizes:
            stack, bias = self._matrix(count * outputs, inputs), Table(self._normal(count, outputs))
            segments = self._indices(2 * rows, count + 1).view(rows, 2) - 1
            every = Table(torch.arange(count, dtype=torch.int32)[None])
            yield self._normal(rows, 1, inputs), stack, segments, outputs, None
            yield self._normal(rows, 2, inputs), stack, segments, outputs, bias
            yield self._normal(rows, count, inputs), stack, every, outputs, None

    def _weighted_sum(self) -> Iterator[Arguments]:
        for rows, k, width in self._some([(5, 3, 77)], [(1, 1, 8), (133, 8, 96)]):
            yield self._normal(rows, k, width), self._normal(rows, k)

    def _sinkhorn(self) -> Iterator[Arguments]:
        for rows, n, iterations in self._some([(19, 4, 3)], [(1, 3, 1), (133, 5, 20)]):
            yield self._wide(rows, n * n).float().view(rows, n, n), iterations, 1e-3

    def _route(self) -> Iterator[Arguments]:
        for rows, experts, chosen in self._some([(7, 12, 3)], [(1, 4, 1), (133, 160, 6)]):
            logits = self._normal(rows, experts).mul(4).round().div(4)  # With many ties.
            correction = Table(torch.randn(experts, generator=self._random))
            yield logits, chosen, "softmax", True, 1.0, None, None
            yield logits, chosen, "softmax", False, 2.5, None, None
            yield logits, chosen, "sigmoid", False, 1.0, None, None
            yield logits, chosen, "sigmoid", True, 2.5, correction, (min(experts // 2, 4), 2)

    def _moe(self) -> Iterator[Arguments]:
        for rows, hidden, size in self._some([(7, 64, 32)], [(1, 32, 48), (133, 96, 64)]):
            routing = self._indices(2 * rows, 5).view(rows, 2), self._normal(rows, 2)
            stacks = self._matrix(5 * 2 * size, hidden), self._matrix(5 * hidden, size)
            yield "silu", self._normal(rows, hidden), *routing, *stacks

    def _lora(self) -> Iterator[Arguments]:
        for rows, outputs, inputs in self._some([(7, 75, 104)], [(2, 64, 33), (133, 96, 64)]):
            stacks = self._matrix(3 * 32, inputs), self._matrix(3 * -(-outputs // 32) * 32, 32)
            adapters = self._indices(rows, 4) - 1
            yield self._normal(rows, outputs), self._normal(rows, inputs), adapters, *stacks

    def _layer_norm(self) -> Iterator[Arguments]:
        for (rows, width), eps in product(self._shapes, (1e-6, 1e-3)):
            bias = self._normal(width) if eps > 1e-4 else None
            yield self._uneven(rows, width), self._normal(width), bias, eps

    def _rms_norm(self) -> Iterator[Arguments]:
        for (rows, width), eps in product(self._shapes, (1e-6, 1e-3)):
            yield self._uneven(rows, width), self._normal(width), eps

    def _add_rms_norm(self) -> Iterator[Arguments]:
        for (rows, width), eps in product(self._shapes, (1e-6, 1e-3)):
            yield self._uneven(rows, width), self._uneven(rows, width), self._normal(width), eps

    def _gated_act(self) -> Iterator[Arguments]:
        for (rows, width), kind in product(self._shapes, get_args(Activation)):
            yield kind, torch.cat([self._wide(rows, width), self._normal(rows, width)], dim=1)

    def _rope(self) -> Iterator[Arguments]:
        shapes = [(1, 1, 2), (1, 9, 64), (133, 4, 16), (6, 2, 128), (2, 1, 256), (7, 5, 6)]
        for tokens, heads, size in self._some([(5, 3, 80)], shapes):
            angles = 7 * torch.rand(600, size // 2, generator=self._random)
            table = Table(torch.cat([angles.cos(), angles.sin()], dim=1))
            yield self._normal(tokens, heads, size), self._indices(tokens, 600), table

    def _add_rms_norm_linear(self) -> Iterator[Arguments]:
        for x, residual, weight, eps in self._add_rms_norm():
            yield x, residual, weight, eps, self._matrix(75, x.shape[1]), self._normal(75)

    def _gated_act_linear(self) -> Iterator[Arguments]:
        for kind, x in self._gated_act():
            yield kind, x.clamp(-3, 3), self._matrix(75, x.shape[1] // 2), None

    def _rms_norm_rope(self) -> Iterator[Arguments]:
        for x, positions, table in self._rope():
            yield x, self._normal(x.shape[2]), 1e-6, positions, table

    def _some(self, always: list[Any], more: list[Any]) -> list[Any]:
        return always + more if self._thorough else always

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._dtype)

    def _wide(self, rows: int, width: int) -> Tensor:
        """Far enough out, in the last row, for a careless exponential to overflow."""
        x = 2 * self._normal(rows, width)
        if rows > 1:
            x[-1] *= 60
        return x

    def _uneven(self, rows: int, width: int) -> Tensor:
        """Rows so small that eps matters, and so large that their squares overflow float16."""
        scales = torch.tensor([1.0, 0.02, 300.0]).repeat(rows)[:rows, None]
        return (self._normal(rows, width) * scales).to(self._dtype)

    def _indices(self, count: int, bound: int) -> Tensor:
        indices = torch.randint(bound, (count,), generator=self._random, dtype=torch.int32)
        indices[0], indices[-1] = 0, bound - 1
        return indices

    def _matrix(self, outputs: int, inputs: int) -> MatrixArgument:
        values = torch.randn(outputs, inputs, generator=self._random) * inputs**-0.5
        return MatrixArgument(values.to(self._model))
