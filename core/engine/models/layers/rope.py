"""The table of rotary angles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from engine.models.builder.parts import Constant, Parts

if TYPE_CHECKING:
    from torch import Tensor

ROPE_ROWS = "rope_rows"
"""An input of a model that has a `Parts.rope_switch`: each token's position, plus the context if
its sequence is no longer than the switch."""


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
    """longrope: a length, and each pair's own factor for sequences up to it and beyond it."""
    magnitude: float = 1.0
    """What rotated elements are multiplied by."""
    rotated: int | None = None
    """How many of a head's elements turn. None: all."""
    interleaved: bool = False
    """The checkpoint pairs neighbouring elements."""

    def build(self, parts: Parts, head_size: int) -> Constant:
        rows = partial(self._rows, head_size, parts.context)
        if switch := self._switch(parts.context):
            parts.switch_rope_at(switch)
        return parts.by_position((self, head_size), head_size, rows, extra=switch or 0)

    def index(self, parts: Parts) -> str:
        """The input that holds each token's row of the table."""
        return ROPE_ROWS if self._switch(parts.context) else "positions"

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

    def _switch(self, context: int) -> int | None:
        trained, short, long = self.stretches or (context, (), ())
        return trained if trained < context and short != long else None

    def _rows(self, head_size: int, context: int, rows: Tensor) -> Tensor:
        """[rows, head_size]: cosines, then sines. In float32, as models are trained."""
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
            trained, short, long = self.stretches
            is_long = (rows < context)[:, None] & (context > trained)
            scaled = frequencies / torch.where(is_long, torch.tensor(long), torch.tensor(short))
        angles = (rows % context).float()[:, None] * scaled
        still = torch.zeros(len(rows), (head_size - turned) // 2)
        cos, sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        return torch.cat([cos, still + 1, sin, still], dim=1)
