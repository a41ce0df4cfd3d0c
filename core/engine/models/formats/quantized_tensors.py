"""Putting the pieces of a quantised safetensors checkpoint back together, as matrices."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.models.formats.block_formats import GROUP
from engine.models.formats.minifloat_tensors import extents_of, fp4_source, with_fp8
from engine.models.formats.quantization_config import Scheme
from engine.models.formats.source import Source, Storage
from engine.plugin import EngineError, Quantized

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Which nibble of a word holds each of its eight outputs.


def decoded(stored: Mapping[str, Source], scheme: Scheme) -> dict[str, Source]:
    """The tensors under the names that the unquantised model has."""
    sources = dict(stored)

    def take(stem: str, **suffixes: str) -> dict[str, Source]:
        return {
            key: sources.pop(stem + end) for key, end in suffixes.items() if stem + end in sources
        }

    def joined(decode: Callable[..., Any], pieces: Mapping[str, Source]) -> Source:
        read = partial(_decode, decode, scheme, pieces)
        storage = Storage((scheme.integers,) if scheme.integers else ())
        return Source(read, None, storage, (scheme.name,), extents=extents_of(pieces))

    for name in list(sources):
        if scheme.name in ("GPTQ", "AWQ") and name.endswith(".qweight"):
            stem, decode = name.removesuffix("qweight"), _gptq if scheme.name == "GPTQ" else _awq
            found = take(stem, words="qweight", zeros="qzeros", scales="scales", groups="g_idx")
            sources[stem + "weight"] = joined(decode, found)
        elif scheme.name == "MXFP4" and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            found = take(stem, values="_blocks", scales="_scales")
            sources[stem] = fp4_source(scheme, found, "blocks")
        elif name.endswith(("_scale", "_scale_inv")):
            stem, _, end = name.rpartition("_scale")
            pieces = {"scales": f"_scale{end}", "zeros": "_zero_point", "groups": "_g_idx"}
            if (packed := sources.get(f"{stem}_packed")) and packed.dtype == "U8":
                found = take(stem, values="_packed", scales=f"_scale{end}", divisor="_global_scale")
                sources[stem] = fp4_source(scheme, found, "plain")
            elif packed:
                found = take(stem, words="_packed", shape="_shape", **pieces)
                sources[stem] = joined(_packed, found)
            elif (own := stem if stem in sources else stem.removesuffix("_weight")) in sources:
                stack = own != stem  # ModelOpt's, which is transposed.
                values = {"values": sources[own]}
                # DeepSeek keeps MXFP4 experts as signed bytes, in what it calls an FP8 model.
                signed = scheme.name in ("FP8", "NVFP4") and sources[own].dtype == "I8"
                if signed or (scheme.name == "NVFP4" and sources[own].dtype == "U8"):
                    found = values | take(stem, scales=f"_scale{end}", multiplier="_scale_2")
                    sources[own] = fp4_source(scheme, found, "transposed" if stack else "plain")
                else:
                    found = values | take(stem, **({"scales": f"_scale{end}"} if stack else pieces))
                    expanded = joined(_modelopt_stack if stack else _bytes, found)
                    sources[own] = with_fp8(expanded, scheme, found, stack)
    return sources


def _decode(decode: Callable[..., Any], scheme: Scheme, pieces: Mapping[str, Source]) -> Any:
    return decode(scheme, **{key: piece.read() for key, piece in pieces.items()})


def _gptq(
    scheme: Scheme, words: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | None = None
) -> Tensor | Quantized:
    """`words` are packed along the inputs, and `zeros` along the outputs. All are transposed."""
    bits = zeros.shape[1] * 32 // scales.shape[1]
    zeros = (_unpack(zeros, bits).int() + scheme.zero_offset) % 2**bits
    return _scaled(scheme, _unpack(words.T, bits), scales.T, zeros.T, bits, groups)


def _awq(scheme: Scheme, words: Tensor, zeros: Tensor, scales: Tensor) -> Tensor | Quantized:
    """Transposed, and packed along the outputs."""
    values, zeros = (_unpack(x, 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER] for x in (words, zeros))
    return _scaled(scheme, values.flatten(1).T, scales.T, zeros.flatten(1).T, 4)


def _packed(
    scheme: Scheme,
    words: Tensor,
    shape: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor | Quantized:
    """Signed numbers, stored plus half their range. Zero points are packed along the outputs."""
    outputs, inputs = shape.tolist()
    fits = (bits for bits in scheme.widths if -(-inputs * bits // 32) == words.shape[1])
    if (bits := next(fits, None)) is None:
        raise EngineError(
            f"The model packs {inputs} weights into {words.shape[1]} words, which does not fit the "
            "num_bits of its quantization_config. Older versions of compressed-tensors left gaps "
            "with 3, 5, 6 and 7 bits: use a model of 4 or 8 bits, or compress this one again."
        )
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack(zeros.T, bits)[:, :outputs].T
    else:
        zeros = _offset(zeros, scales, 2 ** (bits - 1))
    return _scaled(scheme, _unpack(words, bits)[:, :inputs], scales, zeros, bits, groups)


def _bytes(
    scheme: Scheme,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor | Quantized:
    """One FP8 or int8 number for each weight."""
    if values.dim() == 3:  # Stacked experts.
        each = zip(values, scales, strict=True)
        return torch.stack([torch.as_tensor(_bytes(scheme, *expert)) for expert in each])
    if scales.dim() == 4:  # ModelOpt's blocks: [down, 1, across, 1].
        scales = scales.squeeze((1, 3))
    if values.dtype == torch.int8 and scheme.name == "compressed-tensors":
        unsigned = values.view(torch.uint8) ^ 128
        return _scaled(scheme, unsigned, scales, _offset(zeros, scales, 128), 8, groups)
    if not values.is_floating_point() or values.element_size() > 1:
        raise ValueError(f"it has a scale, but is stored as {values.dtype}")
    scales = _power_of_two(scales) if scales.dtype == torch.uint8 else scales
    return _scaled(scheme, values, scales, _offset(zeros, scales, 0), None, groups)


def _modelopt_stack(scheme: Scheme, values: Tensor, scales: Tensor) -> Tensor:
    """Experts as [experts, inputs, outputs]. A scale is for all, for an expert or for an output."""
    if scales.dim() < 2:
        scales = scales.reshape(-1, 1).expand(len(values), 1)
    return torch.as_tensor(_bytes(scheme, values.mT, scales)).mT


def _scaled(
    scheme: Scheme,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bits: int | None,
    groups: Tensor | None = None,
) -> Tensor | Quantized:
    """scale * (value - zero), over a grid of scales. `groups` gives each input's column in it."""
    (outputs, inputs), grid = values.shape, (*scales.shape, 1, 1)[:2]
    scales, zeros = scales.float().reshape(grid), zeros.float().reshape(grid)
    if groups is not None and bool((groups == -1).all()):  # compressed-tensors' mark for "in order"
        groups = None
    shuffled = [(1, -(-inputs // grid[1]))] * (groups is not None)
    if (block := scheme.block_of((outputs, inputs), grid, *shuffled)) is None:
        raise ValueError(f"its {list(grid)} scales do not fit quantization_config")
    rows = torch.arange(outputs) // block[0]
    columns = torch.arange(inputs) // block[1] if groups is None else groups.long().view(inputs)
    if columns.min() < 0:
        raise ValueError("its g_idx names no group")
    first = columns[::GROUP]
    if bits and columns.equal(first.repeat_interleave(GROUP)):
        width = 4 if bits <= 4 else 8
        shift = 2 ** (width - 1) - 2 ** (bits - 1)  # A zero in the middle stays in the middle.
        values = (values + shift).contiguous()
        return Quantized(width, values, scales[rows][:, first], zeros[rows][:, first] + shift)
    centred = values.float() - zeros[:, columns][rows] if zeros.any() else values.float()
    return centred.mul_(scales[:, columns][rows])


def _unpack(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers in each row of int32 words, lowest bits first."""
    if words.dtype != torch.int32 or not 1 <= bits <= 8:
        raise ValueError(f"it has {bits}-bit numbers in words of {words.dtype}")
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return octets
    if bits == 4:
        return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)
    stream = np.unpackbits(octets.numpy(), -1, octets.shape[-1] * 8 // bits * bits, "little")
    return torch.from_numpy(np.packbits(stream.reshape(len(words), -1, bits), -1, "little")[..., 0])


def _offset(zeros: Tensor | None, scales: Tensor, by: int) -> Tensor:
    return (torch.zeros(scales.shape) if zeros is None else zeros.float()) + by


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()
