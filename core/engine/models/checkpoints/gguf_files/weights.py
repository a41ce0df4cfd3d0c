"""Reading a GGUF file's tensors."""

from functools import partial

import numpy as np
import torch
from gguf import dequantize
from torch import Tensor

from engine.models.checkpoints.gguf_files.header import Entry
from engine.models.checkpoints.source import GROUP, Source
from engine.plugin import Blocks, EngineError, Quantized

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def source(entry: Entry, paired_heads: int | None) -> Source:
    """`paired_heads`: in each of so many heads, rows that RoPE rotates together are neighbours."""
    format = None if entry.type.name in _FLOATS else entry.type.name
    as_stored = format and len(entry.shape) == 2 and not paired_heads
    blocks = partial(_blocks, entry) if as_stored else None
    return Source(partial(_read, entry, paired_heads), format, read_blocks=blocks)


def _blocks(entry: Entry) -> Blocks:
    outputs, inputs = entry.shape
    return Blocks(entry.type.name, (outputs, inputs), torch.from_numpy(entry.read()))


def _read(entry: Entry, paired_heads: int | None) -> Tensor | Quantized:
    data, kind = entry.read(), entry.type.name
    if paired_heads:
        rows = data.reshape(paired_heads, entry.shape[0] // paired_heads // 2, 2, -1)
        data = rows.swapaxes(1, 2).reshape(data.shape)
    if kind in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[kind])
    if kind in ("Q8_0", "Q4_0") and len(entry.shape) == 2:
        # A block is a float16 scale and 32 numbers. Q4_0 has the first 16 in the low nibbles.
        blocks = data.reshape(len(data), entry.shape[1] // GROUP, -1)
        scales = torch.from_numpy(blocks[..., :2].view(np.float16)[..., 0].astype(np.float32))
        bits, body = int(kind[1]), blocks[..., 2:]
        values = body ^ 128 if bits == 8 else np.concatenate([body & 15, body >> 4], -1)
        zeros = torch.full_like(scales, 2 ** (bits - 1))
        return Quantized(bits, torch.from_numpy(values).flatten(1), scales, zeros)
    try:
        return torch.from_numpy(dequantize(data, entry.type))
    except NotImplementedError as error:
        raise EngineError(
            f"{entry.path} has tensors of type {kind}, which the gguf package cannot dequantise. "
            "Use a Q8_0 or Q4_0 file."
        ) from error
