"""A decoder whose prompt may hold images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.shard import Shard
from engine.models.builder.spec import Model, ModelSpec
from engine.models.builder.state import LayerCache
from engine.models.decoder.decoder import DecoderSpec
from engine.models.layers.block import Block, BlockSpec
from engine.models.layers.vocabulary import EmbeddingSpec
from engine.models.towers.tower import Tower
from engine.plugin import EngineError, Limits

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops

Style = Literal["idefics3", "gemma3", "gemma4", "qwen", "pixtral"]
"""Whose way of sizing an image, and of writing it into a prompt."""


@dataclass(frozen=True)
class Preparation:
    """How an image becomes tiles, and their pixels the tower's inputs."""

    style: Style
    resample: int
    """One of Pillow's filters."""
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    """A channel's byte x becomes x * scale + shift."""
    most_tokens: int
    """Of one tile."""
    tile_size: int | None = None
    """The edge of every tile. None: an image is one tile, of about its own proportions."""
    longest_edge: int | None = None
    """What the image is first resized to, or with no `tile_size` what it is held within."""
    area: tuple[int, int] | None = None
    """The least and the most pixels that it is resized to."""
    split: bool = False

    @property
    def row_breaks(self) -> bool:
        """Whether a token of text stands between two rows of a tile's tokens."""
        return self.style == "pixtral"


@dataclass(frozen=True, kw_only=True)
class VisionSpec(ModelSpec):
    text: DecoderSpec
    tower: Tower
    preparation: Preparation
    image_token: int
    """It holds the place of a row of the tower's output."""
    both_ways: tuple[int, ...] = ()
    """The layers in which an image's tokens all see each other."""
    read_as: int | None = None
    """The token that the decoder's own tables take an image's tokens for, if it matters."""

    @property
    def image_width(self) -> int:
        """Of the tower's output."""
        return (1 + len(self.tower.deepstack)) * self.hidden_size

    def text_only(self) -> DecoderSpec:
        ignored = (*self.ignored, "vision.*", "projector.*")
        return replace(self.text, renames=self.renames, ignored=ignored)

    def constrain(self, limits: Limits) -> Limits:
        how = self.preparation  # If images differ in size, the scheduler refuses the larger ones.
        if self.both_ways and how.tile_size and limits.max_tokens < how.most_tokens:
            raise EngineError(
                f"The model takes an image's {how.most_tokens} tokens in one step. Raise "
                "--max-num-batched-tokens to at least that."
            )
        return limits

    def build(self, parts: Parts) -> Model:
        layers = list(self.text.layers)
        for index in range(len(self.tower.deepstack)):
            *others, (norm, last) = layers[index]
            layers[index] = (*others, (norm, _WithDeepRows(last, 1 + index)))
        text = replace(self.text, embedding=_WithImages(self.text.embedding), layers=tuple(layers))
        decoder = text.build(parts)
        for index in self.both_ways:
            parts.inputs.add("lookahead")
            parts.caches[index].spec = replace(parts.caches[index].spec, lookahead=True)
        # Every worker of the first stage holds the whole tower, unquantised and with no adapter.
        own = replace(parts, shard=Shard(), local=parts.shard.first, matrices=[], linears=[])
        cache = self.tower.layers.cache(own)
        encode = self.tower.build(own, cache, self.hidden_size)
        for matrix in own.matrices:
            matrix.used, matrix.quantize = 0, False
        parts.matrices += own.matrices

        def tower(ops: Ops, **inputs: Tensor) -> Tensor:
            return encode(Rows(ops, inputs), ops.cast(inputs["patches"], ops.dtype))

        return VisionModel(self, decoder, tower, cache, self._token_ids(own))

    def _token_ids(self, parts: Parts) -> Constant | None:
        if self.read_as is None or not parts.local:
            return None
        import torch

        ids = torch.arange(self.vocab_size, dtype=torch.int32)
        ids[self.image_token] = self.read_as
        return parts.constant("embedding", lambda _: ids, wide=True)


@dataclass(frozen=True)
class VisionModel:
    spec: VisionSpec
    decoder: Model
    tower: Model
    """It takes float32 `patches` and `Tower.inputs`."""
    tower_cache: LayerCache
    """It is no part of the KV cache."""
    token_ids: Constant | None
    """What the decoder takes each token for."""

    def __call__(self, ops: Ops, **inputs: Tensor) -> Any:
        if self.token_ids:
            inputs["token_ids"] = ops.take_rows(self.token_ids.value, inputs["token_ids"])
        return self.decoder(ops, **inputs)


@dataclass(frozen=True)
class _WithImages:
    """It reads `image_rows`, [tokens, width], and `is_text`, [tokens, 1]. One of them is 0."""

    words: EmbeddingSpec

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]:
        words = self.words.build(parts, hidden)

        def embed(rows: Rows) -> Tensor:
            text = rows.ops.binary("mul", words(rows), rows["is_text"])
            return _add_image_rows(rows, text, 0)

        return embed


@dataclass(frozen=True)
class _WithDeepRows:
    """A layer's last block, which also adds a later part of `image_rows` to the stream."""

    block: BlockSpec
    part: int

    def build(self, parts: Parts, hidden: int) -> Block:
        if parts.local and not parts.shard.first:
            raise EngineError(
                f"The model adds images to its layer {self.part}, which must be in the first "
                "stage. Lower --pipeline-parallel-size."
            )
        mix, finish = self.block.build(parts, hidden)
        return Block(mix, lambda rows, x: _add_image_rows(rows, finish(rows, x), self.part))


def _add_image_rows(rows: Rows, x: Tensor, part: int) -> Tensor:
    ops, hidden = rows.ops, x.shape[-1]
    return ops.binary("add", x, ops.narrow(rows["image_rows"], part * hidden, (part + 1) * hidden))
