"""A model that pools: from the states of a text's tokens to its one vector."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.shard import Shard
from engine.models.builder.spec import Model, ModelSpec
from engine.models.checkpoint.stored import Stored
from engine.models.layers.norm import Norm, NormLayer
from engine.plugin import EngineError, Limits

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.checkpoint.reader import ReadTensor
    from engine.plugin import Ops
    from engine.plugin.ops import Unary

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Squash = Literal["normalize", "softmax", "sigmoid"]


@dataclass(frozen=True)
class Verdict:
    """A score that is the logit of the token `yes`, less that of `no`."""

    yes: int
    no: int | None
    vocab_size: int

    def read(self, head: Stored, read: ReadTensor) -> Tensor:
        tokens = [self.yes, -1 if self.no is None else self.no]
        rows = replace(head, rows=tokens).read(read).float()
        return rows[:1] - rows[1:]


@dataclass(frozen=True)
class Dense:
    name: str
    inputs: int
    outputs: int
    activation: Unary | None = None
    bias: bool = True
    file: Path | None = None
    """Where its tensors are, if not with the model's."""
    norm: Norm | None = None
    """After the activation."""
    verdict: Verdict | None = None
    """If its one row is made from the model's head, which `name` then is."""

    def build(self, parts: Parts) -> DenseLayer:
        def tensor(stored: Stored) -> Constant:
            if self.file is None:
                return parts.vector("head", stored)
            return parts.constant("head", partial(_read_apart, self.file, stored))

        weight = Stored(f"{self.name}.weight", (self.outputs, self.inputs))
        if self.verdict:
            rows = replace(weight, shape=(self.verdict.vocab_size, self.inputs))
            parts.names.add(rows.name)
            return DenseLayer(parts.constant("head", partial(self.verdict.read, rows)))
        norm = self.norm.build(parts, self.outputs) if self.norm else None
        return DenseLayer(tensor(weight), tensor(weight.bias()) if self.bias else None, norm)


@dataclass(frozen=True)
class DenseLayer:
    weight: Constant
    bias: Constant | None = None
    norm: NormLayer | None = None


@dataclass(frozen=True)
class Pooling:
    modes: tuple[Mode, ...]
    """Their results are joined."""
    dense: tuple[Dense, ...] = ()
    squash: Squash | None = None
    """The last step, which a request may leave out."""
    labels: tuple[str, ...] = ()
    dimensions: int | None = None
    """How many elements of an embedding to keep, unless a request says."""
    prompts: dict[str, str] = field(default_factory=dict)
    """Texts to put in front of an input, by name."""
    default_prompt: str = ""
    include_prompt: bool = True
    """Whether the tokens of that text are pooled too."""
    lower_case: bool = False
    padding: int | None = None
    """A token that does not count as a text's last."""
    chat_pairs: bool = False
    """A query and a document may go into the chat template, as messages with those roles."""
    pair_prompt: str | None = None
    """Where they go if it has no place for them: at {query} and {document}. There may be an
    {instruction} too."""


@dataclass(frozen=True, kw_only=True)
class PoolingSpec(ModelSpec):
    body: ModelSpec
    causal: bool
    pooling: Pooling

    @property
    def every_token(self) -> bool:
        """Whether a text's states are all computed, and so in one step."""
        return not (self.causal and self.pooling.modes == ("lasttoken",))

    @property
    def size(self) -> int:
        dense, modes = self.pooling.dense, self.pooling.modes
        return dense[-1].outputs if dense else len(modes) * self.hidden_size

    def constrain(self, limits: Limits) -> Limits:
        if not self.every_token:
            return limits
        tokens = max(limits.max_tokens, limits.max_model_len)
        return replace(limits, max_tokens=tokens, whole_prompts=True)

    def build(self, parts: Parts) -> Model:
        if not self.causal and parts.shard != Shard():
            raise EngineError(
                "An encoder is not shared out among workers. Use --data-parallel-size in place of "
                "the other parallel sizes."
            )
        parts.outputs = ("hidden",) if self.every_token else ("last_hidden",)
        body = self.body.build(parts)
        parts.local = parts.shard.last
        dense = tuple(layer.build(parts) for layer in self.pooling.dense)
        parts.local = True
        return PoolingModel(self, body, dense)


@dataclass(frozen=True)
class PoolingModel:
    spec: PoolingSpec
    body: Model
    dense: tuple[DenseLayer, ...]

    def __call__(self, ops: Ops, **inputs: Tensor) -> Any:
        return self.body(ops, **inputs)


def _read_apart(file: Path, stored: Stored, _: ReadTensor) -> Tensor:
    from engine.models.checkpoint.reader import Reader
    from engine.models.checkpoint.safetensors_files import read_sources

    if not file.exists():
        raise EngineError(
            f"{file} is missing. If the model has a .bin file in its place, load it with a recent "
            "sentence-transformers, `save` it to a folder, and give that folder."
        )
    return stored.read(Reader(read_sources([file]), file.parent)).float()
