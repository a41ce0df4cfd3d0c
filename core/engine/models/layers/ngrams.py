"""A large table that the last few tokens look rows up in, by their hashes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count, islice
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored, read_indices
from engine.models.layers.block import Function
from engine.models.layers.norm import Norm
from engine.models.layers.projection import elements, projection, split
from engine.models.layers.recurrent import convolution

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_SCORE = 1e-6


@dataclass(frozen=True)
class NgramMemory:
    """What is found gives a key for each residual stream, and one value. A stream gets as much of
    the value as it agrees with its key, and a convolution of that."""

    name: str
    longest: int
    """It looks up the last 2 tokens, the last 3, and so on up to this many."""
    heads: int
    """For each length. Each head has its own part of the table, with a prime number of rows."""
    head_size: int
    primes: tuple[int, int]
    """Those are the primes from the first number on, less as many as the second."""
    unit: int
    """The table's rows are padded to a multiple of this."""
    files: int
    """Into how many tensors a checkpoint may cut the table."""
    separator: int
    """The token that ends a document."""
    width: int
    """The taps of the convolution, which are `longest` tokens apart."""
    eps: float

    def build(self, parts: Parts, streams: int, hidden: int) -> Function:
        """Takes the streams, [tokens, streams * hidden], and gives what is to be added to them."""
        import torch

        name, total, heads = self.name, streams * hidden, (self.longest - 1) * self.heads
        own, _ = parts.shard.tensor.heads(heads, heads)
        look_up, columns = self._look_up(parts, own), elements(own, self.head_size)
        stored = (
            projection(f"{name}.{part}_proj", outputs, heads * self.head_size, columns=columns)
            for part, outputs in (("key", total), ("value", hidden))
        )
        project = parts.linear("memory", *stored, row_parallel=True)
        key_norm, query_norm, value_norm = (
            Norm(f"{name}.norm_{part}", self.eps, unit_offset=True).build_for_each(
                parts, streams, hidden
            )
            for part in ("key", "query", "conv")
        )
        reach = (self.width - 1) * self.longest + 1

        def spread(taps: Tensor) -> Tensor:
            result = taps.new_zeros(total, 1, reach)
            result[..., :: self.longest] = taps
            return result

        shape, viewed = (total, 1, self.width), (total, 1, reach)
        convolve = convolution(
            parts, Stored(f"{name}.conv1d.weight", shape, None, None, spread, viewed)
        )

        def recall(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            keys, value = split(ops, project(rows, look_up(rows)), total, hidden)
            products = ops.binary("mul", key_norm(rows, keys), query_norm(rows, x))
            products = ops.reshape(ops.cast(products, torch.float32), (streams, hidden))
            scores = ops.binary("mul", ops.reduce("sum", products), hidden**-0.5)
            signs = ops.binary("sub", ops.binary("mul", ops.binary("at_least", scores, 0), 2), 1)
            sizes = ops.binary("max", ops.binary("mul", scores, signs), _LEAST_SCORE)
            gates = ops.unary("sigmoid", ops.binary("mul", ops.unary("sqrt", sizes), signs))
            values = ops.reshape(ops.concat([value] * streams), (streams, hidden))
            values = ops.reshape(ops.binary("mul", values, ops.cast(gates, x.dtype)), (total,))
            nearby = ops.unary("silu", convolve(rows, value_norm(rows, values)))
            return ops.binary("add", values, nearby)

        return recall

    def _look_up(self, parts: Parts, own: range) -> Callable[[Rows], Tensor]:
        """The rows of these heads, side by side."""
        import torch

        name, (least, skipped) = f"{self.name}.ple_embedding", self.primes
        sizes = list(islice(primes(least), skipped, skipped + (self.longest - 1) * self.heads))
        starts = list(accumulate(sizes, initial=0))
        padded = -(-starts[-1] // self.unit) * self.unit
        whole = f"{name}.ngram_embedding.weight"
        each = padded if whole in parts.stored else -(-padded // self.files)

        def file(index: int) -> str:
            return (
                whole if whole in parts.stored else f"{name}.ngram_embedding.shard_{index}.weight"
            )

        def pieces(start: int, stop: int) -> Iterator[Stored]:
            for first in range(start - start % each, stop, each):
                wanted = range(max(start - first, 0), min(stop - first, each))
                yield Stored(
                    file(first // each), (min(each, padded - first), self.head_size), wanted
                )

        tables = [parts.matrix("memory", *pieces(*starts[h : h + 2]), used=0) for h in own]
        stored = Stored(f"{name}.layer_multipliers", (self.longest,))
        parts.names.update([stored.name, *map(file, range(-(-padded // each)))])
        multipliers = parts.constant("memory", partial(read_indices, stored, 1 << 63), wide=True)
        divisors = torch.tensor(sizes, dtype=torch.int32).view(-1, self.heads)
        moduli = parts.constant("memory", lambda _: divisors, wide=True)
        cache = parts.recurrent_state("conv", (self.longest, self.longest - 1))

        def look_up(rows: Rows) -> Tensor:
            ops, hashing = rows.ops, (multipliers.value, moduli.value, self.separator)
            found = ops.hash_ngrams(rows["token_ids"], *hashing, *cache.place)
            ids = (ops.reshape(ops.narrow(found, head, head + 1), ()) for head in own)
            return ops.concat(
                [ops.embed(*pair) for pair in zip(ids, (t.value for t in tables), strict=True)]
            )

        return look_up


def primes(least: int) -> Iterator[int]:
    for number in count(max(least, 2)):
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            yield number
