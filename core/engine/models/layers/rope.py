"""Rotary position embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.rows import Rows
from engine.models.layers.projection import as_range

if TYPE_CHECKING:
    from torch import Tensor

ROPE_ROWS = "rope_rows"
"""The input that holds each token's row of the table, where that is not its position. With a
`Parts.rope_switch` it is the position, plus the context if the sequence is no longer than the
switch. With three `Parts.position_axes` the table is the step's own, and it counts the tokens."""

AXIS_POSITIONS = ("time_positions", "height_positions", "width_positions")
"""The inputs that hold each token's position on three axes. In text they are equal."""


@dataclass(frozen=True)
class Rope:
    """Frequencies are divided by `factor`."""

    theta: float
    factor: float = 1.0
    llama3: tuple[float, float] | None = None
    """The wavelengths, in tokens, between which `factor` fades in."""
    yarn: tuple[float, float] | None = None
    """The pairs between which `factor` fades in."""
    longrope: tuple[int, tuple[float, ...], tuple[float, ...]] | None = None
    """A length, and each pair's own factor for sequences up to it and beyond it."""
    attention_factor: float = 1.0
    """What rotated elements are multiplied by."""
    rotary_dim: int | None = None
    """How many of a head's elements are rotated. None: all."""
    turning: int | None = None
    """How many pairs turn at all, at the frequencies that they would have if all did."""
    interleaved: bool = False
    """The checkpoint pairs neighbouring elements."""
    axes: tuple[int, ...] | None = None
    """For each pair, which of `AXIS_POSITIONS` rotates it. None: positions have one axis."""

    def build(self, parts: Parts, head_size: int) -> RopeTable:
        if switch := self._switch(parts.context):
            parts.switch_rope_at(switch)
        rows = partial(self._rows, head_size, parts.context)
        table = parts.by_position((self, head_size), head_size, rows, extra=switch or 0)
        if self.axes is None:
            return RopeTable(table, ROPE_ROWS if switch else "positions")
        parts.position_axes = len(AXIS_POSITIONS)
        masks = parts.shared((self.axes, head_size), lambda: self._masks(parts, head_size))
        return RopeTable(table, ROPE_ROWS, masks)

    def order(self, head_size: int) -> Sequence[int]:
        """A head's elements in the order that `Ops.rope` pairs them. Queries and keys are both
        loaded in it, which leaves their products as they were."""
        dim = self.rotary_dim or head_size
        if self.interleaved:
            firsts, seconds = range(0, dim, 2), range(1, dim, 2)
        else:
            firsts, seconds = range(dim // 2), range(dim // 2, dim)
        middle = (dim + head_size) // 2
        return as_range([*firsts, *range(dim, middle), *seconds, *range(middle, head_size)])

    def _switch(self, context: int) -> int | None:
        trained, short, long = self.longrope or (context, (), ())
        return trained if trained < context and short != long else None

    def _rows(self, head_size: int, context: int, rows: Tensor) -> Tensor:
        """[rows, head_size]: cosines, then sines. In float32, as models are trained."""
        import torch

        dim = self.rotary_dim or head_size
        frequencies = 1.0 / self.theta ** (torch.arange(0, dim, 2).float() / dim)
        scaled = frequencies / self.factor
        if self.llama3:
            fast, slow = (2 * math.pi / wavelength for wavelength in self.llama3)
            scaled = scaled.lerp(frequencies, ((frequencies - slow) / (fast - slow)).clamp(0, 1))
        if self.yarn:
            first, last = self.yarn
            faded = (torch.arange(dim // 2) - first) / (last - first or 1e-3)
            scaled = frequencies.lerp(scaled, faded.clamp(0, 1))
        if self.longrope:
            trained, short, long = self.longrope
            is_long = (rows < context)[:, None] & (context > trained)
            scaled = frequencies / torch.where(is_long, torch.tensor(long), torch.tensor(short))
        if self.turning is not None:
            scaled[self.turning :] = 0
        angles = (rows % context).float()[:, None] * scaled
        unrotated = torch.zeros(len(rows), (head_size - dim) // 2)
        cos, sin = angles.cos() * self.attention_factor, angles.sin() * self.attention_factor
        return torch.cat([cos, unrotated + 1, sin, unrotated], dim=1)

    def _masks(self, parts: Parts, head_size: int) -> tuple[Constant, ...]:
        """For each axis, 1 in the columns of the table that it supplies."""
        import torch

        axes = list(self.axes or ())
        columns = torch.tensor(axes + [0] * (head_size // 2 - len(axes))).repeat(2)

        def mask(axis: int) -> Constant:
            return parts.constant("positions", lambda _: (columns == axis).float(), wide=True)

        return tuple(map(mask, range(len(AXIS_POSITIONS))))


@dataclass(frozen=True)
class RopeTable:
    table: Constant
    index: str
    """The input that holds each token's row."""
    masks: tuple[Constant, ...] = ()
    """One for each axis, if there are several."""

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The arguments `positions` and `table` of the ops that rotate."""
        if not self.masks:
            return rows[self.index], self.table.value
        whole = rows.whole
        return rows[self.index], whole.once((self.table, self.masks), lambda: self._blend(whole))

    def _blend(self, rows: Rows) -> Tensor:
        """[tokens, head_size], with each pair's angle taken from its own axis."""
        ops = rows.ops
        shares = [
            ops.binary("mul", ops.take_rows(self.table.value, rows[name]), mask.value)
            for name, mask in zip(AXIS_POSITIONS, self.masks, strict=True)
        ]
        return reduce(partial(ops.binary, "add"), shares)
