"""A checkpoint's own bits, moved into panels. They take the memory that they took in the file."""

import logging
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from engine.plugin import Blocks, Minifloats, WeightFormat
from engine_cpu._native import PANEL, Format, StoredRows, panel_bytes
from engine_cpu.kernels import Kernels, groups_in
from engine_cpu.pages import Slabs
from engine_cpu.weights import PanelWeight, Placed, pack

Piece = Blocks | Minifloats

_FORMATS = {format.name: format for format in Format if format.name.isupper()} | {"FP8": Format.fp8}
KINDS = tuple(_FORMATS)
_FP8_BLOCK = 128

logger = logging.getLogger("engine")


def pack_stored(kernels: Kernels, slabs: Slabs, pieces: Sequence[Piece]) -> PanelWeight:
    if len({piece.kind == "FP8" for piece in pieces}) > 1:
        logger.warning("A matrix mixes FP8 with another kind, so it is held in float32.")
        return pack(kernels, slabs, torch.cat([piece.unpack() for piece in pieces]), "float32")
    pieces = [_readable(piece) for piece in pieces]
    for piece in pieces:
        _check(piece, pieces[0].shape[1])
    runs = [list(run) for _, run in groupby(pieces, lambda piece: (type(piece), piece.kind))]
    inputs, outputs, size, placed = pieces[0].shape[1], 0, 0, []
    for run in runs:
        format, rows = _FORMATS[run[0].kind], sum(piece.shape[0] for piece in run)
        panels = groups_in(outputs % PANEL + rows)
        end = size + panels * panel_bytes(format, inputs)
        placed.append(Placed(format, outputs, rows, size, end if format == Format.NVFP4 else None))
        outputs, size = outputs + rows, end + (format == Format.NVFP4) * panels * PANEL * 4
    memory = slabs.take(size)
    nearest: WeightFormat = "int8" if 8 * size > 6 * groups_in(outputs) * PANEL * inputs else "int4"
    weight = PanelWeight((outputs, inputs), nearest, (memory,), kernels, tuple(placed))
    program = kernels.program()
    for run, place, band in zip(runs, placed, weight.bands, strict=True):
        program.pack_stored([_rows_of(piece) for piece in run], band)
        if place.factors is not None:
            factors = _factors(run, place.first % PANEL).view(torch.uint8)
            memory[place.factors : place.factors + len(factors)] = factors
    program.run()
    return weight


def _readable(piece: Piece) -> Piece:
    """With each row's bytes side by side, and FP8's scales by block. A view stays a view."""
    if isinstance(piece, Blocks):
        return Blocks(piece.kind, piece.shape, _dense_rows(piece.data))
    scales = piece.scales
    if piece.kind == "FP8":
        scales = scales.expand(-1, -(-piece.shape[1] // _FP8_BLOCK))
    values, scales = _dense_rows(piece.values), _dense_rows(scales)
    return Minifloats(piece.kind, piece.shape, values, scales, piece.row_scales)


def _check(piece: Piece, inputs: int) -> None:
    """The kernels take a piece's shape on trust, and would read past tensors that are smaller."""
    outputs, octets = piece.shape[0], torch.uint8
    if isinstance(piece, Blocks):
        row = panel_bytes(_FORMATS[piece.kind], inputs) // PANEL
        # NVFP4 comes only as `Minifloats`.
        fits = piece.kind != "NVFP4" and _is(piece.data, octets, outputs, row)
    elif piece.kind == "FP8":
        fits = _is(piece.values, octets, outputs, inputs)
        fits &= _is(piece.scales, torch.float32, outputs, -(-inputs // _FP8_BLOCK))
    else:
        run, factors = 16 if piece.kind == "NVFP4" else 32, piece.row_scales
        fits = inputs % run == 0 and _is(piece.values, octets, outputs, inputs // 2)
        fits &= _is(piece.scales, octets, outputs, inputs // run)
        fits &= factors is None or _is(factors, torch.float32, outputs)
    if not fits or piece.shape[1] != inputs:
        raise ValueError(f"These tensors are not a {piece.kind} matrix of {[outputs, inputs]}.")


def _is(tensor: Tensor, dtype: torch.dtype, *shape: int) -> bool:
    return tensor.dtype == dtype and tensor.shape == shape


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def _rows_of(piece: Piece) -> StoredRows:
    if isinstance(piece, Blocks):
        return StoredRows(piece.data.data_ptr(), piece.data.stride(0), piece.shape[0], 0, 0)
    values, scales = piece.values, piece.scales
    apart = scales.stride(0) * scales.itemsize
    return StoredRows(values.data_ptr(), values.stride(0), len(values), scales.data_ptr(), apart)


def _factors(run: Sequence[Piece], before: int) -> Tensor:
    """For whole panels. Those of other bands' columns change nothing."""
    own = [
        piece.row_scales
        if isinstance(piece, Minifloats) and piece.row_scales is not None
        else torch.ones(piece.shape[0])
        for piece in run
    ]
    after = -(before + sum(map(len, own))) % PANEL
    return torch.cat([torch.ones(before), *own, torch.ones(after)]).float()
