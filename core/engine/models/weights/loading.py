"""Reading and packing a model's weights, one matrix at a time."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from engine.models.builder.parts import Matrix, Parts
from engine.models.checkpoint.reader import RandomReader, Reader, ReadTensor
from engine.models.checkpoint.stored import read_exact
from engine.models.formats.source import floats
from engine.models.weights.coded import offered, read_coded, read_piece, refusal
from engine.models.weights.formats import Formats
from engine.plugin import Blocks, Ops, Quantized


class Outcome(NamedTuple):
    """What became of a matrix's quantised pieces."""

    formats: set[str]
    """Those that the pieces have in the checkpoint."""
    how: str | None = None
    """None if the device computes from their bits."""
    why: str | None = None
    """What kept them from a device that could have done so."""


def load_weights(parts: Parts, read: ReadTensor, ops: Ops, formats: Formats) -> str:
    """Returns what form they are in, for the start-up log."""
    outcomes: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    kept = set[str]()
    # The vocabulary's matrices go first, while there is most room for their unpacked copies.
    for matrix in _with_progress(sorted(parts.matrices, key=lambda m: m.layer is not None)):
        stored, how, why = load_matrix(matrix, read, ops, formats)
        if how is None:
            kept |= stored
        elif stored:
            outcomes[matrix.value.format, how, f", since {why}" if why else ""] |= stored
    for constant in parts.constants:
        values = constant.make(read)
        dtype = values.dtype if constant.wide else ops.dtype
        constant.value = values.to(ops.device, dtype, copy=True)
    notes = [f"{' and '.join(sorted(kept))} (as stored)"] if kept else []
    notes += [
        f"{format} ({how} {' and '.join(sorted(stored))}{why})"
        for (format, how, why), stored in sorted(outcomes.items())
    ]
    return ", ".join(notes) or formats.asked


def load_matrix(matrix: Matrix, read: ReadTensor, ops: Ops, formats: Formats) -> Outcome:
    why, stored = None, set[str]()
    if isinstance(read, Reader | RandomReader):
        codings = offered(matrix, read.coding, ops, formats)
        if codings and (why := refusal(matrix, codings)) is None:
            matrix.value = ops.pack_stored(read_coded(matrix, codings, read))
            return Outcome({coding.kind for coding in codings})
    if isinstance(read, Reader):
        stored = {format for piece in matrix.pieces if (format := read.source(piece.name).format)}
        if matrix.as_blocks and isinstance(blocks := read_piece(matrix.pieces[0], read), Blocks):
            matrix.value = ops.pack_blocks(blocks)
            return Outcome(stored, "repacked without loss from")
    values = _values(matrix, read)
    if (
        isinstance(values, Quantized)
        and formats.allows(matrix, values.bits)
        and (weight := ops.pack_quantized(values))
    ):
        matrix.value = weight
        return Outcome(stored, "repacked without loss from")
    values = floats(values)
    format = formats.choose(matrix, values)
    matrix.value = ops.pack(values, format)
    how = "quantised again from" if format in ops.quantizations else "dequantised from"
    return Outcome(stored, how, why)


def _values(matrix: Matrix, read: ReadTensor) -> Tensor | Quantized:
    first = matrix.pieces[0]
    stack = first.is_stack or (len(matrix.pieces) > 1 and not matrix.linear)
    if stack and isinstance(read, RandomReader):  # Joining experts would copy most of the model.
        return read(first.name, matrix.shape)
    return read_exact(matrix.pieces, read)


def _with_progress(matrices: list[Matrix]) -> Iterable[Matrix]:
    if not sys.stderr.isatty():
        return matrices
    from rich.console import Console
    from rich.progress import track

    return track(matrices, "Loading weights", console=Console(stderr=True), transient=True)
