"""The ops that read quantised weights."""

import torch
from torch import Tensor

from engine.plugin import Ops, Quantized, Weight, WeightFormat
from engine_attention import hardware
from engine_attention.tuning import Tuner
from engine_triton.kernels import dequantize, matmul
from engine_triton.quantize import QuantizedWeight, quantize, repack


class QuantizedOps(Ops):
    """Packs quantised weights and multiplies by them. Float weights go to `super()`."""

    quantizations = ("int8", "int4")

    def __init__(
        self, dtype: torch.dtype, device: torch.device, tuner: Tuner | None = None
    ) -> None:
        super().__init__(dtype, device)
        self.gpu = hardware.identify(device)
        self.tuner = tuner or Tuner()

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        if format == "int8" or format == "int4":
            return quantize(matrix, format, self.device)
        return super().pack(matrix, format)

    def pack_quantized(self, matrix: Quantized) -> Weight | None:
        return repack(matrix, self.device)

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return dequantize.expand(ids.contiguous(), weight, self.dtype)
        return super().embed(ids, weight)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return matmul.linear(x, weight, bias, self.gpu)
        return super().linear(x, weight, bias)
