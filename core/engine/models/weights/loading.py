"""Reading and packing a model's weights, one matrix at a time."""

import sys
from collections import defaultdict
from collections.abc import Iterable

from engine.models.checkpoints.reader import Reader, ReadTensor
from engine.models.checkpoints.source import floats
from engine.models.parts import Matrix, Parts
from engine.models.weights.formats import Formats
from engine.models.weights.stored import read_exact
from engine.plugin import Ops, Quantized


def load_weights(parts: Parts, read: ReadTensor, ops: Ops, formats: Formats) -> str:
    """Returns what form they are in, for the start-up log."""
    outcomes: dict[tuple[str, str], set[str]] = defaultdict(set)
    # The vocabulary's matrices go first, while there is most room for their unpacked copies.
    for matrix in _with_progress(sorted(parts.matrices, key=lambda m: m.layer is not None)):
        how, stored = load_matrix(matrix, read, ops, formats)
        if stored:
            outcomes[matrix.value.format, how] |= stored
    for constant in parts.constants:
        values = constant.make(read)
        dtype = values.dtype if constant.wide else ops.dtype
        constant.value = values.to(ops.device, dtype, copy=True)
    notes = [
        f"{format} ({how} {' and '.join(sorted(stored))})"
        for (format, how), stored in sorted(outcomes.items())
    ]
    return ", ".join(notes) or formats.asked


def load_matrix(
    matrix: Matrix, read: ReadTensor, ops: Ops, formats: Formats
) -> tuple[str, set[str]]:
    """Returns what became of its quantised pieces, and their formats."""
    if matrix.as_blocks and isinstance(read, Reader):
        blocks = matrix.pieces[0].read_blocks(read)
        matrix.value = ops.pack_blocks(blocks)
        return "repacked without loss from", {blocks.kind}
    values = read_exact(matrix.pieces, read)
    sources = [read.source(piece.name) for piece in matrix.pieces if isinstance(read, Reader)]
    stored = {source.format for source in sources if source.format}
    if (
        isinstance(values, Quantized)
        and formats.allows(matrix, values.bits)
        and (weight := ops.pack_quantized(values))
    ):
        matrix.value = weight
        return "repacked without loss from", stored
    values = floats(values)
    format = formats.choose(matrix, values)
    matrix.value = ops.pack(values, format)
    return "quantised again from" if format in ops.quantizations else "dequantised from", stored


def _with_progress(matrices: list[Matrix]) -> Iterable[Matrix]:
    if not sys.stderr.isatty():
        return matrices
    from rich.console import Console
    from rich.progress import track

    return track(matrices, "Loading weights", console=Console(stderr=True), transient=True)
