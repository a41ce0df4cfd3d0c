"""A checkpoint's tensors under the names that a model has for them. Imports no torch."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

from engine.models.checkpoint.checkpoint import FLOAT_TYPES, Checkpoint
from engine.models.formats.source import Coding, Source, damaged, floats


@dataclass(frozen=True)
class NamedTensors:
    checkpoint: Checkpoint
    # As in `ModelSpec`.
    renames: tuple[tuple[str, str], ...] = ()
    tied: tuple[str, str] | None = None
    ignored: tuple[str, ...] = ()

    def rename(self, stored: str) -> str:
        for pattern, replacement in self.renames:
            stored = re.sub(pattern, replacement, stored)
        return stored

    def sources(self) -> AbstractContextManager[dict[str, Source]]:
        """Open the weights."""
        return self.checkpoint.sources(self.rename)

    @cached_property
    def head_differs(self) -> bool:
        """Whether it stores two matrices where its config has one. False before a download."""
        if not (self.tied and self.checkpoint.stored()):
            return False
        with self.sources() as sources:
            if any(name not in sources for name in self.tied):
                return False
            try:
                embedding, head = (floats(sources[name].read()) for name in self.tied)
            except (TypeError, ValueError, RuntimeError) as error:  # Pieces that do not fit.
                raise damaged(self.checkpoint.folder, error) from error
        if embedding.dtype != head.dtype:
            embedding, head = embedding.float(), head.float()
        return not embedding.equal(head)

    def kv_scales(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that may be scales for an fp8 KV cache, by name."""
        scheme = self.checkpoint.scheme
        stored = self.checkpoint.stored() if scheme and scheme.kv_scales else {}
        scales = {name: shape for name, (_, shape) in stored.items() if name.endswith("_scale")}
        return {self.rename(name): shape for name, shape in scales.items()}

    def integer_bits(self, name: str, in_layer: bool) -> int | None:
        """4 or 8, if this matrix is expected to be kept as such integers."""
        bits = self.checkpoint.integer_bits(name, in_layer)
        return bits if bits and name not in self._left_as_floats else None

    def coding(self, name: str, in_layer: bool) -> Coding | None:
        """How a matrix is stored. Without the weights, what the config leads one to expect."""
        if self._codings is None:
            return self.checkpoint.coding(name, in_layer)
        return self._codings.get(name)

    @cached_property
    def _codings(self) -> dict[str, Coding | None] | None:
        if not (self.checkpoint.scheme and self.checkpoint.stored()):
            return None
        with self.sources() as sources:
            return {name: source.coding for name, source in sources.items()}

    @cached_property
    def _left_as_floats(self) -> set[str]:
        """The tensors that a quantiser passed over, as far as the files are on disk."""
        stored = self.checkpoint.stored()
        return {self.rename(name) for name, (kind, _) in stored.items() if kind in FLOAT_TYPES}
