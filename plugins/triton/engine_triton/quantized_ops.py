"""The ops that read quantised weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.plugin import Blocks, Minifloats, Ops, Quantized, Weight, WeightFormat, join_pieces
from engine_attention import hardware
from engine_attention.tuning import Tuner
from engine_triton import stored
from engine_triton.kernels import dequantize, fp8, matmul
from engine_triton.layouts import MixedWeight, QuantizedWeight
from engine_triton.quantize import quantize, repack

_FEW_ROWS = 64  # Up to here a product waits for memory, so 8-bit tensor cores gain nothing.


class QuantizedOps(Ops):
    """Packs quantised weights and multiplies by them. Float weights go to `super()`."""

    quantizations = ("int8", "int4")
    stored_kinds = stored.KINDS

    def __init__(
        self, dtype: torch.dtype, device: torch.device, tuner: Tuner | None = None
    ) -> None:
        super().__init__(dtype, device)
        self.gpu = hardware.identify(device)
        self.tuner = tuner or Tuner()
        self._counters = matmul.new_counters(device)

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        if format == "int8" or format == "int4":
            return quantize(matrix, format, self.device)
        return super().pack(matrix, format)

    def pack_quantized(self, matrix: Quantized) -> Weight | None:
        return repack(matrix, self.device)

    def pack_stored(self, pieces: Sequence[Blocks | Minifloats]) -> Weight:
        # Triton has 8-bit floats for these two vendors only.
        native = self.gpu.fp8 if self.gpu.vendor in ("nvidia", "amd") else None
        parts = [stored.pack_stored(piece, self.device, native) for piece in join_pieces(pieces)]
        if len(parts) == 1:
            return parts[0]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        tensors = tuple(tensor for part in parts for tensor in part.tensors)
        layouts = tuple((part.shape[0], part.layout) for part in parts)
        return MixedWeight(shape, max(parts, key=lambda p: p.shape).format, tensors, layouts)

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return dequantize.expand(ids.contiguous(), weight, self.dtype)
        return super().embed(ids, weight)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, QuantizedWeight | MixedWeight):
            return super().linear(x, weight, bias)
        out = x.new_empty(x.shape[0], weight.shape[0])
        if isinstance(weight, QuantizedWeight):
            self._multiply(x, weight, bias, out)
            return out
        start = 0
        for part in weight.parts:
            own = slice(start, start := start + part.shape[0])
            self._multiply(x, part, None if bias is None else bias[own], out[:, own])
        return out

    def _multiply(
        self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor
    ) -> None:
        narrow = weight.tensors[0].is_floating_point() and x.dtype != torch.float32
        if narrow and x.shape[0] > _FEW_ROWS and not self.tuner.invariant:
            fp8.linear(x, weight, bias, out, self.gpu, self.tuner)
        else:
            matmul.linear(x, weight, bias, out, self._counters, self.gpu, self.tuner)
