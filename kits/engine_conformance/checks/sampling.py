"""The sampling ops against their definitions, worked out here in float64."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator

from engine.plugin import Device, Ops, as_tensor
from engine.plugin.ops import SAMPLING_OPS
from engine_conformance.case import Case, Failed, expect, explain
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.comparison import expect_close
from engine_conformance.guards import Guarded

Call = Callable[..., Any]

_TOLERANCE = 1e-5
_MARGIN = 1e-3  # Cut-offs and draws keep this share of the mass away from any boundary.


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    return checked.for_each_variant(_cases, quantised=False)


def _cases(checked: CheckedPlatform, device: Device, variant: Variant) -> Iterator[Case]:
    ops = device.ops(variant.dtype)
    vocabularies = (77,) if checked.settings.quick else (5, 77, 1024, 50257)
    for op in SAMPLING_OPS:
        yield Case(op, str(variant), partial(_op, ops, op, vocabularies))


def _op(ops: Ops, op: str, vocabularies: tuple[int, ...]) -> str:
    def call(*arguments: Any, method: str = op) -> Any:
        guarded = {
            index: Guarded(torch.from_numpy(argument), ops.device, "contiguous")
            for index, argument in enumerate(arguments)
            if isinstance(argument, ndarray)
        }
        placed = (guarded[i].tensor if i in guarded else a for i, a in enumerate(arguments))
        result = getattr(ops, method)(*placed)
        if method not in ("sample", "logprobs"):  # The others may overwrite their first argument.
            guarded[0].allow_changes()
        intact = all(each.intact() for each in guarded.values())
        expect(intact, "it writes to an input, or to the guard beside it")
        return tuple(map(as_tensor, result)) if isinstance(result, tuple) else as_tensor(result)

    native = op in ops.native()
    for vocabulary in vocabularies if native else vocabularies[:2]:
        try:
            _CHECKS[op](call, np.random.default_rng(vocabulary), vocabulary)
        except Exception as error:
            raise Failed(f"{op} over {vocabulary:,} tokens: {explain(error)}") from error
    return "" if native else "core's reference"


def _logits(random: Generator, rows: int, vocabulary: int) -> ndarray:
    """Odd rows are full of ties. Some have tokens masked, and some lie far from zero."""
    logits = random.normal(0, 3, (rows, vocabulary))
    logits[1::2] = logits[1::2].round()
    logits[2::3, 1::3] = -np.inf
    logits[3::5] += 200
    logits[4::5] -= 200
    return logits.astype(np.float32)


def _same(name: str, got: torch.Tensor, want: ndarray, dtype: torch.dtype = torch.float32) -> None:
    expect(got.dtype == dtype, f"{name} is {got.dtype}, not {dtype}")
    expect_close(name, got, torch.from_numpy(want), _TOLERANCE if dtype.is_floating_point else 0)


def _edit_logits(call: Call, random: Generator, vocabulary: int) -> None:
    logits = _logits(random, 5, vocabulary)
    places = random.permutation(logits.size)[: min(300, logits.size // 2)]
    index = np.stack(np.divmod(places, vocabulary), axis=1).astype(np.int32)
    values = random.uniform((0.5, -5), (2, 5), (len(places), 2)).astype(np.float32)
    values[0, 1] = -np.inf
    want = logits.astype(np.float64)
    for (row, token), (penalty, bias) in zip(index, values, strict=True):
        old = want[row, token]
        want[row, token] = (old / penalty if old > 0 else old * penalty) + bias
    _same("the result", call(logits, index, values), want)

    entries, rows = np.hstack([index[:, 1:], values.view(np.int32)]), []
    lists = np.zeros((len(logits), len(index), 3), np.int32)
    for place, row in enumerate(np.unique(index[:, 0])[::-1]):
        own = entries[index[:, 0] == row]
        lists[place, : len(own)] = own
        rows.append((row, place, len(own)))
    kept = lists, np.array(rows, np.int32), len(index)
    _same("edit_logits_from", call(logits, *kept, method="edit_logits_from"), want)


def _mask_logits(call: Call, random: Generator, vocabulary: int) -> None:
    logits, rows = _logits(random, 5, vocabulary), np.array([4, 0, 3], np.int32)
    words = random.integers(2**32, size=(len(rows), -(-vocabulary // 32)), dtype=np.uint32)
    allowed = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")[:, :vocabulary]
    want = logits.copy()
    want[rows] = np.where(allowed, logits[rows], -np.inf)
    _same("the result", call(logits, rows, words.view(np.int32)), want)


def _logprobs(call: Call, random: Generator, vocabulary: int) -> None:
    logits = _logits(random, 7, vocabulary)
    tokens = random.integers(vocabulary, size=7, dtype=np.int32)
    want = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    for top in sorted({0, 1, min(20, vocabulary), min(1024, vocabulary)}):
        chosen, ids, values = call(logits, tokens, top)
        _same("the chosen tokens' logprob", chosen, want[np.arange(7), tokens])
        _same(f"the top {top}'s logprob", values, -np.sort(-want)[:, :top])
        expect(ids.dtype == torch.int32, f"the ids are {ids.dtype}, not torch.int32")
        found = ids.cpu().numpy()  # Equal logprobs may come in any order.
        _same(f"by its id, the top {top}'s logprob", values, np.take_along_axis(want, found, 1))
        expect(all(len(set(row)) == top for row in found), f"the top {top} repeats a token")


def _sample(call: Call, random: Generator, vocabulary: int) -> None:
    logits = _logits(random, 8, vocabulary)
    logits[4, -1], logits[5], logits[6, 0] = np.nan, -np.inf, np.inf
    logits[7, -1] = 50
    want = np.where(np.isfinite(logits.max(axis=1)), logits.argmax(axis=1), -1)
    _same("the greedy token", call(logits, None), want, torch.int32)
    settings = np.tile(np.array([0, 3, 0.5, 0.1, 0.9], np.float32), (8, 1))
    settings[4:7, 0] = 1
    _same("the greedy or impossible token", call(logits, settings), want, torch.int32)
    ids = np.array([-8, 3, -5, 0, -1], np.int32)
    fed = call(ids, want.astype(np.int32), method="feed_tokens")
    _same("feed_tokens", fed, np.array([want[7], 3, 0, 0, want[0]]), torch.int32)

    top_ks = (0, 1, 3, 40, vocabulary + 9)
    grid = list(product((0.05, 0.7, 1.3), top_ks, (1, 0.3, 0.9), (0, 0.05)))
    draws = []
    for row, filters in zip(
        _logits(random, 7, vocabulary).take(range(len(grid)), 0, mode="wrap"), grid, strict=True
    ):
        draws += [(row, *draw) for draw in _draws(random, row, *filters)]
    for start in range(0, len(draws), 67):
        rows, chosen, tokens = zip(*draws[start : start + 67], strict=True)
        got = call(np.stack(rows), np.array(chosen, np.float32)).tolist()
        for drawn, token, (temperature, k, p, min_p, u) in zip(got, tokens, chosen, strict=True):
            how = f"temperature {temperature}, top-k {k}, top-p {p:.4g}, min-p {min_p:.4g}"
            expect(drawn == token, f"at {how} and uniform {u:.6g} it draws {drawn}, not {token}")


def _draws(
    random: Generator, logits: ndarray, temperature: float, k: int, p: float, min_p: float
) -> Iterator[tuple[tuple[float, ...], int]]:
    """Settings near these for which rounding cannot change the draw, each with its token."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if 0 < k < len(weights):
        weights[weights < np.sort(weights)[-k]] = 0
    levels, counts = np.unique(weights, return_counts=True)
    levels, shares = levels[::-1], (levels * counts)[::-1] / weights.sum()
    above = shares.cumsum() - shares
    if p < 1:
        last = np.flatnonzero((above < p) & (shares > 2 * _MARGIN))[-1]
        p = above[last] + shares[last] / 2
        weights[weights < levels[last]] = 0
    while min_p and np.isclose(levels, min_p, rtol=_MARGIN).any():
        min_p *= 1.01
    weights[weights < min_p] = 0

    shares = weights / weights.sum()
    ends, likely = shares.cumsum(), np.flatnonzero(shares > 3 * _MARGIN)
    # Just inside each end of a token's interval: any other kept set moves one of them out of it.
    rarest, other = likely[shares[likely].argmin()], random.choice(likely)
    yield (temperature, k, p, min_p, ends[rarest] - _MARGIN), rarest
    yield (temperature, k, p, min_p, ends[other] - shares[other] + _MARGIN), other
    if len(likely) == np.count_nonzero(weights) and (k in range(1, 41) or p < 1 or min_p):
        yield (temperature, k, p, min_p, 0.0), likely[0]
        yield (temperature, k, p, min_p, 1 - 2**-24), likely[-1]


_CHECKS = {
    "edit_logits": _edit_logits,
    "mask_logits": _mask_logits,
    "sample": _sample,
    "logprobs": _logprobs,
}
