"""What a model is made of. Building one only lists its weights and caches; both come later."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from engine.models.builder.shard import Shard
from engine.models.builder.slot import Slot
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored, read_floats
from engine.plugin import AttentionKind, AttentionSpec, DType, EngineError, Weight

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.builder.rows import Rows
    from engine.models.checkpoint.reader import ReadTensor
    from engine.plugin import Communicator

T = TypeVar("T")

Output = Literal["logits", "hidden", "last_hidden", "residual"]
"""
- logits: float32 [logit rows, vocabulary].
- hidden: [tokens, hidden], after the final norm.
- last_hidden: the same at the logit rows alone, which spares the other rows the last MLP.
- residual: [tokens, hidden], the stream that a pipeline stage hands to the next.
"""

Tier = Literal["native", "traced", "python"]
"""
- native: a family of engine's own.
- traced: transformers' code, turned into ops.
- python: transformers' code as it is. It alone cannot be recorded.
"""

_TABLE_ROWS = 1 << 14  # made at a time, since making them takes several times their own memory


def describe_tier(tier: Tier, untraced: str | None) -> str:
    if tier == "python":
        return f"transformers', run from Python, which is slower: {untraced}"
    return "engine's own" if tier == "native" else "transformers', traced into engine's ops"


@dataclass(eq=False)
class Matrix(Slot[Weight]):
    role: str
    """Its job in a word, such as "qkv", "down", "embedding" or "head"."""
    layer: int | None
    pieces: Sequence[Stored]
    used: float = 1.0
    """The part of it that one token is multiplied by."""
    quantize: bool = True
    wide: bool = False
    """Keep it in float32, whatever the model's dtype."""
    linear: bool = False
    """It is only ever given to `Ops.linear`."""

    @property
    def shape(self) -> tuple[int, int]:
        return sum(piece.result_shape[0] for piece in self.pieces), self.pieces[0].result_shape[1]


@dataclass(eq=False)
class Constant(Slot["Tensor"]):
    role: str
    layer: int | None
    make: Callable[[ReadTensor], Tensor]
    wide: bool
    """Keep the dtype that `make` gives, not the activations'."""
    position_bytes: int = 0
    """What it takes for each position of the context, if it grows with that."""
    size: int = 0
    """How many values it has, if it may be a large part of the weights."""


@dataclass(eq=False)
class Linear:
    matrix: Matrix
    bias: Constant | None = None
    peers: Slot[Communicator] | None = None
    """Those whose results are summed with this one."""
    adapt: Callable[[Rows, Tensor, Tensor], Tensor] | None = None
    """Takes the input and the result, and returns a changed result."""

    def __call__(self, rows: Rows, x: Tensor) -> Tensor:
        result = rows.ops.linear(x, self.matrix.value, self.bias.value if self.bias else None)
        if self.adapt:
            result = self.adapt(rows, x, result)
        return rows.ops.all_reduce(result, self.peers.value) if self.peers else result


@dataclass(eq=False)
class Parts:
    """Every layer is built on every worker, but only what is `local` is listed to be loaded."""

    dtype: DType
    context: int
    """The longest sequence that will be run."""
    shard: Shard = field(default_factory=Shard)
    wide_activations: bool = False
    """The device's activations are float32, whatever `dtype` is."""
    kv_scales: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the stored tensors that may scale the KV cache, if that is fp8."""
    stored: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    """The shapes of the checkpoint's tensors, once they are on disk."""
    outputs: tuple[Output, ...] = ("logits",)
    """What a step is to give. Building changes it, if the model pools or is an earlier stage."""
    lender: Parts | None = None
    """The model whose embedding, head and tables of positions this one uses."""

    layer: int | None = None
    """The layer being built."""
    local: bool = True
    """Whether this worker holds it."""

    matrices: list[Matrix] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    linears: list[Linear] = field(default_factory=list)
    """Those that an adapter may change."""
    caches: list[LayerCache] = field(default_factory=list)
    """Those of other workers too."""
    names: set[str] = field(default_factory=set)
    """The stored tensors that any worker reads."""
    inputs: set[str] = field(default_factory=set)
    """The arrays of `StepPlan.token_inputs` that the model takes."""
    position_axes: int = 1
    """With 3, the model also takes `AXIS_POSITIONS` and `ROPE_ROWS`."""
    streams: int = 1
    """How many residual streams lie side by side in what a pipeline stage hands on."""
    rope_switch: int | None = None
    """As in `Capacity`. With one, the model also takes `ROPE_ROWS`."""
    tier: Tier = "native"
    untraced: str | None = None
    """Why its tier is python."""
    tensor_peers: Slot[Communicator] = field(default_factory=Slot)
    context_peers: Slot[Communicator] = field(default_factory=Slot)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def borrower(self, lender: Parts | None = None) -> Parts:
        """Empty parts for another model on this worker, from the same checkpoint."""
        settings = self.dtype, self.context, self.shard, self.wide_activations, self.kv_scales
        return Parts(*settings, self.stored, lender=lender)

    def matrix(self, role: str, *pieces: Stored, used: float = 1, quantize: bool = True) -> Matrix:
        """A packed matrix, of the pieces one below the other."""
        matrix = Matrix(role, self.layer, pieces, used, quantize)
        self.names.update(piece.name for piece in pieces)
        if self.local:
            self.matrices.append(matrix)
        return matrix

    def vector(self, role: str, *pieces: Stored, wide: bool = False) -> Constant:
        """A plain tensor, of the pieces one below the other: float32 if `wide`."""
        self.names.update(piece.name for piece in pieces)
        return self.constant(role, partial(read_floats, pieces), wide=wide)

    def constant(
        self, role: str, make: Callable[[ReadTensor], Tensor], wide: bool = False
    ) -> Constant:
        """A tensor that `make` computes on the host. It keeps its dtype if `wide`."""
        constant = Constant(role, self.layer, make, wide)
        if self.local:
            self.constants.append(constant)
        return constant

    def switch_rope_at(self, length: int) -> None:
        if self.rope_switch not in (None, length):
            raise EngineError(
                f"The model's layers change their RoPE at {self.rope_switch:,} and at {length:,} "
                f"tokens. Use --max-model-len {max(self.rope_switch, length)}."
            )
        self.rope_switch = length

    def by_position(
        self, key: Hashable, width: int, make: Callable[[Tensor], Tensor], extra: int = 0
    ) -> Constant:
        """A shared float32 table, [context + extra, width]. `make` gives some of its rows."""
        context = self.context + extra  # Were `fill` to hold self, the weights would be in a cycle.

        def fill(_: ReadTensor) -> Tensor:
            import torch

            table = torch.empty(context, width)
            for positions in torch.arange(context).split(_TABLE_ROWS):
                table[positions] = make(positions)
            return table

        owner = self.lender or self
        table = owner.shared(key, lambda: owner.constant("positions", fill, wide=True))
        table.position_bytes = 4 * width
        return table

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """One thing for all the layers that ask for it by this key."""
        if (key, self.local) not in self._shared:
            self._shared[key, self.local] = make()
        result: T = self._shared[key, self.local]
        return result

    def linear(
        self, role: str, *pieces: Stored, bias: bool = False, row_parallel: bool = False
    ) -> Linear:
        """If `row_parallel`, the pieces are this worker's inputs, and all results are added."""
        peers = self.tensor_peers if row_parallel and self.shard.tensor.size > 1 else None
        biases = [piece.bias() for piece in pieces] if bias else []
        self.names.update(piece.name for piece in biases)
        added = biases and not (peers and self.shard.tensor.rank)  # By one worker only.
        vector = self.vector(role, *biases) if added else None
        linear = Linear(self.matrix(role, *pieces), vector, peers)
        linear.matrix.linear = True
        if self.local:
            self.linears.append(linear)
        return linear

    def kv_cache(
        self, heads: int, kv_heads: int, head_size: int, scale: float, **more: Any
    ) -> LayerCache:
        """Paged state, which grows with each token. `more` are other fields of `AttentionSpec`."""
        spec = AttentionSpec(1, heads, kv_heads, head_size, scale, self.dtype, self.dtype, **more)
        divided = self.shard.context.size > 1 and spec.kind in ("standard", "mla")
        spec = replace(spec, partial=spec.partial or divided)
        return self._add(LayerCache(spec, self.local, self.context_peers))

    def recurrent_state(
        self, kind: AttentionKind, shape: tuple[int, ...], groups: int = 1
    ) -> LayerCache:
        """One float32 state for each sequence. Axes before the last two count as heads."""
        *heads, width, depth = shape
        spec = AttentionSpec(1, math.prod(heads), groups, width, 1.0, self.dtype, self.dtype)
        spec = replace(spec, kind=kind, state_size=depth)
        return self._add(LayerCache(spec, self.local, self.context_peers))

    def shared_kv_cache(self, source: LayerCache) -> LayerCache:
        """For attending to an earlier layer's keys and values."""
        return self._add(replace(source, source=source))

    @property
    def every_row(self) -> bool:
        """Whether an output has a row for each token, so that no row may be dropped early."""
        return "hidden" in self.outputs or "residual" in self.outputs

    def _add(self, cache: LayerCache) -> LayerCache:
        self.caches.append(cache)
        return cache
