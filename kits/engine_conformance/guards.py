"""Inputs with guard values all round them, which show a read or a write that strays."""

from typing import Literal

import torch
from torch import Tensor

Layout = Literal["contiguous", "strided", "narrowed"]
"""strided: with gaps between rows. narrowed: with a gap after every run of the last axis."""

_MARGIN = 256  # Elements: longer than any vector, and it keeps a contiguous tensor aligned.


class Guarded:
    """A copy of a host tensor on a device, inside a larger buffer of NaN (or 0, for integers)."""

    def __init__(self, source: Tensor, device: torch.device, layout: Layout) -> None:
        gaps = layout != "contiguous" and source.dim() > 1
        width = source.shape[-1] if layout == "narrowed" or not gaps else source[0].numel()
        lead, pitch = (3, width + 8) if gaps else (0, width)
        runs = source.numel() // max(width, 1)

        def inside(buffer: Tensor) -> Tensor:
            rows = buffer[_MARGIN:-_MARGIN].view(runs, pitch)
            return rows[:, lead : lead + width].view(source.shape)

        guard = torch.nan if source.is_floating_point() else 0
        self._before = torch.full((runs * pitch + 2 * _MARGIN,), guard, dtype=source.dtype)
        inside(self._before).copy_(source)
        self._buffer = self._before.to(device, copy=True)
        self.tensor, self._expected = inside(self._buffer), inside(self._before)

    def allow_changes(self) -> None:
        """Take its values as they now are, so that only the guards count."""
        self._expected.copy_(self.tensor)

    def intact(self) -> bool:
        return torch.equal(self._buffer.cpu().view(torch.uint8), self._before.view(torch.uint8))
