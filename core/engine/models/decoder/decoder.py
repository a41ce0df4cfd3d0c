"""The native decoder. It is written in ops alone, so any device can run it or record it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model, ModelSpec
from engine.models.layers.block import Block, BlockSpec, Function
from engine.models.layers.norm import LayerNorm, Norm, RmsNorm
from engine.models.layers.vocabulary import EmbeddingSpec, HeadSpec
from engine.plugin import EngineError

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops

LayerSpec = tuple[tuple[Norm, BlockSpec], ...]
"""Each block takes the norm of the residual stream, and adds its result to the stream."""


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec):
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    final_norm: Norm
    head: HeadSpec
    fits_float16: bool = True
    """Whether the published models' activations stay below float16's 65,504."""

    def build(self, parts: Parts) -> Model:
        if parts.dtype == "float16" and not (self.fits_float16 or parts.wide_activations):
            raise EngineError(
                "This model's activations overflow float16. Use --dtype bfloat16, or --dtype "
                "float32 on a device that lacks it."
            )
        shard, hidden = parts.shard, self.hidden_size
        own = shard.pipeline.of(self.num_layers)
        parts.local = shard.first
        embed = self.embedding.build(parts, hidden)
        norms, blocks = [], []
        for index, layer in enumerate(self.layers):
            parts.layer, parts.local = index, index in own
            for norm, block in layer:
                built = norm.build(parts, hidden), block.build(parts, hidden)
                if parts.local:
                    norms.append(built[0])
                    blocks.append(built[1])
        parts.layer, parts.local = None, shard.last
        norms.append(self.final_norm.build(parts, hidden))
        head = self.head.build(parts, hidden)
        parts.local = True
        if not shard.first:
            parts.inputs.add("hidden")
            embed = lambda rows: rows["hidden"]  # noqa: E731
        return Decoder(embed, tuple(norms), tuple(blocks), head if shard.last else None)


@dataclass(frozen=True)
class Decoder:
    """One pipeline stage of it."""

    embed: Callable[[Rows], Tensor]
    norms: tuple[RmsNorm | LayerNorm, ...]
    """The one before each block, and the final one."""
    blocks: tuple[Block, ...]
    head: Function | None

    def __call__(self, ops: Ops, **inputs: Tensor) -> Tensor:
        """Float32 logits, [logit_rows, vocabulary]; or the stream, for the next stage."""
        rows = Rows(ops, inputs)
        last_mix = max((i for i, block in enumerate(self.blocks) if block.mix), default=0)
        residual = self.embed(rows)  # [tokens, hidden]
        x = self.norms[0](rows, residual)
        for index, block in enumerate(self.blocks):
            if block.mix:
                x = block.mix(rows, x)
            if index == last_mix and self.head:
                # All state is written by now, so the rows that need no logits are done.
                rows, (x, residual) = rows.for_logits(x, residual)
            x = block.finish(rows, x)
            if index + 1 == len(self.blocks) and not self.head:
                break
            x, residual = self.norms[index + 1].add(rows, x, residual)
        if self.head:
            return self.head(rows, x)
        narrow = residual if residual.dtype == x.dtype else ops.cast(residual, x.dtype)
        return ops.binary("add", x, narrow)
