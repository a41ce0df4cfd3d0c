"""Pixtral's image encoder, with Mistral 3's connector."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy import ndarray

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.block import Function
from engine.models.layers.mlp import ACTIVATIONS
from engine.models.layers.norm import Norm
from engine.models.layers.projection import projection
from engine.models.towers.layers import ROPE, LayerNames, TowerLayers
from engine.models.towers.tower import Grid, Tower, axial_rope, read_theta

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation

_NAMES = LayerNames(
    layer="vision.transformer.layers.{}",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.o_proj",
    mlp=("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"),
    before=("attention_norm", "ffn_norm"),
)


@dataclass(frozen=True, kw_only=True)
class Pixtral(Tower):
    theta: float

    # The connector's.
    eps: float
    activation: Activation
    bias: bool

    def _places(self, rows: ndarray, columns: ndarray, grid: Grid) -> dict[str, ndarray]:
        return {ROPE: axial_rope(rows, columns, self.layers.head_size, self.theta, lag=1)}

    def build(self, parts: Parts, cache: LayerCache, hidden: int) -> Function:
        width, count = self.layers.hidden, self.merged**2
        project = self._convolution(parts, "vision.patch_conv", bias=False)
        layers = [self.layers.norm(parts, "vision.ln_pre"), *self.layers.build(parts, cache)]
        norm = Norm("projector.norm", self.eps).build(parts, width)
        stored = Stored(  # Its inputs go channel by channel, and ours patch by patch.
            "projector.patch_merger.merging_layer.weight",
            (width, count * width),
            view=lambda weight: weight.unflatten(1, (width, count)).mT.flatten(1),
        )
        merge = parts.linear("connector", stored)
        up, down = (
            parts.linear("connector", projection(name, hidden, inputs), bias=self.bias)
            for name, inputs in (("projector.linear_1", width), ("projector.linear_2", hidden))
        )

        def encode(rows: Rows, x: Tensor) -> Tensor:
            x = project(rows, x)
            for layer in layers:
                x = layer(rows, x)
            x = merge(rows, self._joined(rows, norm(rows, x)))
            return down(rows, rows.ops.unary(self.activation, up(rows, x)))

        return encode


def mistral3(config: HfConfig) -> Pixtral:
    config.require("vision_feature_layer", -1)
    own = config.nested("vision_config").with_defaults(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=24,
        num_attention_heads=16,
        hidden_act="gelu",
    )
    own.require("model_type", "pixtral")
    text = config.nested("text_config") if config.has("text_config") else config
    return Pixtral(
        layers=TowerLayers.read(own, _NAMES, 1e-5, bias=False, rotates=True),
        patch_size=own.count("patch_size", 16),
        merged=config.count("spatial_merge_size", 2),
        theta=read_theta(own, 10_000),
        eps=text.number("rms_norm_eps", 1e-5 if text.get("model_type") == "ministral3" else 1e-6),
        activation=config.choice("projector_hidden_act", ACTIVATIONS, "gelu"),
        bias=config.flag("multimodal_projector_bias", False),
    )
