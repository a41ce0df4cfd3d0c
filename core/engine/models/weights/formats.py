"""Which format each weight matrix is kept in."""

from torch import Tensor

from engine.models.builder.parts import Matrix
from engine.plugin import DType, Quantization, WeightFormat

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8.5, "int4": 4.75}
"""For each weight, with its share of the scales."""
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
        self.quantization = quantization
        self._outliers_left = layers // 8

    def choose(self, matrix: Matrix, values: Tensor) -> WeightFormat:
        format = self.usual(matrix)
        spare = format == "int4" and matrix.role == "down" and self._outliers_left
        if spare and _has_outlier(values):
            self._outliers_left -= 1
            return "int8"
        return format

    def allows(self, matrix: Matrix, bits: float) -> bool:
        """Whether a checkpoint's numbers may stay: not if fewer bits were asked for."""
        return bits <= BITS[self.usual(matrix)]

    def usual(self, matrix: Matrix) -> WeightFormat:
        """Its format, as far as that does not depend on its values."""
        if matrix.wide:
            return "float32"
        if not (self.quantization and matrix.quantize):
            return self._dtype
        return "int8" if matrix.layer == self._last else self.quantization


def _has_outlier(matrix: Tensor) -> bool:
    values = matrix.float().flatten()
    low, high = values.aminmax()
    return bool(max(-low.item(), high.item()) > _OUTLIER * (values @ values / len(values)).sqrt())
