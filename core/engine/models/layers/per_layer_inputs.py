"""Inputs that each layer has for itself: a row of its own table, and a projection of the
embedding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.layers.block import Block, Function
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection
from engine.models.layers.vocabulary import Embedding, EmbeddingSpec

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation

_KEPT = "per_layer_inputs"


@dataclass(frozen=True)
class PerLayerInputs:
    layers: int
    size: int
    """The width of one layer's."""
    vocab_size: int
    """Later tokens take the first token's row of the table."""
    eps: float

    def build(self, parts: Parts, hidden: int, tokens: int) -> Function:
        """From the embedding to [rows, layers * size]. `tokens` is the model's vocabulary."""
        import torch

        size, width = self.size, self.layers * self.size
        table = Embedding("model.embed_tokens_per_layer", self.vocab_size, size**0.5)
        look_up, ids = table.build(parts, width), torch.arange(tokens, dtype=torch.int32)
        places = parts.constant("embedding", lambda _: ids * (ids < table.vocab_size), wide=True)
        stored = projection("model.per_layer_model_projection", width, hidden)
        project = parts.linear("per_layer", stored)
        norm = Norm("model.per_layer_projection_norm", self.eps).build(parts, size)

        def per_layer_inputs(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            x = ops.binary("mul", project(rows, x), hidden**-0.5)
            x = ops.reshape(norm(rows, ops.reshape(x, (self.layers, size))), (width,))
            found = look_up(
                Rows(ops, {"token_ids": ops.take_rows(places.value, rows["token_ids"])})
            )
            return ops.binary("mul", ops.binary("add", x, found), 0.5**0.5)

        return per_layer_inputs


@dataclass(frozen=True)
class WithPerLayerInputs:
    """An embedding that also makes them, for the `PerLayerGate`s."""

    words: EmbeddingSpec
    inputs: PerLayerInputs
    vocab_size: int

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]:
        words = self.words.build(parts, hidden)
        make = self.inputs.build(parts, hidden, self.vocab_size)

        def embed(rows: Rows) -> Tensor:
            rows.keep(_KEPT, make(rows, x := words(rows)))
            return x

        return embed


@dataclass(frozen=True)
class PerLayerGate:
    """A block in which the stream gates its layer's own input."""

    index: int
    size: int
    activation: Activation

    def build(self, parts: Parts, hidden: int) -> Block:
        name, size, first = f"model.layers.{self.index}", self.size, self.index * self.size
        gate = parts.linear("per_layer", projection(f"{name}.per_layer_input_gate", size, hidden))
        back = parts.linear("per_layer", projection(f"{name}.per_layer_projection", hidden, size))

        def gated(rows: Rows, x: Tensor) -> Tensor:
            ops, own = rows.ops, rows.ops.narrow(rows[_KEPT], first, first + size)
            return back(rows, ops.binary("mul", ops.unary(self.activation, gate(rows, x)), own))

        return Block(None, gated)
