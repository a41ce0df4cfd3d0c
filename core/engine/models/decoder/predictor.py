"""Multi-token prediction: a checkpoint's own layer for guessing the token after the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.stored import Stored
from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.layers.norm import Norm
from engine.models.layers.vocabulary import EmbeddingSpec

if TYPE_CHECKING:
    from torch import Tensor

EARLIER_HIDDEN = "earlier_hidden"
"""The input, [tokens, hidden], from which each of a predictor's tokens was drawn."""


def with_predictor(spec: DecoderSpec, layer: LayerSpec) -> DecoderSpec:
    """`layer` is stored as the one after the model's last. It borrows the embedding and the head.
    Of a checkpoint with several, the first is used for every guess."""
    name = f"model.layers.{spec.num_layers}"
    words, hidden, final = (
        replace(spec.final_norm, name=f"{name}.{part}")
        for part in ("enorm", "hnorm", "shared_head.norm")
    )
    embedding = _WithHidden(spec.embedding, words, hidden, f"{name}.eh_proj")
    predictor = replace(
        spec,
        num_layers=1,
        embedding=embedding,
        layers=(layer,),
        final_norm=final,
        stage_starts=None,
    )
    return replace(spec, predictor=predictor)


@dataclass(frozen=True)
class _WithHidden:
    words: EmbeddingSpec
    word_norm: Norm
    hidden_norm: Norm
    projection: str

    def build(self, parts: Parts, hidden: int) -> Callable[[Rows], Tensor]:
        words = self.words.build(parts, hidden)
        word_norm, hidden_norm = (
            n.build(parts, hidden) for n in (self.word_norm, self.hidden_norm)
        )
        join = parts.linear("join", Stored(f"{self.projection}.weight", (hidden, 2 * hidden)))

        def embed(rows: Rows) -> Tensor:
            both = [word_norm(rows, words(rows)), hidden_norm(rows, rows[EARLIER_HIDDEN])]
            return join(rows, rows.ops.concat(both))

        return embed
