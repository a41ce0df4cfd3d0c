"""A checkpoint's tensors under the names that a model has for them. Imports no torch."""

import re
from dataclasses import dataclass
from functools import cached_property

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.formats.source import Source, Storage, damaged

TEXT_RENAMES = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
)
"""From a multimodal checkpoint's names to those of its text model alone."""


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

    def sources(self) -> dict[str, Source]:
        return self.checkpoint.sources(self.rename)

    @cached_property
    def head_differs(self) -> bool:
        """Whether it stores two matrices where its config has one. False before a download."""
        if not (self.tied and all(name in self._on_disk for name in self.tied)):
            return False
        try:
            embedding, head = (self._on_disk[name].tensor() for name in self.tied)
        except (TypeError, ValueError, RuntimeError) as error:  # Pieces that do not fit.
            raise damaged(self.checkpoint.folder, error) from error
        if embedding.dtype != head.dtype:
            embedding, head = embedding.float(), head.float()
        return not embedding.equal(head)

    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        """Those of the tensors that are on disk, by name. None: it is not known until read."""
        return {name: source.shape for name, source in self._on_disk.items()}

    def kv_scales(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that may be scales for an fp8 KV cache, by name."""
        scheme = self.checkpoint.scheme
        stored = self.checkpoint.stored() if scheme and scheme.kv_scales else {}
        scales = {name: each for name, each in stored.items() if name.endswith("_scale")}
        return {self.rename(name): each.shape or () for name, each in scales.items()}

    def storage(self, name: str, in_layer: bool) -> Storage:
        """How a matrix is stored. Without the weights, what the config leads one to expect."""
        if not self._on_disk:
            return self.checkpoint.expected_storage(name, in_layer)
        return self._on_disk[name].storage if name in self._on_disk else Storage()

    def left_in_float32(self, name: str) -> bool:
        """Whether a quantised GGUF file has this matrix as F32, which its dtype would round."""
        source = None if self.checkpoint.scheme else self._on_disk.get(name)
        wide = source is not None and source.dtype == "F32"
        return wide and any(each.labels for each in self._on_disk.values())

    @cached_property
    def _on_disk(self) -> dict[str, Source]:
        return self.sources() if self.checkpoint.stored() else {}
