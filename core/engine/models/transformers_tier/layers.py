"""The parts of a transformers module that are replaced by ours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from engine.models.builder.parts import Linear, Matrix
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache

IMPLEMENTATION = "engine"
"""No mask function has this name, so transformers makes no masks for it."""


class Work(ABC):
    """What the replaced parts do in one forward pass. Tokens are along the first axis."""

    @abstractmethod
    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, linear: Linear, head: bool) -> Tensor: ...

    @abstractmethod
    def segment_linear(self, x: Tensor, matrix: Matrix, chosen: Tensor, outputs: int) -> Tensor: ...

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        return (x * weights[..., None]).sum(1)

    @abstractmethod
    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """q, k, v and the result are [tokens, heads, size]."""


class Link:
    """Every submodule has it as `engine_link`, since not all of them pass arguments on."""

    work: Any = None
    rope_switch = 0
    """`Parts.rope_switch`, if there is one."""
    short_rope: Any = None
    """[tokens]: whether each one's sequence is no longer than that."""


class Serving(Work):
    def __init__(self, rows: Rows, caches: list[LayerCache]) -> None:
        self._rows = rows
        self._ops = rows.ops
        self._caches = caches
        self._calls = 0

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        return self._ops.embed(ids.int(), matrix.value)

    def linear(self, x: Tensor, linear: Linear, head: bool) -> Tensor:
        rows, x = self._rows, self._fit(x)
        if head:
            rows, (x,) = rows.for_logits(x)
        return linear(rows, x)

    def segment_linear(self, x: Tensor, matrix: Matrix, chosen: Tensor, outputs: int) -> Tensor:
        segments = chosen.int().contiguous()
        return self._ops.segment_linear(self._fit(x), matrix.value, segments, outputs)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        cache, size = self._caches[self._calls], v.shape[-1]
        self._calls += 1
        if size < k.shape[-1]:
            v = nn.functional.pad(v, (0, k.shape[-1] - size))
        self._ops.write_kv(*cache.scaled(self._ops, self._fit(k), self._fit(v)), *cache.place)
        sinks = options["s_aux"].float() if cache.spec.sinks else None
        return cache.attend(self._ops, self._fit(q), sinks)[..., :size]

    def _fit(self, x: Tensor) -> Tensor:
        return x.to(self._ops.dtype).contiguous()


class PackedLinear(nn.Linear):
    engine_link: Link
    packed: Linear
    is_head: bool

    def forward(self, input: Tensor) -> Tensor:
        x = input.reshape(-1, input.shape[-1])
        result: Tensor = self.engine_link.work.linear(x, self.packed, self.is_head)
        # The head gives fewer rows than it takes.
        return result.to(input.dtype).reshape(*input.shape[:-2], -1, result.shape[-1])


class PackedEmbedding(nn.Embedding):
    engine_link: Link
    packed: Matrix

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = self.engine_link.work.embed(input.reshape(-1), self.packed)
        return result.reshape(*input.shape, result.shape[-1])


class PackedExperts(nn.Module):
    engine_link: Link
    packed: tuple[Matrix, Matrix]
    _apply_gate: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        work, (gate_up, down), x = self.engine_link.work, self.packed, hidden_states
        inner = work.segment_linear(x[:, None], gate_up, top_k_index, 2 * down.shape[1])
        outputs: Tensor = work.segment_linear(
            self._apply_gate(inner), down, top_k_index, x.shape[1]
        )
        return work.weighted_sum(outputs, top_k_weights).to(x.dtype)  # type: ignore[no-any-return]


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """A step's tokens come as one sequence: [1, heads, tokens, size]."""
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    result = module.engine_link.work.attend(module, q, k, v, attention_mask, options)
    return result.to(query.dtype)[None], None


def forward(
    module: Any, work: Work, token_ids: Tensor, positions: Tensor, short_rope: Tensor | None
) -> Tensor:
    """Float32 logits."""
    module.engine_link.work, module.engine_link.short_rope = work, short_rope
    ids, places = token_ids[None].long(), positions[None].long()
    logits: Tensor = module(input_ids=ids, position_ids=places, use_cache=False).logits
    module.engine_link.work = module.engine_link.short_rope = None
    return logits[0].float()


AttentionInterface.register(IMPLEMENTATION, attention)
