"""Which format each weight matrix is kept in."""

from torch import Tensor

from engine.models.builder.parts import Matrix
from engine.plugin import DType, Quantization, WeightFormat

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8.5, "int5": 5.5, "int4": 4.75}
"""For each weight, with its share of the scales."""
_OUTLIER = 30  # standard deviations


class Formats:
    """Under int4, the matrices whose errors cost most for their size get more bits.

    The head, attention's inputs and the last layers get int5, or else the last layer gets int8.
    So do the MLP outputs that hold an outlier, which is how a model makes the huge activations
    that its attention rests on: those get int8, in one layer of eight at most.
    """

    def __init__(
        self,
        layers: int,
        dtype: DType,
        quantization: Quantization | None,
        int5_block: int | None = None,
    ) -> None:
        self.asked: WeightFormat = quantization or dtype
        self._layers = layers
        self._int5_block = int5_block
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
        if self.quantization != "int4":
            return self.quantization
        from_end = None if matrix.layer is None else self._layers - matrix.layer
        if not self._int5_block or matrix.shape[1] % self._int5_block:
            return "int8" if from_end == 1 else "int4"
        late = from_end is not None and from_end <= max(self._layers // 16, 1)
        return "int5" if late or matrix.role in ("qkv", "head") else "int4"


def _has_outlier(matrix: Tensor) -> bool:
    values = matrix.float().flatten()
    low, high = values.aminmax()
    return bool(max(-low.item(), high.item()) > _OUTLIER * (values @ values / len(values)).sqrt())
