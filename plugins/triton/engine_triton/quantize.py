"""Weights in 8 or 4 bits, in groups of 32 inputs.

A weight is scale * (code - zero). Each group has a float16 scale. int8 is symmetric, with a zero
of 128; an int4 group has a zero of its own, a byte that counts sixteenths of a code.

A group's unsigned codes are dealt out over its int32 words like cards, lowest bits first. So one
shift of all its words gives the codes of consecutive inputs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Quantization, Quantized, Weight

GROUP = 32
_SLAB = 1 << 24  # Weights quantised at a time, which bounds the working memory.
_STRETCHES = (1.0, 0.96, 0.92, 0.88, 0.84)  # Of a group's range: where the int4 search starts.
_REFITS = 2


@dataclass(frozen=True, eq=False)
class QuantizedWeight(Weight):
    """`tensors` are the words, [outputs, groups, words in a group], then the scales and, for int4,
    the zeros, each [outputs, groups]. The last group is padded with zero weights."""

    @property
    def bits(self) -> int:
        """The width of a code."""
        return 8 if self.format == "int8" else 4

    @property
    def layout(self) -> int:
        """What a kernel must know to read it: one constant."""
        return self.bits

    def unpack(self) -> Tensor:
        words, scales = self.tensors[:2]
        shifted = words[:, :, None].bitwise_right_shift(_shifts(self.bits, words.device))
        codes = shifted.flatten(2) & (1 << self.bits) - 1
        zeros = self.tensors[2][..., None] / 16 if self.format == "int4" else 128
        return ((codes.float() - zeros) * scales[..., None]).flatten(1)[:, : self.shape[1]]


def quantize(matrix: Tensor, format: Quantization, device: torch.device) -> QuantizedWeight:
    """Quantise a matrix, [outputs, inputs], on `device`."""
    outputs, inputs = matrix.shape
    encode = _encode_int8 if format == "int8" else _encode_int4
    slabs = []
    for rows in matrix.split(max(1, _SLAB // inputs)):
        padded = functional.pad(rows.to(device).float(), (0, -inputs % GROUP))
        slabs.append(encode(padded.contiguous().unflatten(1, (-1, GROUP))))
    tensors = tuple(torch.cat(parts) for parts in zip(*slabs, strict=True))
    return QuantizedWeight((outputs, inputs), format, tensors)


def repack(matrix: Quantized, device: torch.device) -> QuantizedWeight | None:
    """A checkpoint's integers in our layout, or None if that would change any weight."""
    scales, zeros = matrix.scales.half(), matrix.zeros
    groups = matrix.values.reshape(*scales.shape, GROUP)
    if matrix.bits == 4:
        sixteenths = zeros.mul(16).clamp_(0, 255).to(torch.uint8)
        shifts, rest, exact = torch.zeros_like(zeros), [sixteenths], sixteenths / 16 == zeros
    else:  # Another zero will do where the group's codes have room to move with it.
        shifts, rest = 128 - zeros, []
        room = (groups.amin(dim=2) + shifts >= 0) & (groups.amax(dim=2) + shifts <= 255)
        exact = room & (shifts == shifts.round())
    if not (exact & (scales == matrix.scales)).all():
        return None
    rows = max(1, _SLAB // matrix.values.shape[1])
    words = [
        _deal(codes.to(device) + shift.to(device)[..., None], matrix.bits)
        for codes, shift in zip(groups.split(rows), shifts.split(rows), strict=True)
    ]
    tensors = tuple(each.to(device).contiguous() for each in (torch.cat(words), scales, *rest))
    outputs, inputs = matrix.values.shape
    return QuantizedWeight((outputs, inputs), "int4" if matrix.bits == 4 else "int8", tensors)


def _encode_int8(groups: Tensor) -> tuple[Tensor, ...]:
    scales = _storable_scale(groups.abs().amax(dim=2, keepdim=True) / 127)
    codes = (groups / scales).round_().clamp_(-128, 127).add_(128)
    return _deal(codes, 8), scales[..., 0].half()


def _encode_int4(groups: Tensor) -> tuple[Tensor, ...]:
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
    words = _deal(_nearest_codes(groups, best_scales, best_zeros), 4)
    return words, best_scales[..., 0].half(), (best_zeros[..., 0] * 16).to(torch.uint8)


def _deal(codes: Tensor, bits: int) -> Tensor:
    rounds: Tensor = codes.int().unflatten(2, (32 // bits, -1))
    return rounds.bitwise_left_shift(_shifts(bits, codes.device)).sum(dim=2, dtype=torch.int32)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 32, bits, dtype=torch.int32, device=device)[:, None]


def _nearest_codes(groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, 15)


def _storable_scale(scales: Tensor) -> Tensor:
    return scales.clamp(min=2.0**-24).half().float()  # float16's smallest, so never 0


def _storable_zero(zeros: Tensor) -> Tensor:
    return zeros.mul(16).round_().clamp_(0, 255).div_(16)
