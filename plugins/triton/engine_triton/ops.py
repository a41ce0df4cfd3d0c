"""The ops of every GPU platform."""

from typing import Any, Literal

import torch
from torch import Tensor

from engine.plugin import Activation, Attention, Weight, WeightFormat
from engine_attention.paged import PagedAttention
from engine_triton.fusion import FUSIONS
from engine_triton.kernels import activation, dense, norm, rope
from engine_triton.kernels.choices import Choices, sort_choices
from engine_triton.kernels.route import route
from engine_triton.kernels.segments import segment_linear, weighted_sum
from engine_triton.kernels.sinkhorn import sinkhorn
from engine_triton.kernels.tiles import PLAIN, Gate
from engine_triton.layouts import is_float
from engine_triton.quantized_ops import QuantizedOps
from engine_triton.sampling_ops import TritonSampling


class TritonOps(TritonSampling, QuantizedOps):
    """Triton kernels, and the vendor's matmul where that is faster. None waits for the device."""

    fusions = FUSIONS

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        weight = super().pack(matrix, format)
        if not is_float(weight):
            return weight
        return Weight(weight.shape, format, (weight.tensors[0].contiguous(),))

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not is_float(weight):
            return super().linear(x, weight, bias)
        return dense.linear(x, weight.tensors[0].to(x.dtype), bias, self.gpu, self.tuner)

    def segment_linear(
        self, x: Tensor, weight: Weight, segments: Tensor, outputs: int, bias: Tensor | None = None
    ) -> Tensor:
        choices = sort_choices(segments, len(x), weight.shape[0] // outputs, self.gpu)
        return self._chosen(x, weight, choices, bias)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        return weighted_sum(x, weights, self.gpu)

    def sinkhorn(self, x: Tensor, iterations: int, eps: float) -> Tensor:
        return sinkhorn(x, iterations, eps, self.gpu)

    def route(
        self,
        logits: Tensor,
        chosen: int,
        scoring: Literal["softmax", "sigmoid"],
        normalized: bool,
        scale: float,
        correction: Tensor | None,
        groups: tuple[int, int] | None,
    ) -> tuple[Tensor, Tensor]:
        return route(logits, chosen, scoring, normalized, scale, correction, groups, self.gpu)

    def moe(
        self,
        kind: Activation,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
    ) -> Tensor:
        outputs = self.experts(kind, x[:, None], experts, gate_up, down, 2 * down.shape[1])
        return weighted_sum(outputs, weights, self.gpu)

    def lora(self, base: Tensor, x: Tensor, adapters: Tensor, down: Weight, up: Weight) -> Tensor:
        choices = sort_choices(adapters[:, None], len(x), down.shape[0] // up.shape[1], self.gpu)
        change = self._chosen(self._chosen(x[:, None], down, choices), up, choices)
        return base + change[:, 0, : base.shape[1]]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.normalize(self.gpu, x, weight, eps)[0]

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return norm.normalize(self.gpu, x, weight, eps, residual)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return norm.normalize(self.gpu, x, weight, eps, bias=bias, centre=True)[0]

    def gated_act(self, kind: Activation, x: Tensor) -> Tensor:
        return activation.gated_act(kind, x, self.gpu)

    def rope(self, x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        return rope.rope(x, positions.contiguous(), table)

    def rms_norm_rope(
        self, x: Tensor, weight: Tensor, eps: float, positions: Tensor, table: Tensor
    ) -> Tensor:
        if weight.shape != x.shape[-1:]:  # Each head has a gain of its own.
            return super().rms_norm_rope(x, weight, eps, positions, table)
        return rope.rope(x, positions.contiguous(), table, weight, eps)

    def rope_write_kv(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        table: Tensor,
        attention: Attention,
        layer: int,
    ) -> Tensor:
        if not isinstance(attention, PagedAttention) or attention.keys_only:
            return super().rope_write_kv(queries, keys, values, positions, table, attention, layer)
        return self._rope_write(queries, keys, values, positions, table, attention, layer)

    # The fused ops, which `engine_triton.fusion` defines.

    def norm_rope_write_kv(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        query_gain: Tensor,
        key_gain: Tensor,
        eps: float,
        positions: Tensor,
        table: Tensor,
        attention: PagedAttention,
        layer: int,
    ) -> Tensor:
        gains = query_gain, key_gain
        return self._rope_write(
            queries, keys, values, positions, table, attention, layer, gains, eps
        )

    def linear_gated_act(
        self, kind: Activation, x: Tensor, weight: Weight, bias: Tensor | None
    ) -> Tensor:
        return dense.linear(x, weight.tensors[0].to(x.dtype), bias, self.gpu, self.tuner, kind)

    def linear_float32(
        self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty(len(x), weight.shape[0], dtype=torch.float32) if out is None else out
        return dense.linear(x, weight.tensors[0].to(x.dtype), bias, self.gpu, self.tuner, out=out)

    def experts(
        self,
        kind: Activation | Gate,
        x: Tensor,
        experts: Tensor,
        gate_up: Weight,
        down: Weight,
        inner: int,
        inner_bias: Tensor | None = None,
        outer_bias: Tensor | None = None,
    ) -> Tensor:
        choices = sort_choices(experts, len(x), gate_up.shape[0] // inner, self.gpu)
        gate = Gate(kind) if isinstance(kind, str) else kind
        x = self._chosen(x, gate_up, choices, inner_bias, gate)
        return self._chosen(x, down, choices, outer_bias)

    def clamped_experts(self, slope: float, limit: float, **others: Any) -> Tensor:
        return self.experts(Gate("clamped", float(slope), float(limit)), **others)

    def capped_experts(self, kind: Activation, limit: float, **others: Any) -> Tensor:
        return self.experts(Gate(kind, limit=float(limit)), **others)

    def mix_rms_norm(
        self,
        x: Tensor,
        shares: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        extra: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return norm.normalize(self.gpu, x, weight, eps, residual, shares=shares, extra=extra)

    def _rope_write(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        table: Tensor,
        attention: PagedAttention,
        layer: int,
        gains: tuple[Tensor, Tensor] | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        places = positions.contiguous(), table, attention.batch.device.slots, attention.pages(layer)
        return rope.rope_write_pages(queries, keys, values, *places, self.gpu, gains, eps)

    def _chosen(
        self,
        x: Tensor,
        weight: Weight,
        choices: Choices,
        bias: Tensor | None = None,
        gate: Gate = PLAIN,
    ) -> Tensor:
        return segment_linear(x, weight, choices, bias, self.gpu, self.tuner, gate)
