"""Matrices that keep a checkpoint's own bits: which can, and cutting and joining those bits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from engine.models.builder.parts import Matrix
from engine.models.checkpoint.reader import RandomReader, Reader
from engine.models.checkpoint.stored import Stored, flatten_transposed
from engine.models.formats.source import Coded, Coding
from engine.models.weights.formats import Formats
from engine.plugin import Blocks, Minifloats, Ops


def offered(
    matrix: Matrix, coding_of: Callable[[str, bool], Coding | None], ops: Ops, formats: Formats
) -> list[Coding]:
    """Each piece's coding, if the device computes from them all and no fewer bits were asked for.

    `coding_of` takes a tensor's name, and whether it is part of a layer.
    """
    if not (ops.stored_kinds and matrix.quantize):
        return []
    found = []
    for piece in matrix.pieces:
        coding = coding_of(piece.name, matrix.layer is not None)
        if coding is None or coding.kind not in ops.stored_kinds:
            return []
        found.append(coding)
    return found if all(formats.allows(matrix, each.bits) for each in set(found)) else []


def refusal(matrix: Matrix, codings: Sequence[Coding]) -> str | None:
    """Why the matrix cannot be made of these codings' bits."""
    if not matrix.linear and len({coding.kind for coding in codings}) > 1:
        return "a stack mixes kinds"
    for piece, coding in zip(matrix.pieces, codings, strict=True):
        turned = piece.view is flatten_transposed
        same_rows = piece.view is None or (piece.is_stack and coding.transposed in (None, turned))
        if not same_rows or piece.scale != 1:
            return "the model rearranges it"
        inputs = (piece.viewed_shape or piece.shape)[-1]
        edges = (piece.columns.start, piece.columns.stop) if piece.columns else ()
        if any(edge % coding.block for edge in edges if edge != inputs):
            return "workers' shares split its blocks"
    return None


def read_coded(
    matrix: Matrix, codings: Sequence[Coding], read: Reader | RandomReader
) -> list[Coded]:
    """What `Ops.pack_stored` takes, for a matrix that has no refusal."""
    if isinstance(read, RandomReader):
        return [read.coded(codings[0], matrix.shape)]
    pieces = [read_piece(piece, read) for piece in matrix.pieces]
    return [_joined(list(run)) for _, run in groupby(pieces, lambda each: (type(each), each.kind))]


def read_piece(piece: Stored, read: Reader) -> Coded:
    whole, coding = read.coded(piece.name, piece.shape), read.coding(piece.name)
    assert coding is not None
    columns, take = piece.columns or range(whole.shape[1]), _taking(piece.rows)
    outputs, inputs = piece.result_shape
    first, last = columns.start // coding.block, -(-columns.stop // coding.block)
    if isinstance(whole, Blocks):
        data = whole.data[:, first * coding.block_bytes : last * coding.block_bytes]
        return Blocks(whole.kind, (outputs, inputs), take(data))
    packed = 1 if whole.kind == "FP8" else 2
    values = whole.values[:, columns.start // packed : columns.stop // packed]
    scales = whole.scales
    if scales.shape[1] > 1:  # A GGUF file's block may hold several scales.
        each = coding.block // 16 if whole.kind == "NVFP4" else 1
        scales = scales[:, first * each : last * each]
    row_scales = None if whole.row_scales is None else take(whole.row_scales)
    return Minifloats(whole.kind, (outputs, inputs), take(values), take(scales), row_scales)


def _taking(rows: Sequence[int] | None) -> Callable[[Tensor], Tensor]:
    """Row -1 is bytes of zero, which stand for zeros in every coding."""
    if rows is None or isinstance(rows, range):
        span = slice(None) if rows is None else slice(rows.start, rows.stop, rows.step)
        return lambda tensor: tensor[span].contiguous()
    index = torch.from_numpy(np.array(rows, np.int64))
    padding = (index < 0).nonzero()[:, 0]
    return lambda tensor: tensor.index_select(0, index.clamp(min=0)).index_fill_(0, padding, 0)


def _joined(run: Sequence[Coded]) -> Coded:
    """Of one type and kind."""
    first = run[0]
    if len(run) == 1:
        return first
    shape = sum(each.shape[0] for each in run), first.shape[1]
    if isinstance(first, Blocks):
        data = torch.cat([each.data for each in run if isinstance(each, Blocks)])
        return replace(first, shape=shape, data=data)
    pieces = [each for each in run if isinstance(each, Minifloats)]
    width = max(each.scales.shape[1] for each in pieces)  # FP8 may mix rows' and blocks' scales.
    values = torch.cat([each.values for each in pieces])
    scales = torch.cat([each.scales.expand(-1, width) for each in pieces])
    factors = [each.row_scales for each in pieces if each.row_scales is not None]
    return Minifloats(first.kind, shape, values, scales, torch.cat(factors) if factors else None)
