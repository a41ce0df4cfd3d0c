"""What a model's matrices will take, before they are loaded."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from engine.models.builder.parts import Matrix
from engine.models.checkpoint.reader import Reader
from engine.models.checkpoint.tensors import NamedTensors
from engine.models.formats.source import GROUP
from engine.models.weights.coded import offered, refusal
from engine.models.weights.formats import BITS, Formats
from engine.models.weights.loading import load_matrix
from engine.plugin import EngineError, Ops, Quantization, WeightFormat


class Estimate(NamedTuple):
    bytes: int
    format: str
    """The one that was asked for, or else the format or stored kind that most weights will have."""


def estimate(
    matrices: Iterable[Matrix], formats: Formats, tensors: NamedTensors, ops: Ops
) -> Estimate:
    counts = Counter[WeightFormat]({formats.asked: 0})
    alike = defaultdict[tuple[Quantization, WeightFormat], list[Matrix]](list)
    kinds, coded_bytes = Counter[str](), 0
    for matrix in matrices:
        codings = offered(matrix, tensors.coding, ops, formats)
        if codings and not refusal(matrix, codings):
            for piece, coding in zip(matrix.pieces, codings, strict=True):
                kinds[coding.kind] += math.prod(shape := piece.result_shape)
                coded_bytes += coding.nbytes(*shape)
            continue
        usual, stored = formats.usual(matrix), _stored_integers(matrix, tensors)
        if stored is None or stored not in ops.quantizations or usual == "int4":
            counts[usual] += _size(matrix)
        elif matrix.layer is None:  # Too large to try.
            counts[stored] += _size(matrix)
        else:
            alike[stored, usual].append(matrix)
    for (stored, _), group in alike.items():
        # A device may decline to keep integers, as ours do if their scales do not fit float16.
        counts[_likely_format(group, stored, formats, tensors, ops)] += sum(map(_size, group))
    bits = sum(count * BITS[format] for format, count in counts.items())
    commonest, _ = max([*counts.items(), *kinds.items()], key=lambda item: item[1])
    return Estimate(coded_bytes + int(bits / 8), formats.quantization or commonest)


def _stored_integers(matrix: Matrix, tensors: NamedTensors) -> Quantization | None:
    """The format that holds the checkpoint's own numbers for a matrix, if there is one."""
    if not matrix.quantize or tensors.checkpoint.config.load_format == "dummy":
        return None
    if matrix.shape[1] % GROUP or any(piece.view for piece in matrix.pieces):
        return None
    in_layer = matrix.layer is not None
    bits = {tensors.integer_bits(piece.name, in_layer) for piece in matrix.pieces}
    return None if None in bits else "int4" if bits == {4} else "int8"


def _likely_format(
    group: list[Matrix], stored: Quantization, formats: Formats, tensors: NamedTensors, ops: Ops
) -> WeightFormat:
    """What becomes of the smallest. `stored`, if the weights are not on disk, or are damaged.

    An estimate that is too high refuses a model that fits, so one odd matrix must not decide it.
    """
    least = min(map(_size, group))
    small = [matrix for matrix in group if _size(matrix) == least]
    found: WeightFormat = stored
    with suppress(EngineError), tensors.sources() as sources:
        for matrix in dict.fromkeys((small[0], small[len(small) // 2], small[-1])):
            sample = replace(matrix, pieces=matrix.pieces[:3])  # Only a stack of experts has more.
            load_matrix(sample, Reader(sources, tensors.checkpoint.folder), ops, formats)
            if (found := sample.value.format) == stored:
                break
    return found


def _size(matrix: Matrix) -> int:
    return math.prod(matrix.shape)
