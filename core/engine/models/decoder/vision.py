"""A decoder whose prompt may hold images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.shard import Shard
from engine.models.builder.spec import Model, ModelSpec
from engine.models.builder.state import LayerCache
from engine.models.decoder.decoder import DecoderSpec
from engine.models.layers.siglip import Connector, Siglip
from engine.models.layers.vocabulary import EmbeddingSpec
from engine.plugin import EngineError, Limits

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops


@dataclass(frozen=True)
class Preparation:
    """How an image becomes tiles, and their pixels the tower's inputs."""

    style: Literal["idefics3", "gemma3"]
    resample: int
    """One of Pillow's filters."""
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    """A channel's byte x becomes x * scale + shift."""
    longest_edge: int | None = None
    """What the image is first resized to."""
    split: bool = False


@dataclass(frozen=True, kw_only=True)
class VisionSpec(ModelSpec):
    text: DecoderSpec
    tower: Siglip
    connector: Callable[[Parts, Siglip, int], Connector]
    preparation: Preparation
    image_token: int
    """It holds the place of a row of the connector's output."""
    both_ways: bool = False
    """An image's tokens all see each other."""

    def constrain(self, limits: Limits) -> Limits:
        if self.both_ways and limits.max_tokens < self.tower.tokens:
            raise EngineError(
                f"The model takes an image's {self.tower.tokens} tokens in one step. Raise "
                "--max-num-batched-tokens to at least that."
            )
        return limits

    def build(self, parts: Parts) -> Model:
        decoder = replace(self.text, embedding=_WithImages(self.text.embedding)).build(parts)
        if self.both_ways:
            parts.inputs.add("lookahead")
            for cache in parts.caches:
                cache.spec = replace(cache.spec, lookahead=True)
        # Every worker of the first stage holds the whole tower, unquantised and with no adapter.
        own = replace(parts, shard=Shard(), local=parts.shard.first, matrices=[], linears=[])
        tower, cache = self.tower.build(own)
        connect = self.connector(own, self.tower, self.hidden_size)
        for matrix in own.matrices:
            matrix.used, matrix.quantize = 0, False
        parts.matrices += own.matrices
        return VisionModel(self, decoder, tower, cache, connect)


@dataclass(frozen=True)
class VisionModel:
    spec: VisionSpec
    decoder: Model
    tower: Model
    tower_cache: LayerCache
    """It is no part of the KV cache."""
    connect: Connector

    def __call__(self, ops: Ops, **inputs: Tensor) -> Any:
        return self.decoder(ops, **inputs)


@dataclass(frozen=True)
class _WithImages:
    """It reads `image_rows`, [tokens, hidden], and `is_text`, [tokens, 1]. One of them is 0."""

    words: EmbeddingSpec

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]:
        words = self.words.build(parts, hidden)

        def embed(rows: Rows) -> Tensor:
            text = rows.ops.binary("mul", words(rows), rows["is_text"])
            return rows.ops.binary("add", text, rows["image_rows"])

        return embed
