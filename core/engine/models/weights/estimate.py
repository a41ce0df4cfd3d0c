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
from engine.models.weights.formats import BITS, Formats
from engine.models.weights.loading import load_matrix
from engine.models.weights.routes import choose_route
from engine.plugin import EngineError, Ops, Quantization


class Estimate(NamedTuple):
    bytes: int
    format: str
    """The one that was asked for, or else the format or stored kind that most weights will have."""


def estimate(
    matrices: Iterable[Matrix], formats: Formats, tensors: NamedTensors, ops: Ops
) -> Estimate:
    packed, kept, kept_bytes = Counter[str]({formats.asked: 0}), Counter[str](), 0
    alike = defaultdict[tuple[Quantization, str], list[Matrix]](list)
    random = tensors.checkpoint.config.load_format == "dummy"
    for matrix in matrices:
        route, usual = choose_route(matrix, tensors.storage, ops, formats), formats.usual(matrix)
        if route.kept:
            for piece, parts in zip(matrix.pieces, route.kept, strict=True):
                outputs, inputs = piece.result_shape
                for format in parts:
                    kept[format.name] += outputs * inputs // len(parts)
                    kept_bytes += format.nbytes(outputs, inputs) // len(parts)
        elif (
            not route.integers
            or route.integers not in ops.quantizations
            or random
            or usual == "int4"
        ):
            packed[usual] += _size(matrix)
        elif matrix.layer is None:  # Too large to try.
            packed[route.integers] += _size(matrix)
        else:
            alike[route.integers, usual].append(matrix)
    for (integers, _), group in alike.items():
        # A device may decline to keep integers, as ours do if their scales do not fit float16.
        packed[_likely_format(group, integers, formats, tensors, ops)] += sum(map(_size, group))
    bits = sum(count * BITS[format] for format, count in packed.items())
    commonest, _ = max([*packed.items(), *kept.items()], key=lambda item: item[1])
    return Estimate(kept_bytes + int(bits / 8), formats.quantization or commonest)


def _likely_format(
    group: list[Matrix], stored: Quantization, formats: Formats, tensors: NamedTensors, ops: Ops
) -> str:
    """What becomes of the smallest. `stored`, if the weights are not on disk, or are damaged.

    An estimate that is too high refuses a model that fits, so one odd matrix must not decide it.
    """
    least = min(map(_size, group))
    small = [matrix for matrix in group if _size(matrix) == least]
    found: str = stored
    with suppress(EngineError):
        read = Reader(tensors.sources(), tensors.checkpoint.folder)
        for matrix in dict.fromkeys((small[0], small[len(small) // 2], small[-1])):
            sample = replace(matrix, pieces=matrix.pieces[:3])  # Only a stack of experts has more.
            load_matrix(sample, read, ops, formats)
            if (found := sample.value.format) == stored:
                break
    return found


def _size(matrix: Matrix) -> int:
    return math.prod(matrix.shape)
