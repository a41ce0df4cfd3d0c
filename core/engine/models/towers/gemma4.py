"""Gemma 4's image encoder."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numpy import ndarray

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored, flatten
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Function
from engine.models.layers.projection import projection
from engine.models.towers.layers import ROPE, LayerNames, TowerLayers
from engine.models.towers.tower import Grid, Tower, axial_rope, read_theta

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = LayerNames(
    layer="vision.encoder.layers.{}",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.o_proj",
    mlp=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    before=("input_layernorm", "pre_feedforward_layernorm"),
    after=("post_attention_layernorm", "post_feedforward_layernorm"),
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
)


@dataclass(frozen=True, kw_only=True)
class Gemma4Tower(Tower):
    side: int
    """How many columns have a learned position. As many rows have."""
    theta: float
    standardises: bool
    """Each channel of its result has a stored bias and scale."""

    def _places(self, rows: ndarray, columns: ndarray, grid: Grid) -> dict[str, ndarray]:
        rope = axial_rope(columns, rows, self.layers.head_size, self.theta)
        return {ROPE: rope, "column": columns, "row": rows + self.side}

    def build(self, parts: Parts, cache: LayerCache, hidden: int) -> Function:
        width, name = self.layers.hidden, "vision.patch_embedder"
        stored = projection(f"{name}.input_proj", width, 3 * self.patch_size**2)
        project = parts.linear("patches", stored)
        stored = Stored(
            f"{name}.position_embedding_table",
            (2, self.side, width),
            view=flatten,
            viewed_shape=(2 * self.side, width),
        )
        table, layers = parts.matrix("positions", stored), self.layers.build(parts, cache)
        corrections = [
            parts.vector("connector", Stored(f"vision.std_{part}", (width,)), wide=True)
            for part in (("bias", "scale") if self.standardises else ())
        ]
        norm = self.layers.norm(parts, None)
        stored = projection("projector.embedding_projection", hidden, width)
        connect = parts.linear("connector", stored)

        def encode(rows: Rows, x: Tensor) -> Tensor:
            ops, x = rows.ops, project(rows, x)
            for axis in ("column", "row"):
                x = ops.binary("add", x, ops.embed(rows[axis], table.value))
            for layer in layers:
                x = layer(rows, x)
            wide = ops.binary("mul", self._mean(rows, x), width**0.5)
            if corrections:
                bias, scale = corrections
                wide = ops.binary("mul", ops.binary("sub", wide, bias.value), scale.value)
            return connect(rows, norm(rows, ops.cast(wide, x.dtype)))

        return encode


def gemma4(config: HfConfig) -> Gemma4Tower:
    own = config.nested("vision_config")
    own = own.with_defaults(
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=16,
        num_attention_heads=12,
        head_dim=64,
        hidden_act=own.get("hidden_activation", "gelu_pytorch_tanh"),
    )
    eps, clipped = own.number("rms_norm_eps", 1e-6), own.flag("use_clipped_linears", False)
    layers = TowerLayers.read(own, _NAMES, eps, bias=False, rotates=True, clipped=clipped)
    # Each axis has half of a head, and pairs the two halves of that.
    quarter = layers.head_size // 4
    order = tuple(part * quarter + index for part in (0, 2, 1, 3) for index in range(quarter))
    return Gemma4Tower(
        layers=replace(layers, order=order, scale=1.0),
        patch_size=own.count("patch_size", 16),
        merged=own.count("pooling_kernel_size", 3),
        side=own.count("position_embedding_size", 10_240),
        theta=read_theta(own, 100),
        standardises=own.flag("standardize", False),
    )
