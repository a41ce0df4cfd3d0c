"""A decoder with several residual streams. A subclass says how blocks read and write them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model
from engine.models.decoder.decoder import DecoderSpec
from engine.models.layers.block import Function

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops

Sublayer = Callable[[Rows, "Tensor"], tuple[Rows, "Tensor"]]
"""From the streams to the streams, perhaps of fewer rows."""


@dataclass(frozen=True, kw_only=True)
class StreamsSpec(DecoderSpec):
    """Between blocks the streams lie side by side: [tokens, streams * hidden]."""

    streams: int

    def build(self, parts: Parts) -> Model:
        shard, count = parts.shard, self.streams
        parts.streams = count
        if not shard.last:
            parts.outputs = ("residual",)
        parts.local = shard.first
        embed = self.embedding.build(parts, self.hidden_size)
        own, sublayers = shard.pipeline.of(self.num_layers), []
        for index in range(self.num_layers):
            parts.layer, parts.local = index, index in own
            narrows = index == self.num_layers - 1 and not parts.every_row
            sublayers += self.build_layer(parts, index, narrows) * parts.local
        parts.layer, parts.local = None, shard.last
        ending, outputs = self.build_ending(parts), self.build_outputs(parts)
        parts.local = True

        def model(ops: Ops, **inputs: Tensor) -> Any:
            rows = Rows(ops, inputs)
            streams = ops.concat([embed(rows)] * count) if shard.first else rows["residual"]
            for sublayer in sublayers:
                rows, streams = sublayer(rows, streams)
            return outputs(rows, ending(rows, streams)) if shard.last else streams

        return model

    @abstractmethod
    def build_layer(self, parts: Parts, index: int, narrows: bool) -> list[Sublayer]:
        """With `narrows`, only the logit rows go on once a block has written its state."""

    @abstractmethod
    def build_ending(self, parts: Parts) -> Function:
        """From the streams to what the head takes."""
