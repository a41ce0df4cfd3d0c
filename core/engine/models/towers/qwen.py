"""The image encoder of Qwen3-VL and Qwen3.5."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Function
from engine.models.layers.projection import projection
from engine.models.towers.layers import ROPE, LayerNames, TowerLayers
from engine.models.towers.tower import Grid, Tower, axial_rope, read_theta

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = LayerNames(
    layer="vision.blocks.{}",
    qkv=("attn.qkv",),
    out="attn.proj",
    mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
    before=("norm1", "norm2"),
)
_CORNERS = range(4)


@dataclass(frozen=True, kw_only=True)
class QwenTower(Tower):
    frames: int
    """Those in a patch. An image fills them all."""
    side: int
    """Of the square table of learned positions, which is stretched over an image."""
    theta: float

    def _places(self, rows: ndarray, columns: ndarray, grid: Grid) -> dict[str, ndarray]:
        places = {ROPE: axial_rope(rows, columns, self.layers.head_size, self.theta)}
        corners = product(self._neighbours(rows, grid[0]), self._neighbours(columns, grid[1]))
        for corner, ((row, down), (column, across)) in enumerate(corners):
            places[f"corner_{corner}"] = row * self.side + column
            places[f"share_{corner}"] = (down * across)[:, None]
        return places

    def _neighbours(self, places: ndarray, length: int) -> list[tuple[ndarray, ndarray]]:
        """Along one axis, the table's two entries around each place, and their shares in it."""
        exact = places.astype(np.float32) * (self.side - 1) / max(length - 1, 1)
        past, whole = np.modf(exact)
        before = whole.astype(np.int32)
        return [(before, 1 - past), (np.minimum(before + 1, self.side - 1), past)]

    def build(self, parts: Parts, cache: LayerCache, hidden: int) -> Function:
        import torch

        width, size = self.layers.hidden, self.patch_size
        kernel = Stored(
            "vision.patch_embed.proj.weight",
            (width, 3, self.frames, size, size),
            view=lambda weight: weight.float().sum(2).permute(0, 2, 3, 1).flatten(1),
            viewed_shape=(width, 3 * size * size),
        )
        project = parts.linear("patches", kernel, bias=True)
        table = parts.matrix("positions", projection("vision.pos_embed", self.side**2, width))
        layers = self.layers.build(parts, cache)
        merge = self._merger(parts, "vision.merger", hidden, deep=False)
        deep = {
            layer: self._merger(parts, f"vision.deepstack_merger_list.{index}", hidden, deep=True)
            for index, layer in enumerate(self.deepstack)
        }

        def encode(rows: Rows, x: Tensor) -> Tensor:
            ops, results = rows.ops, []
            wide = ops.cast(project(rows, x), torch.float32)
            for corner in _CORNERS:
                found = ops.cast(ops.embed(rows[f"corner_{corner}"], table.value), torch.float32)
                wide = ops.binary("add", wide, ops.binary("mul", found, rows[f"share_{corner}"]))
            x = ops.cast(wide, x.dtype)
            for index, layer in enumerate(layers):
                x = layer(rows, x)
                if index in deep:
                    results.append(deep[index](rows, x))
            return ops.concat([merge(rows, x), *results]) if results else merge(rows, x)

        return encode

    def _merger(self, parts: Parts, name: str, hidden: int, deep: bool) -> Function:
        """A `deep` one normalises a token's patches together."""
        width = self.merged**2 * self.layers.hidden
        norm = self.layers.norm(parts, f"{name}.norm", width if deep else None)
        up = parts.linear("connector", projection(f"{name}.linear_fc1", width, width), bias=True)
        down = parts.linear("connector", projection(f"{name}.linear_fc2", hidden, width), bias=True)

        def merge(rows: Rows, x: Tensor) -> Tensor:
            x = norm(rows, self._joined(rows, x)) if deep else self._joined(rows, norm(rows, x))
            return down(rows, rows.ops.unary("gelu", up(rows, x)))

        return merge


def qwen3_vl(config: HfConfig) -> QwenTower:
    own = config.nested("vision_config")
    return _read(own, own.indices("deepstack_visual_indexes", (8, 16, 24)))


def qwen3_5(config: HfConfig) -> QwenTower:
    return _read(config.nested("vision_config"), [])


def _read(own: HfConfig, deepstack: list[int]) -> QwenTower:
    own.require("in_channels", 3)
    own = own.with_defaults(
        hidden_size=1152,
        intermediate_size=4304,
        hidden_act="gelu_pytorch_tanh",
        num_hidden_layers=own.count("depth", 27),
        num_attention_heads=own.count("num_heads", 16),
    )
    layers = TowerLayers.read(own, _NAMES, 1e-6, bias=True, rotates=True)
    if len(set(deepstack) & set(range(layers.count))) < len(deepstack):
        own.refuse("deepstack_visual_indexes", f"they must be some of the {layers.count} layers")
    if (side := math.isqrt(places := own.count("num_position_embeddings", 2304))) ** 2 != places:
        own.refuse("num_position_embeddings", "it must be a square")
    return QwenTower(
        layers=layers,
        patch_size=own.count("patch_size", 16),
        merged=own.count("spatial_merge_size", 2),
        deepstack=tuple(deepstack),
        frames=own.count("temporal_patch_size", 2),
        side=side,
        theta=read_theta(own, 10_000),
    )
