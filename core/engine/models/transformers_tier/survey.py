"""Finding out how a module attends, and proving that it can be served, before any weight is read.

It runs on a few tokens with stand-in weights. Serving is right if each attention call is one
that a cache can stand for, and if all the rest depends on a token and its position alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from engine.models.builder.parts import Linear, Matrix
from engine.models.transformers_tier.layers import IMPLEMENTATION, Work, attention, forward

_MASKED = "engine_survey"
_TOKENS = 10  # One more is a prime, which is unlikely to be any of the model's own sizes.


class UnservableError(Exception):
    """Its text completes "cannot be served: ..."."""


def survey(module: Any, vocab_size: int, context: int) -> list[tuple[Any, dict[str, Any]]]:
    """For each attention call in turn, its module and the arguments of `Parts.cache`."""
    positions = torch.arange(min(_TOKENS, context))
    ids = (positions * 7 + 5) % vocab_size
    module.config._attn_implementation = _MASKED
    switch = module.engine_link.rope_switch
    expected = forward(module, work := _Survey(context), ids, positions, positions < switch)
    module.config._attn_implementation = IMPLEMENTATION
    if not work.caches:
        raise UnservableError("it does not attend through transformers' AttentionInterface")

    # The same tokens backwards, beside one from the end of the context.
    ids = torch.cat([ids.flip(0), ids[:1]])
    positions = torch.cat([positions.flip(0), torch.tensor([context - 1])])
    with _FarAlong(len(ids), context):
        found = forward(module, _StandIns(), ids, positions, positions < switch)
    if not _close(found[:-1].flip(0), expected):
        raise UnservableError(
            "outside attention, a token's result depends on the tokens beside it (as it does with "
            "recurrent state, or with positions that are counted from the start of the batch)"
        )
    return work.caches


def stand_in(like: Tensor) -> Tensor:
    """Noise of this shape that takes next to no memory."""
    noise = torch.randn(sum(like.shape) + 1, generator=torch.Generator().manual_seed(0))
    return (noise / 8 + (like.dim() < 2)).as_strided(like.shape, [1] * like.dim())


class _FarAlong(TorchFunctionMode):
    """Code that numbers a step's tokens for itself finds them at the end of the context, where
    effects show that begin only after thousands of positions."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__()
        self._tokens = tokens
        self._offset = max(context - tokens, 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        numbered = func is torch.arange and len(result) == self._tokens
        return result + self._offset if numbered else result


class _StandIns(Work):
    """Each row of a result depends on that row of the inputs, and on nothing else."""

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        return ((ids[:, None] + 1) * torch.arange(1, matrix.shape[1] + 1)).sin()

    def linear(self, x: Tensor, linear: Linear, head: bool) -> Tensor:
        return _spread(x, linear.matrix.shape[0])

    def segment_linear(self, x: Tensor, matrix: Matrix, chosen: Tensor, outputs: int) -> Tensor:
        return _spread(x, outputs).expand(*chosen.shape, outputs)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        shape = q.shape[1], v.shape[2]
        q, k, v = (_spread(x.flatten(1), shape[0] * shape[1]) for x in (q, k, v))
        return (q + k / 2 + v / 3).view(-1, *shape)


class _Survey(_StandIns):
    def __init__(self, context: int) -> None:
        self.caches: list[tuple[Any, dict[str, Any]]] = []
        self._context = context
        self._reaches: dict[object, dict[str, int]] = {}

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        if (rule := getattr(mask, "engine_rule", None)) is None:
            raise UnservableError("it makes its own attention mask, or adds a bias to it")
        if not getattr(module, "is_causal", True):  # Eager attention alone does not heed it.
            raise UnservableError("its attention is not causal, windowed or chunked")
        if len(q) != len(k) or v.shape[2] > k.shape[2]:
            raise UnservableError("its keys and values do not fit a KV cache")
        if rule not in self._reaches:
            self._reaches[rule] = _reach(rule, self._context)
        reach, size, sinks = self._reaches[rule], q.shape[2], options.get("s_aux")
        scale, cap = float(options.get("scaling") or size**-0.5), options.get("softcap")

        # Small scores show a bias or a sink, and large ones a cap.
        noise = torch.Generator().manual_seed(0)
        queries, keys, values = (torch.randn(x.shape, generator=noise) for x in (q, k, v))
        queries *= torch.logspace(-1, 1.5, len(q))[:, None, None] / (scale * size**0.5)
        eager = sys.modules[type(module).__module__].eager_attention_forward
        inputs = (x.transpose(0, 1)[None] for x in (queries, keys, values))
        theirs = eager(module, *inputs, mask, **options)[0][0]
        if not _close(attend_densely(queries * scale, keys, values, reach, cap, sinks), theirs):
            raise UnservableError("its attention computes something that engine's does not")
        more = {"soft_cap": cap, "sinks": sinks is not None, **reach}
        usual = {"heads": q.shape[1], "kv_heads": k.shape[1], "head_size": size, "scale": scale}
        self.caches.append((module, usual | more))
        return super().attend(module, q, k, v, mask, options)


def _reach(rule: Callable[..., Tensor], context: int) -> dict[str, int]:
    """The window or the chunk of a mask's rule. Some models state theirs nowhere else."""
    everywhere, zero = torch.arange(context), torch.tensor(0)
    span = int(rule(zero, zero, everywhere, zero).sum())  # So many queries see the first key.
    trials = [torch.tensor(min(at, context - 1)) for at in (0, span, 2 * span + 1, context)]
    candidates: list[dict[str, int]] = [{}, {"window": span}, {"chunk": span}]
    for reach in candidates:
        if all(rule(zero, zero, q, everywhere).equal(_sees(q, everywhere, reach)) for q in trials):
            return reach
    raise UnservableError("its attention mask is not causal, windowed or chunked")


def _sees(query: Tensor, key: Tensor, reach: dict[str, int]) -> Tensor:
    if "window" in reach:
        return (key <= query) & (query - key < reach["window"])
    if "chunk" in reach:
        return (key <= query) & (query // reach["chunk"] == key // reach["chunk"])
    return key <= query


def attend_densely(
    q: Tensor, k: Tensor, v: Tensor, reach: dict[str, int], cap: float | None, sinks: Tensor | None
) -> Tensor:
    """The queries are scaled, and are those of the last keys."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, places = torch.einsum("qhd,khd->hqk", q, k), torch.arange(len(k))
    if cap:
        scores = cap * (scores / cap).tanh()
    scores = scores.masked_fill(~_sees(places[-len(q) :, None], places, reach), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def _spread(x: Tensor, width: int) -> Tensor:
    """Bounded, and with a gain below 1, so that rounding errors do not grow from layer to layer."""
    return (x[..., (torch.arange(width) * 101 + 1) % x.shape[-1]] / 2).tanh()


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).abs().max() <= 2e-4 * theirs.abs().max())


def _mask(**arguments: Any) -> Tensor:
    arguments["allow_is_bidirectional_skip"] = False
    mask: Any = eager_mask(**arguments)
    mask.engine_rule = arguments["mask_function"]
    return mask  # type: ignore[no-any-return]


AttentionInterface.register(_MASKED, attention)
AttentionMaskInterface.register(_MASKED, _mask)
