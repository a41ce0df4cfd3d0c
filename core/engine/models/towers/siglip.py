"""SigLIP, which takes a square tile, with Idefics3's connector or Gemma 3's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy import ndarray

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Function
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection
from engine.models.towers.layers import LayerNames, TowerLayers
from engine.models.towers.tower import Grid, Tower

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = LayerNames(
    layer="vision.encoder.layers.{}",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    before=("layer_norm1", "layer_norm2"),
)
_IDEFICS3 = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 32,
}
_GEMMA3 = _IDEFICS3 | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}


@dataclass(frozen=True, kw_only=True)
class Siglip(Tower):
    tile_size: int
    averages: bool
    """A token is the mean of its patches, normalised. Else it is all of them, side by side."""

    def _places(self, rows: ndarray, columns: ndarray, grid: Grid) -> dict[str, ndarray]:
        return {"place": rows * grid[1] + columns}

    def build(self, parts: Parts, cache: LayerCache, hidden: int) -> Function:
        project = self._convolution(parts, "vision.embeddings.patch_embedding", bias=True)
        shape = (self.tile_size // self.patch_size) ** 2, self.layers.hidden
        stored = projection("vision.embeddings.position_embedding", *shape)
        places, layers = parts.matrix("positions", stored), self.layers.build(parts, cache)
        norm = self.layers.norm(parts, "vision.post_layernorm")
        connect = (self._averaging if self.averages else self._joining)(parts, hidden)

        def encode(rows: Rows, x: Tensor) -> Tensor:
            ops = rows.ops
            x = ops.binary("add", project(rows, x), ops.embed(rows["place"], places.value))
            for layer in layers:
                x = layer(rows, x)
            return connect(rows, norm(rows, x))

        return encode

    def _joining(self, parts: Parts, hidden: int) -> Function:
        name, width = "projector.modality_projection.proj", self.merged**2 * self.layers.hidden
        project = parts.linear("connector", projection(name, hidden, width))
        return lambda rows, x: project(rows, self._joined(rows, x))

    def _averaging(self, parts: Parts, hidden: int) -> Function:
        width, eps = self.layers.hidden, self.layers.eps
        norm = Norm("projector.mm_soft_emb_norm", eps, unit_offset=True).build(parts, width)
        stored = Stored(
            "projector.mm_input_projection_weight",
            (width, hidden),
            view=lambda weight: weight.T.contiguous(),
            viewed_shape=(hidden, width),
        )
        project = parts.linear("connector", stored)
        return lambda r, x: project(r, r.ops.cast(norm(r, self._mean(r, x)), x.dtype))


def idefics3(config: HfConfig) -> Siglip:
    return _read(config, averages=False)


def gemma3(config: HfConfig) -> Siglip:
    return _read(config, averages=True)


def _read(config: HfConfig, averages: bool) -> Siglip:
    own = config.nested("vision_config").with_defaults(**_GEMMA3 if averages else _IDEFICS3)
    tile, patch = own.count("image_size"), own.count("patch_size")
    side, key = tile // patch, "mm_tokens_per_image" if averages else "scale_factor"
    value = config.count(key, 256 if averages else 2)
    merged = max(side // math.isqrt(value), 1) if averages else value
    if side % merged or not side or (averages and (side // merged) ** 2 != value):
        config.refuse(key, f"it must divide an image's {side} by {side} patches")
    layers = TowerLayers.read(own, _NAMES, own.number("layer_norm_eps", 1e-6), bias=True)
    return Siglip(layers=layers, patch_size=patch, merged=merged, tile_size=tile, averages=averages)
