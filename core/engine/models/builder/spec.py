"""What any kind of model tells the rest of the engine. Imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.tensors import NamedTensors

if TYPE_CHECKING:
    from engine.models.builder.parts import Parts
    from engine.plugin import Limits

Model = Callable[..., Any]
"""Called as `model(ops, token_ids=, positions=, logit_rows=, ...)`, with `Parts.inputs` last. It
returns its `Parts.outputs`: one tensor, or a tuple of several."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    """A model as its config.json describes it."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    context: int
    dtype: str | None
    """The dtype that the checkpoint declares."""
    task: Literal["generate", "embed", "classify"] = "generate"
    tied: tuple[str, str] | None = None
    """The names of the embedding and the head, if they are one matrix. It is read by the first."""
    ignored: tuple[str, ...] = ()
    """Patterns, as `fnmatch` takes them, of stored tensors that the model does without."""
    renames: tuple[tuple[str, str], ...] = ()
    """Arguments of `re.sub`, applied in order, from a stored tensor's name to the model's name for
    it. `tied` and `ignored` use the latter."""
    predictor: ModelSpec | None = None
    """The draft model that its checkpoints may hold, among the tensors that it ignores."""

    def tensors(self, checkpoint: Checkpoint) -> NamedTensors:
        """The checkpoint's, under this model's names for them."""
        return NamedTensors(checkpoint, self.renames, self.tied, self.ignored)

    def shared_fields(self, **changes: Any) -> dict[str, Any]:
        """What the spec of a model that is built around this one takes over from it."""
        return {field.name: getattr(self, field.name) for field in fields(ModelSpec)} | changes

    def constrain(self, limits: Limits) -> Limits:
        """Fit the steps to what the model cannot take in pieces."""
        return limits

    @abstractmethod
    def build(self, parts: Parts) -> Model:
        """Put the model together. It can run once `parts` has its weights and caches."""
