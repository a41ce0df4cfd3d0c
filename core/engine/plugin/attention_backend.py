"""A way to compute attention, which says what it can do before any kernel is loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.plugin.attention import Attention, AttentionSpec
    from engine.plugin.config import DType
    from engine.plugin.device import Device


class AttentionBackend(ABC):
    """A way to compute attention. Making one is cheap: import torch and kernels in the methods."""

    name: str
    """What priority lists and `--attention-backend` call it."""

    features: frozenset[str] = frozenset()
    """Core refuses the backend for a spec that needs any feature not listed here."""

    dtypes: tuple[DType, ...] = ("float32", "bfloat16", "float16")
    """Core refuses the backend for any other dtype."""

    head_sizes: range | tuple[int, ...] | None = None
    """Core refuses the backend for any other head size. None: all of them."""

    batch_invariant: bool = False
    """True if, on a device that is `batch_invariant`, a token gets the same bits in any step."""

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        """Any further reason why it cannot serve this spec on this device, or None."""
        return None

    def timing_key(self, spec: AttentionSpec, device: Device) -> str | None:
        """For a spec that it accepts, the versions of the libraries that its speed depends on.
        None, the default: it is never timed against others, and is taken only in its turn."""
        return None

    def compiles_slowly(self) -> bool:
        """True if its first run may take minutes. It is then not timed against a backend that is
        ahead of it on the device's list and works."""
        return False

    @abstractmethod
    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        """Build the attention for a spec that was not refused. It has no cache yet."""
