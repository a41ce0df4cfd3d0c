"""Which format each weight matrix is kept in."""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from torch import Tensor

from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.checkpoints.source import GROUP
from engine.models.parts import Matrix
from engine.plugin import DType, Quantization, WeightFormat

_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8.5, "int4": 4.75}
_OUTLIER = 30  # standard deviations


class Formats:
    """Under int4, the matrices whose errors cost most for their size stay at int8.

    Those are the last layer's, and the MLP outputs that hold an outlier, which is how a model
    makes the huge activations that its attention rests on. The latter are kept to one layer in
    eight.
    """

    def __init__(self, layers: int, dtype: DType, quantization: Quantization | None) -> None:
        self.asked: WeightFormat = quantization or dtype
        self._last = layers - 1
        self._dtype = dtype
        self._quantization = quantization
        self._outliers_left = layers // 8

    def choose(self, matrix: Matrix, values: Tensor) -> WeightFormat:
        format = self._usual(matrix)
        spare = format == "int4" and matrix.role == "down" and self._outliers_left
        if spare and _has_outlier(values):
            self._outliers_left -= 1
            return "int8"
        return format

    def allows(self, matrix: Matrix, bits: int) -> bool:
        """Whether a checkpoint's integers may stay: not if fewer bits were asked for."""
        return bits < _BITS[self._usual(matrix)]

    def estimate_bytes(
        self,
        matrices: Iterable[Matrix],
        checkpoint: Checkpoint | None = None,
        kernels: Collection[Quantization] = (),
    ) -> int:
        """About how much memory they take, packed for a device that has these integer kernels."""
        bits = (
            math.prod(m.shape) * _BITS[self._expected(m, checkpoint, kernels)] for m in matrices
        )
        return int(sum(bits) / 8)

    def commonest(
        self, matrices: Iterable[Matrix], checkpoint: Checkpoint, kernels: Collection[Quantization]
    ) -> WeightFormat:
        """The format that was asked for, or else the one that most weights are expected in."""
        counts = Counter[WeightFormat]({self.asked: 0})
        for matrix in matrices:
            counts[self._expected(matrix, checkpoint, kernels)] += math.prod(matrix.shape)
        return self._quantization or max(counts, key=counts.__getitem__)

    def _expected(
        self, matrix: Matrix, checkpoint: Checkpoint | None, kernels: Collection[Quantization]
    ) -> WeightFormat:
        usual, in_layer = self._usual(matrix), matrix.layer is not None
        if not (checkpoint and matrix.quantize) or checkpoint.config.load_format == "dummy":
            return usual
        if matrix.shape[1] % GROUP or any(piece.view for piece in matrix.pieces):
            return usual
        stored = {checkpoint.integer_bits(piece.name, in_layer) for piece in matrix.pieces}
        kept: Quantization = "int4" if stored == {4} else "int8"
        return kept if None not in stored and kept in kernels and usual != "int4" else usual

    def _usual(self, matrix: Matrix) -> WeightFormat:
        if not (self._quantization and matrix.quantize):
            return self._dtype
        return "int8" if matrix.layer == self._last else self._quantization


def _has_outlier(matrix: Tensor) -> bool:
    values = matrix.float().flatten()
    low, high = values.aminmax()
    return bool(max(-low.item(), high.item()) > _OUTLIER * (values @ values / len(values)).sqrt())
