"""The table of rotary angles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from engine.models.parts import Constant, Parts

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Frequencies are divided by `factor`."""

    theta: float
    factor: float = 1.0
    blend: tuple[float, float] | None = None
    """Wavelengths, in tokens, between which `factor` fades in. None: it applies to all."""
    ramp: tuple[float, float] | None = None
    """YaRN: the pairs between which it fades in."""
    stretches: tuple[int, tuple[float, ...], tuple[float, ...]] | None = None
    """longrope: a length, and each pair's own factor for contexts up to it and beyond it."""
    magnitude: float = 1.0
    """What rotated elements are multiplied by."""
    rotated: int | None = None
    """How many of a head's elements turn. None: all."""
    interleaved: bool = False
    """The checkpoint pairs neighbouring elements."""

    def build(self, parts: Parts, head_size: int) -> Constant:
        rows = partial(self._rows, head_size, parts.context)
        return parts.by_position((self, head_size), head_size, rows)

    def order(self, head_size: int) -> Sequence[int]:
        """A head's elements in the order that `Ops.rope` pairs them. Queries and keys are both
        loaded in it, which leaves their products as they were."""
        turned = self.rotated or head_size
        if self.interleaved:
            firsts, seconds = range(0, turned, 2), range(1, turned, 2)
        else:
            firsts, seconds = range(turned // 2), range(turned // 2, turned)
        middle = (turned + head_size) // 2
        return [*firsts, *range(turned, middle), *seconds, *range(middle, head_size)]

    def _rows(self, head_size: int, context: int, positions: Tensor) -> Tensor:
        """[positions, head_size]: cosines, then sines. In float32, as models are trained."""
        import torch

        turned = self.rotated or head_size
        frequencies = 1.0 / self.theta ** (torch.arange(0, turned, 2).float() / turned)
        scaled = frequencies / self.factor
        if self.blend:
            fast, slow = (2 * math.pi / wavelength for wavelength in self.blend)
            scaled = scaled.lerp(frequencies, ((frequencies - slow) / (fast - slow)).clamp(0, 1))
        if self.ramp:
            first, last = self.ramp
            faded = (torch.arange(turned // 2) - first) / (last - first or 1e-3)
            scaled = frequencies.lerp(scaled, faded.clamp(0, 1))
        if self.stretches:
            # By the context served, not a request's length: cached keys could not be turned again.
            trained, short, long = self.stretches
            scaled = frequencies / torch.tensor(long if context > trained else short)
        angles = torch.outer(positions.float(), scaled)
        still = torch.zeros(len(positions), (head_size - turned) // 2)
        cos, sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        return torch.cat([cos, still + 1, sin, still], dim=1)
