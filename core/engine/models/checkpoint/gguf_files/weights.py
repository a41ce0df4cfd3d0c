"""Reading a GGUF file's tensors."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from gguf import dequantize
from torch import Tensor

from engine.models.checkpoint.gguf_files.header import Entry
from engine.models.checkpoint.gguf_files.stacks import Stack
from engine.models.formats.source import GROUP, Coded, Source, floats
from engine.plugin import Blocks, EngineError, Minifloats, Quantized

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def source(entry: Entry, paired_heads: int | None) -> Source:
    """`paired_heads`: in each of so many heads, rows that RoPE rotates together are neighbours."""
    format = None if entry.type.name in _FLOATS else entry.type.name
    coded = partial(_coded, entry, paired_heads)
    plain = Source(partial(_read, entry, paired_heads), format, entry.shape)
    if isinstance(entry, Stack) and len(entry.shape) == 3:
        experts, outputs, inputs = entry.shape
        plain = Source(partial(_transposed, entry), format, (experts, inputs, outputs))
    return replace(plain, coding=entry.coding, read_coded=coded)


def _transposed(stack: Stack) -> Tensor:
    """One expert at a time. MXFP4 is exact in bfloat16."""
    kind = stack.type.name
    dtype = _FLOATS.get(kind, torch.bfloat16 if kind == "MXFP4" else torch.float32)
    result = torch.empty(stack.shape, dtype=dtype)
    for expert, data in zip(result, stack.read(), strict=True):
        expert[:] = floats(_decoded(stack, data))
    return result.mT


def _rows(entry: Entry, paired_heads: int | None) -> np.ndarray:
    data = entry.read()
    if not paired_heads:
        return data
    rows = data.reshape(paired_heads, entry.shape[0] // paired_heads // 2, 2, -1)
    return rows.swapaxes(1, 2).reshape(data.shape)


def _coded(entry: Entry, paired_heads: int | None) -> Coded:
    data = torch.from_numpy(_rows(entry, paired_heads)).flatten(0, -2)
    outputs, inputs = len(data), entry.shape[-1]
    if entry.type.name != "NVFP4":
        return Blocks(entry.type.name, (outputs, inputs), data)
    # Devices know NVFP4 as `Minifloats`. A block is four unsigned scales, of which 127 means zero,
    # and then 8 bytes for each, with the first 8 inputs in the low nibbles.
    scales, body = data.view(outputs, -1, 36).split([4, 32], dim=-1)
    runs, scales = body.reshape(outputs, -1, 8), scales.flatten(1)
    codes = torch.cat([runs & 15, runs >> 4], dim=-1).flatten(1)
    values, scales = codes[:, ::2] | codes[:, 1::2] << 4, (scales & 127) * (scales != 127)
    return Minifloats("NVFP4", (outputs, inputs), values, scales, torch.ones(outputs))


def _read(entry: Entry, paired_heads: int | None) -> Tensor | Quantized:
    return _decoded(entry, _rows(entry, paired_heads))


def _decoded(entry: Entry, data: np.ndarray) -> Tensor | Quantized:
    kind = entry.type.name
    if kind in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[kind])
    if kind in ("Q8_0", "Q4_0") and data.ndim == 2:
        # A block is a float16 scale and 32 numbers. Q4_0 has the first 16 in the low nibbles.
        blocks = data.reshape(len(data), entry.shape[-1] // GROUP, -1)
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
