"""The native decoder. It is written in ops alone, so any device can run it or record it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model, ModelSpec
from engine.models.checkpoint.stored import Stored
from engine.models.layers.block import Block, BlockSpec
from engine.models.layers.norm import NoNorm, Norm, NormLayer, build_norm
from engine.models.layers.vocabulary import EmbeddingSpec, Head
from engine.plugin import EngineError

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops

LayerSpec = tuple[tuple[Norm | None, BlockSpec], ...]
"""Each block takes the norm of the residual stream, and adds its result to the stream."""


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec):
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    final_norm: Norm
    head: Head | None
    """None: it has no logits to give."""
    fits_float16: bool = True
    """Whether the published models' activations stay below float16's 65,504."""
    stream_gain: str | None = None
    """The name of a number that multiplies the stream after each layer, with {} for the layer."""
    stage_starts: tuple[int, ...] | None = None
    """The layers with which a pipeline stage may begin. None: any."""

    def build(self, parts: Parts) -> Model:
        if parts.dtype == "float16" and not (self.fits_float16 or parts.wide_activations):
            raise EngineError(
                "This model's activations overflow float16. Use --dtype bfloat16, or --dtype "
                "float32 on a device that lacks it."
            )
        shard, hidden = parts.shard, self.hidden_size
        if not shard.last:
            parts.outputs = ("residual",)
        own = shard.layers(self.stage_starts or range(self.num_layers), self.num_layers)
        parts.local = shard.first
        embed = self.embedding.build(parts, hidden)
        norms, blocks, gains = [], [], dict[int, Constant]()
        for index, layer in enumerate(self.layers):
            parts.layer, parts.local = index, index in own
            for norm, block in layer:
                built = build_norm(norm, parts, hidden), block.build(parts, hidden)
                if parts.local:
                    norms.append(built[0])
                    blocks.append(built[1])
            if self.stream_gain:
                gain = parts.vector("gain", Stored(self.stream_gain.format(index), (1,)))
                gains |= {len(blocks) - 1: gain} if parts.local else {}
        parts.layer, parts.local = None, shard.last
        norms.append(self.final_norm.build(parts, hidden))
        outputs = self.build_outputs(parts)
        parts.local = True
        last_mix = max((i for i, block in enumerate(blocks) if block.mix), default=0)
        return Decoder(
            embed if shard.first else lambda rows: rows["residual"],
            tuple(norms),
            tuple(blocks),
            outputs if shard.last else None,
            None if parts.every_row else last_mix,
            gains,
        )

    def build_outputs(self, parts: Parts) -> Callable[[Rows, Tensor], Any]:
        """From the final norm's result to `parts.outputs`."""
        names, every_row = parts.outputs, parts.every_row
        head = self.head.build(parts, self.hidden_size) if self.head else None

        def outputs(rows: Rows, x: Tensor) -> Any:
            found = {"hidden": x}
            if every_row and names != ("hidden",):
                rows, (x,) = rows.for_logits(x)
            found["last_hidden"] = x
            if head and "logits" in names:
                found["logits"] = head(rows, x)
            return itemgetter(*names)(found)

        return outputs


@dataclass(frozen=True)
class Decoder:
    """One pipeline stage of it."""

    embed: Callable[[Rows], Tensor]
    norms: tuple[NormLayer | NoNorm, ...]
    """The one before each block, and the final one."""
    blocks: tuple[Block, ...]
    outputs: Callable[[Rows, Tensor], Any] | None
    """None: another stage follows, and takes the residual stream."""
    narrow_after: int | None
    """The last block that writes state. Once it has, only the logit rows go on."""
    gains: Mapping[int, Constant] = field(default_factory=dict)
    """What multiplies the stream after some of the blocks."""

    def __call__(self, ops: Ops, **inputs: Tensor) -> Any:
        rows = Rows(ops, inputs)
        residual = self.embed(rows)  # [tokens, hidden]
        x = self.norms[0](rows, residual)
        for index, block in enumerate(self.blocks):
            if block.mix:
                x = block.mix(rows, x)
            if index == self.narrow_after:
                rows, (x, residual) = rows.for_logits(x, residual)
            x = block.finish(rows, x)
            if gain := self.gains.get(index):
                x, residual = (ops.binary("mul", each, gain.value) for each in (x, residual))
            if self.outputs or index + 1 < len(self.blocks):
                x, residual = self.norms[index + 1].add(rows, x, residual)
        if self.outputs:
            return self.outputs(rows, x)
        if residual.dtype != x.dtype:
            residual = ops.cast(residual, x.dtype)
        return ops.binary("add", x, residual)
