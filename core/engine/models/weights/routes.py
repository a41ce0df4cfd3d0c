"""Whether a matrix keeps the checkpoint's bits. Loading and the memory estimate both ask here."""

from collections.abc import Callable
from typing import NamedTuple

from engine.models.builder.parts import Matrix
from engine.models.formats.block_formats import GROUP, BlockFormat
from engine.models.formats.source import Storage
from engine.models.weights.formats import Formats
from engine.plugin import Ops, Quantization


class Route(NamedTuple):
    kept: list[tuple[BlockFormat, ...]] | None = None
    """Each piece's formats, if the device computes from them."""
    integers: Quantization | None = None
    """Or else the format of `Ops.pack_quantized` that is expected to hold them."""
    why: str | None = None
    """What keeps them from a device that could have computed from them."""


def choose_route(
    matrix: Matrix, storage_of: Callable[[str, bool], Storage], ops: Ops, formats: Formats
) -> Route:
    """`storage_of` takes a tensor's name, and whether it is part of a layer."""
    storages = [storage_of(piece.name, matrix.layer is not None) for piece in matrix.pieces]
    if not (matrix.quantize and all(storage.formats for storage in storages)):
        return Route()
    stored = {format for storage in storages for format in storage.formats}
    kinds = {format.name for format in stored}
    reasons = (each.why_unpacked(how) for each, how in zip(matrix.pieces, storages, strict=True))
    why = next(filter(None, reasons), None)
    widths = {format.integers for format in stored}
    integers: Quantization = "int4" if widths == {"int4"} else "int8"
    exact = not (why or None in widths or matrix.shape[1] % GROUP)
    otherwise = Route(integers=integers if exact else None)
    if kinds - set(ops.stored_kinds) or not all(formats.allows(matrix, f.bits) for f in stored):
        return otherwise
    if len(kinds) > 1 and not (matrix.linear or ops.mixed_stacks):
        why = why or "a stack mixes kinds"
    return otherwise._replace(why=why) if why else Route([each.formats for each in storages])
