"""The SigLIP image encoder, and the connector that makes a decoder's embeddings of its output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.encoder import EncoderLayers, LayerNames

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops

Connector = Callable[["Ops", "Tensor"], "Tensor"]
"""From [image tokens, the patches of one token, the tower's width] to the decoder's width."""

_NAMES = LayerNames(
    layer="vision.encoder.layers.{}",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    attention_norm="layer_norm1",
    up="mlp.fc1",
    down="mlp.fc2",
    mlp_norm="layer_norm2",
)
_DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


@dataclass(frozen=True)
class Siglip:
    """It takes a square tile. Patches come token by token, so a token's are neighbouring rows."""

    layers: EncoderLayers
    tile_size: int
    patch_size: int
    merged: int
    """A token stands for this many patches each way."""

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Siglip:
        config = HfConfig(values)
        config.require("num_channels", 3)
        layers = EncoderLayers.read(config.with_defaults(**_DEFAULTS), _NAMES, norm_first=True)
        return cls(layers, config.count("image_size"), config.count("patch_size"), 1)

    @property
    def side(self) -> int:
        """In patches."""
        return self.tile_size // self.patch_size

    @property
    def tokens(self) -> int:
        return (self.side // self.merged) ** 2

    def build(self, parts: Parts) -> tuple[Model, LayerCache]:
        """Its model takes `patches`: [patches, pixel rows * pixel columns * 3], normalised."""
        hidden, size, side, merged = self.layers.hidden, self.patch_size, self.side, self.merged
        kernel = Stored(
            "vision.embeddings.patch_embedding.weight",
            (hidden, 3, size, size),
            view=lambda weight: weight.permute(0, 2, 3, 1).flatten(1),
            viewed_shape=(hidden, 3 * size * size),
        )
        project = parts.linear("patches", kernel, bias=True)
        order = [
            (top + down) * side + left + across
            for top in range(0, side, merged)
            for left in range(0, side, merged)
            for down in range(merged)
            for across in range(merged)
        ]
        stored = Stored("vision.embeddings.position_embedding.weight", (side**2, hidden), order)
        places = parts.matrix("positions", stored)
        cache = self.layers.cache(parts)
        encode = self.layers.build(parts, cache)
        norm = self.layers.norm(parts, "vision.post_layernorm")

        def model(ops: Ops, **inputs: Tensor) -> Tensor:
            rows = Rows(ops, inputs)
            x = project(rows, rows["patches"])
            x = ops.binary("add", x, ops.embed(rows["positions"], places.value))
            return norm(rows, encode(rows, x))

        return model, cache


def joining_connector(parts: Parts, tower: Siglip, hidden: int) -> Connector:
    """Idefics3's: a token's patches side by side, times a matrix."""
    shape = (hidden, tower.merged**2 * tower.layers.hidden)
    stored = Stored("model.connector.modality_projection.proj.weight", shape)
    matrix = parts.matrix("connector", stored)
    return lambda ops, x: ops.linear(x.flatten(1), matrix.value)


def averaging_connector(parts: Parts, tower: Siglip, hidden: int) -> Connector:
    """Gemma 3's: the mean of a token's patches, normalised, times a matrix."""
    width = tower.layers.hidden
    offsets = Stored("projector.mm_soft_emb_norm.weight", (width,), view=lambda w: w.float() + 1)
    stored = Stored(
        "projector.mm_input_projection_weight",
        (width, hidden),
        view=lambda weight: weight.T.contiguous(),
        viewed_shape=(hidden, width),
    )
    scale, matrix = parts.vector("norm", offsets), parts.matrix("connector", stored)
    eps = tower.layers.eps
    return lambda ops, x: ops.linear(ops.rms_norm(x.mean(1), scale.value, eps), matrix.value)
