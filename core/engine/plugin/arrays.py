"""Results that stay in memory which torch cannot see."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class DeviceArray(ABC):
    """What a replay or a sampling op may return in place of a tensor.

    Core gives it only to the sampling ops, to `take_rows` and to `Device.fetch`, so logits and
    tokens need never visit the host. Pooling, images and pipeline stages call `cpu`.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def __getitem__(self, rows: slice) -> DeviceArray:
        """Its first `rows.stop` rows. No other index is used."""

    @abstractmethod
    def cpu(self) -> Tensor:
        """Wait for it, and copy it to the host."""


def as_tensor(x: Tensor | DeviceArray) -> Tensor:
    """A tensor as it is, and a `DeviceArray` copied to the host."""
    return x.cpu() if isinstance(x, DeviceArray) else x
