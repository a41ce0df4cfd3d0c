"""Reading and packing a model's weights, one matrix at a time."""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, get_args

import torch

from engine.models.builder.parts import Matrix, Parts
from engine.models.checkpoint.reader import RandomReader, Reader, ReadTensor
from engine.models.checkpoint.stored import read_pieces
from engine.models.formats.mapped_file import read_ahead
from engine.models.formats.pieces import Piece, join_floats, join_integers
from engine.models.weights.formats import Formats
from engine.models.weights.routes import Route, choose_route
from engine.plugin import Blocks, DType, Minifloats, Ops

_READ_AHEAD = 3  # matrices


class Outcome(NamedTuple):
    """What became of a matrix's quantised pieces."""

    labels: set[str]
    """Their formats in the checkpoint."""
    how: str | None = None
    """None if the device computes from their bits."""
    why: str | None = None


def load_weights(parts: Parts, read: ReadTensor, ops: Ops, formats: Formats) -> str:
    """Returns what form they are in, for the start-up log."""
    outcomes: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    kept = set[str]()
    # The largest go first, while there is most room for a second copy of one.
    matrices = sorted(parts.matrices, key=lambda matrix: -math.prod(matrix.shape))
    coming = _reading_ahead(matrices, read) if isinstance(read, Reader) else matrices
    for matrix in _with_progress(coming, len(matrices)):
        labels, how, why = load_matrix(matrix, read, ops, formats)
        if how is None:
            kept |= labels
        elif labels:
            outcomes[matrix.value.format, how, f", since {why}" if why else ""] |= labels
    for constant in parts.constants:
        values = constant.make(read)
        dtype = values.dtype if constant.wide else ops.dtype
        constant.value = values.to(ops.device, dtype, copy=True)
    notes = [f"{' and '.join(sorted(kept))} (as stored)"] if kept else []
    notes += [
        f"{format} ({how} {' and '.join(sorted(labels))}{why})"
        for (format, how, why), labels in sorted(outcomes.items())
    ]
    return ", ".join(notes) or formats.asked


def load_matrix(matrix: Matrix, read: ReadTensor, ops: Ops, formats: Formats) -> Outcome:
    """Pack it as stored, or else as integers, or else from its values."""
    route, labels = Route(), set[str]()
    if isinstance(read, Reader | RandomReader):
        route = choose_route(matrix, read.storage, ops, formats)
    if isinstance(read, Reader):
        labels = {label for piece in matrix.pieces for label in read.source(piece.name).labels}
    pieces = _read_pieces(matrix, read, route)
    if route.kept:
        stored = [piece for piece in pieces if isinstance(piece, Blocks | Minifloats)]
        assert len(stored) == len(pieces)
        matrix.value = ops.pack_stored(stored)
        return Outcome({piece.kind for piece in stored})
    integers = join_integers(pieces)
    allowed = integers and formats.allows(matrix, integers.bits)
    if integers and allowed and (weight := ops.pack_quantized(integers)):
        matrix.value = weight
        return Outcome(labels, "repacked without loss from")
    usual = formats.usual(matrix)
    values = join_floats(pieces, getattr(torch, usual if usual in get_args(DType) else "float32"))
    del pieces, integers
    format = formats.choose(matrix, values)
    matrix.value = ops.pack(values, format)
    how = "quantised again from" if format.startswith("int") else "dequantised from"
    return Outcome(labels, how, route.why)


def _read_pieces(matrix: Matrix, read: ReadTensor, route: Route) -> list[Piece]:
    if isinstance(read, RandomReader):  # In one piece: joining experts would copy most of a model.
        return [read.matrix(route.kept[0][0] if route.kept else None, matrix.shape)]
    return read_pieces(matrix.pieces, read)


def _reading_ahead(matrices: list[Matrix], read: Reader) -> Iterator[Matrix]:
    """Each matrix once the disk has delivered it. The disk goes on to the next ones meanwhile."""

    def fetch(matrix: Matrix) -> Matrix:
        names = dict.fromkeys(piece.name for piece in matrix.pieces)
        read_ahead(each for name in names for each in read.source(name).extents)
        return matrix

    with ThreadPoolExecutor(1, "read-ahead") as thread:
        queued = deque[Future[Matrix]]()
        for matrix in matrices:
            queued.append(thread.submit(fetch, matrix))
            if len(queued) > _READ_AHEAD:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()


def _with_progress(matrices: Iterable[Matrix], count: int) -> Iterable[Matrix]:
    if not sys.stderr.isatty():
        return matrices
    from rich.console import Console
    from rich.progress import track

    return track(matrices, "Loading weights", count, console=Console(stderr=True), transient=True)
