"""Weights in 8 or 4 bits, in groups of 32 inputs.

A weight is scale * (code - zero). Each group has a float16 scale. int8 is symmetric, with a zero
of 128; an int4 group has a zero of its own, a byte that counts sixteenths of a code.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Quantization, Quantized
from engine_triton.layouts import Fields, Layout, QuantizedWeight, pack_fields

GROUP = 32
_LAYOUTS = {"int8": Layout(8, zero=128), "int4": Layout(4, offset="sixteenths")}
_STRETCHES = (1.0, 0.96, 0.92, 0.88, 0.84)  # Of a group's range: where the int4 search starts.
_REFITS = 2


def quantize(matrix: Tensor, format: Quantization, device: torch.device) -> QuantizedWeight:
    """Quantise a matrix, [outputs, inputs], on `device`."""
    outputs, inputs = matrix.shape
    encode = _encode_int8 if format == "int8" else _encode_int4

    def read(rows: slice) -> Fields:
        padded = functional.pad(matrix[rows].to(device).float(), (0, -inputs % GROUP))
        return encode(padded.contiguous().unflatten(1, (-1, GROUP)))

    return pack_fields((outputs, inputs), _LAYOUTS[format], read, device)


def repack(matrix: Quantized, device: torch.device) -> QuantizedWeight | None:
    """A checkpoint's integers in our layout, or None if that would change any weight."""
    scales, zeros = matrix.scales.half(), matrix.zeros
    groups = matrix.values.reshape(*scales.shape, GROUP)
    sixteenths = None
    if matrix.bits == 8:  # Another zero will do where the group's codes have room to move with it.
        layout, shifts = _LAYOUTS["int8"], 128 - zeros
        room = (groups.amin(dim=2) + shifts >= 0) & (groups.amax(dim=2) + shifts <= 255)
        exact = room & (shifts == shifts.round())
    elif (exact := zeros == 8).all():
        layout, shifts = Layout(4, zero=8), torch.zeros_like(zeros)
    else:
        sixteenths = zeros.mul(16).clamp_(0, 255).to(torch.uint8)
        layout, shifts, exact = _LAYOUTS["int4"], torch.zeros_like(zeros), sixteenths / 16 == zeros
    if not (exact & (scales == matrix.scales)).all():
        return None

    def read(rows: slice) -> Fields:
        codes = groups[rows].to(device) + shifts[rows].to(device)[..., None]
        offsets = None if sixteenths is None else sixteenths[rows].to(device)
        return _fields(codes, scales[rows].to(device), offsets)

    outputs, inputs = matrix.values.shape
    return pack_fields((outputs, inputs), layout, read, device)


def _encode_int8(groups: Tensor) -> Fields:
    scales = _storable_scale(groups.abs().amax(dim=2, keepdim=True) / 127)
    codes = (groups / scales).round_().clamp_(-128, 127).add_(128)
    return _fields(codes, scales[..., 0])


def _encode_int4(groups: Tensor) -> Fields:
    """Search for each group's least squared error: from several ranges, round to the nearest codes
    and fit a line through them, in turns. Candidates are judged as they would be stored."""
    low = groups.amin(dim=2, keepdim=True).clamp(max=0)
    high = groups.amax(dim=2, keepdim=True).clamp(min=0)
    mean = groups.mean(dim=2, keepdim=True)
    least = torch.full_like(mean, torch.inf)
    best_scales, best_zeros = torch.full_like(mean, torch.nan), torch.zeros_like(mean)
    for stretch in _STRETCHES:
        scales = _storable_scale((high - low) * (stretch / 15))
        zeros = _storable_zero(7.5 - (high + low) / 2 / scales)
        for refit in range(_REFITS + 1):
            codes = _nearest_codes(groups, scales, zeros)
            error = (codes - zeros).mul_(scales).sub_(groups).square_().sum(dim=2, keepdim=True)
            better = error < least
            least = torch.where(better, error, least)
            best_scales = torch.where(better, scales, best_scales)
            best_zeros = torch.where(better, zeros, best_zeros)
            if refit < _REFITS:
                centre = codes.mean(dim=2, keepdim=True)
                codes -= centre
                spread = codes.square().sum(dim=2, keepdim=True)
                slope = (codes * groups).sum(dim=2, keepdim=True) / spread
                scales = _storable_scale(torch.where(spread > 0, slope, scales))
                zeros = _storable_zero(centre - mean / scales)
    codes = _nearest_codes(groups, best_scales, best_zeros)
    return _fields(codes, best_scales[..., 0], (best_zeros[..., 0] * 16).to(torch.uint8))


def _fields(codes: Tensor, scales: Tensor, sixteenths: Tensor | None = None) -> Fields:
    return Fields(codes.flatten(1).to(torch.uint8), scales.half().view(torch.int16), sixteenths)


def _nearest_codes(groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, 15)


def _storable_scale(scales: Tensor) -> Tensor:
    return scales.clamp(min=2.0**-24).half().float()  # float16's smallest, so never 0


def _storable_zero(zeros: Tensor) -> Tensor:
    return zeros.mul(16).round_().clamp_(0, 255).div_(16)
