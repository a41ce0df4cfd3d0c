"""What every image encoder is, and the steps that several share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from engine.models.builder.parts import Linear, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Function
from engine.models.towers.layers import TowerLayers

if TYPE_CHECKING:
    from torch import Tensor

Grid = tuple[int, int]
"""Rows and columns."""


@dataclass(frozen=True, kw_only=True)
class Tower(ABC):
    """A step of it is one image. Its tokens are the patches, those that merge into one of the
    decoder's tokens being neighbours, and its logit rows are the first patch of each such group."""

    layers: TowerLayers
    patch_size: int
    merged: int
    """A token of the decoder stands for this many patches each way."""
    deepstack: tuple[int, ...] = ()
    """The layers whose results are added after the decoder's first layers, one to each."""

    @property
    def token_size(self) -> int:
        """The edge of the square that one of the decoder's tokens stands for, in pixels."""
        return self.patch_size * self.merged

    def grid(self, pixels: ndarray) -> Grid:
        """In the decoder's tokens. Pixels past the last whole one are not seen."""
        return pixels.shape[0] // self.token_size, pixels.shape[1] // self.token_size

    def patches(self, pixels: ndarray) -> ndarray:
        """[patches, pixel rows * pixel columns * 3]"""
        (height, width), size = self.grid(pixels), self.token_size
        within = self.merged, self.patch_size
        cut = pixels[: height * size, : width * size].reshape(height, *within, width, *within, 3)
        return cut.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, 3 * self.patch_size**2)

    def inputs(self, grid: Grid) -> dict[str, ndarray]:
        """Those that follow from an image's shape alone: int32 or float32, a row for each patch."""
        merged = self.merged
        top, left, down, across = np.indices((*grid, merged, merged), np.int32).reshape(4, -1)
        patch_grid = grid[0] * merged, grid[1] * merged
        places = self._places(top * merged + down, left * merged + across, patch_grid)
        return places | {"next_patch": np.arange(1, len(top) + 1, dtype=np.int32)}

    @abstractmethod
    def _places(self, rows: ndarray, columns: ndarray, grid: Grid) -> dict[str, ndarray]:
        """The inputs that tell the model where each patch lies. `grid` is in patches."""

    @abstractmethod
    def build(self, parts: Parts, cache: LayerCache, hidden: int) -> Function:
        """From the normalised patches to [tokens, (1 + len(deepstack)) * hidden]."""

    def _convolution(self, parts: Parts, name: str, bias: bool) -> Linear:
        """One whose stride is its size, which makes it a matrix."""
        width, size = self.layers.hidden, self.patch_size
        kernel = Stored(
            f"{name}.weight",
            (width, 3, size, size),
            view=lambda weight: weight.permute(0, 2, 3, 1).flatten(1),
            viewed_shape=(width, 3 * size * size),
        )
        return parts.linear("patches", kernel, bias=bias)

    def _by_token(self, rows: Rows, x: Tensor) -> list[Tensor]:
        """Every token's first patch, then every token's second, and so on."""
        places = [rows["logit_rows"]]
        while len(places) < self.merged**2:
            places.append(rows.ops.take_rows(rows["next_patch"], places[-1]))
        return [rows.ops.take_rows(x, each) for each in places]

    def _joined(self, rows: Rows, x: Tensor) -> Tensor:
        """Each token's patches, side by side."""
        return rows.ops.concat(self._by_token(rows, x))

    def _mean(self, rows: Rows, x: Tensor) -> Tensor:
        """That of each token's patches, in float32."""
        import torch

        ops = rows.ops
        each = self._by_token(rows, ops.cast(x, torch.float32))
        return ops.binary("mul", reduce(partial(ops.binary, "add"), each), 1 / len(each))


def axial_rope(first: ndarray, second: ndarray, size: int, theta: float, lag: int = 0) -> ndarray:
    """A table for `Ops.rope` in which half of a head's pairs follow each axis. With a `lag` of 1,
    the second axis has the frequencies that lie between the first one's."""
    exponents = np.arange(0, size // 2, 2)
    halves = [
        places.astype(np.float32)[:, None] * (theta ** (-2 * own / size)).astype(np.float32)
        for places, own in ((first, exponents), (second, exponents + lag))
    ]
    angles = np.concatenate(halves, axis=1)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def read_theta(config: HfConfig, usual: float) -> float:
    rope = config.nested("rope_parameters")
    rope.choice("rope_type", {"axial": None, "default": None}, "axial")
    return rope.number("rope_theta", config.number("rope_theta", usual))
