"""Attention over a paged KV cache, and the recurrent layers whose states share its pages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

    from engine.plugin.buckets import Bucket
    from engine.plugin.config import DType
    from engine.plugin.plan import Limits

Array = TypeVar("Array")


AttentionKind = Literal[
    "standard", "encoder", "mla", "indexer", "compressor", "conv", "ssm", "delta"
]
"""How a layer mixes tokens: see `AttentionSpec`."""


@dataclass(frozen=True)
class AttentionSpec:
    """A group of layers that mix tokens alike. Its kind says which methods they call:

    - standard: `write`, `forward`. Causal attention.
    - encoder: the same, but a query sees its whole sequence, all of which is in the step.
    - mla: as standard, with one KV head. Only keys are stored: a value is a key's first
      `value_size` elements.
    - indexer: `write` (keys only, one head), `select`.
    - compressor: `compress`. Its `window` is a group of tokens for each of its heads.
    - conv: `convolve`, with one head of `head_size` channels.
    - ssm: `scan`. `num_kv_heads` counts the groups of heads that share B and C.
    - delta: `delta_rule`. `num_kv_heads` counts the groups of heads that share queries and keys.

    The last three are recurrent: a block holds one float32 state, which follows the latest token
    computed in that block. A step starts from the block of the position before its first (from
    zeros at position 0), and stores a state in each block that it reaches, unless the table has -1
    there. Neighbouring entries may be the same block.
    """

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    dtype: DType
    """The model's dtype. Queries, keys and values arrive in the device's `Ops.dtype`."""
    kv_dtype: DType | Literal["fp8"]
    _: KW_ONLY
    block_size: int | None = None
    """The block size that the user or the other layers insist on, if any."""
    kind: AttentionKind = "standard"
    """Which of a device's priority lists applies."""
    window: int | None = None
    """A query sees this many positions, its own being the last. Blocks before the first that the
    step can see may belong to others by now. In an encoder it sees as far ahead as behind."""
    chunk: int | None = None
    """A query sees only positions with its own `position // chunk`. Earlier blocks go likewise."""
    soft_cap: float | None = None
    """A scaled score s becomes soft_cap * tanh(s / soft_cap)."""
    sinks: bool = False
    """Its layers pass `sinks` to `forward`."""
    lookahead: bool = False
    """Some queries also see later tokens of the step: see `BatchArrays.lookahead`."""
    bias_reach: int | None = None
    """For an encoder whose layers call `forward_with_bias`: the distance from which on all keys on
    one side of a query have the same bias."""
    value_size: int | None = None
    """For mla."""
    top_k: int | None = None
    """How many keys an indexer selects. With it, other layers pass `selected` to `forward`."""
    selected_group: int = 1
    """For standard layers with `top_k`: what is selected is the numbers of groups of this many
    tokens, as many as there are. A query also sees its own group, unless it completes that."""
    compression: int = 1
    """For mla and indexer: a group of this many tokens has one key, the one that `write` is given
    for its last. A query sees the groups that end at or before it, and what is selected is their
    numbers. A block is whole groups, and no table entry is -1."""
    state_size: int | None = None
    """conv: the earlier inputs that it keeps. ssm, delta: the state for each element of a head."""
    partial: bool = False
    """Other layers or workers hold some of the keys. Table entries and slots are -1 for another
    worker's blocks. A result is float32 and one element wider: last comes the log of the sum of the
    exponentials of the scores that it covers. A query that sees no key gives zeros, and minus
    infinity there."""
    shared_pages: bool = False
    """Core calls `share`, not `allocate`."""
    block_copies: bool = False
    """Core calls `read_blocks` and `write_blocks`."""

    @property
    def recurrent(self) -> bool:
        return self.kind in ("conv", "ssm", "delta")

    @property
    def state_shape(self) -> tuple[int, ...]:
        """What one layer stores: for each sequence if it is recurrent, and else for each token."""
        if self.recurrent:
            return self.num_heads, self.head_size, self.state_size or 0
        return 1 if self.kind in ("mla", "indexer") else 2, self.num_kv_heads, self.head_size

    @property
    def features(self) -> frozenset[str]:
        """What a backend must list in order to be asked: the kind, unless it is "standard"; the
        name of each of `window`, `chunk`, `soft_cap`, `sinks`, `lookahead`, `partial`,
        `shared_pages` and `block_copies` that is set; "gqa" if standard or encoder layers have
        fewer KV heads than heads; "fp8_kv"; "sparse" for mla with `top_k`; "encoder_window";
        "sparse_groups" for standard layers with `top_k`; "distance_bias" with `bias_reach`;
        and "compression" if that is above 1."""
        needs = {
            self.kind: self.kind != "standard",
            "gqa": self.kind in ("standard", "encoder") and self.num_heads != self.num_kv_heads,
            "fp8_kv": self.kv_dtype == "fp8",
            "window": self.window,
            "encoder_window": self.kind == "encoder" and self.window,
            "distance_bias": self.bias_reach,
            "chunk": self.chunk,
            "soft_cap": self.soft_cap,
            "sinks": self.sinks,
            "lookahead": self.lookahead,
            "sparse": self.kind == "mla" and self.top_k,
            "sparse_groups": self.kind == "standard" and self.top_k,
            "compression": self.compression > 1,
            "partial": self.partial,
            "shared_pages": self.shared_pages,
            "block_copies": self.block_copies,
        }
        return frozenset(name for name, needed in needs.items() if needed)


@dataclass(frozen=True)
class BatchArrays(Generic[Array]):
    """Where a step's tokens are. All int32, sized for the bucket; live entries come first."""

    counts: Array  # [3]: live tokens, sequences and logit rows
    query_starts: Array  # [seqs + 1]; padding repeats the live token count
    seq_lens: Array  # [seqs], this step's tokens included; padding is 0
    slots: Array  # [tokens]: block * block_size + offset; padding is -1 and must not be written
    block_tables: Array  # [seqs, blocks], rows strided; past a length, any valid block
    lookahead: Array | None = None  # [tokens]: how many later tokens each sees, if the spec says so


@dataclass(frozen=True)
class Batch:
    """A step's layout, on the device and on the host.

    For a captured bucket this is the same object every step, and only the contents change.
    """

    bucket: Bucket
    device: BatchArrays[Tensor]
    host: BatchArrays[ndarray]
    limits: Limits | None = None
    """The largest step that these buffers will hold: size workspaces by it. Core always sets it.
    It changes only at start-up, before any capture."""


class Attention(ABC):
    """The KV cache of one group of layers, and the kernels that use it.

    It owns the block size and the layout inside a block. A block may hold anything, NaN included,
    until it is written, and results must not depend on slots past a sequence's length. Nor may they
    depend on the padding rows of the inputs, which may hold NaN too. A replay may also leave those
    rows out, as the CPU's does: the inputs then have fewer rows than `batch.device.slots`, or none.
    """

    spec: AttentionSpec
    """What `AttentionBackend.create` was given. Set it, `block_size` and `block_bytes` at once."""

    block_size: int
    """Tokens in a block."""

    block_bytes: int
    """The bytes of one block, over all of the group's layers."""

    pieces: int = 1
    """Into how many equal tensors `allocate` can divide the cache, where the device has a
    `largest_allocation`. Core asks for no more blocks than fit in those."""

    capturable: bool = False
    """True if a device graph captured for a decode bucket stays right when the lengths change:
    its kernels read them from `batch.device`, or from buffers that `prepare` refills."""

    capturable_mixed: bool = False
    """True if that holds for every bucket, not only for those of one token a sequence."""

    in_order: bool = False
    """For the recurrent kinds: True if a sequence may start from a state that an earlier one stores
    in the same step. Speculation needs that."""

    batch: Batch
    """The current step."""

    memory: Tensor
    """uint8 [blocks, block_bytes] with strided rows, once `share` has been called."""

    @abstractmethod
    def allocate(self, num_blocks: int) -> None:
        """Make room for `num_blocks` blocks, dropping any earlier cache. Precedes any capture.

        A device that measures its memory first runs its largest step on a cache of one block,
        which every table entry names. The results are thrown away, but it must not fail.
        """

    def share(self, memory: Tensor) -> None:
        """In place of `allocate`: keep block i in row i of `memory`, which other groups use too.

        Rows are aligned to 256 bytes. A block's layout must depend on the spec alone.
        """
        self.memory = memory

    def read_blocks(self, blocks: ndarray) -> Tensor:
        """A copy of these blocks on the host: uint8 [blocks, block_bytes]. Default: `memory`."""
        return self.memory[blocks].cpu()

    def write_blocks(self, blocks: ndarray, data: Tensor) -> None:
        """Put back what `read_blocks` gave."""
        self.memory[blocks] = data.to(self.memory.device)

    def prepare(self, batch: Batch) -> None:
        """Called before every step and every capture, outside the graph: build metadata here."""
        self.batch = batch

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store keys and values, [tokens, kv_heads, head_size] with strided rows, at the slots.

        The kinds that store keys only are given them as the values too.
        """
        raise NotImplementedError

    def forward(
        self,
        layer: int,
        queries: Tensor,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Attend. Queries (rows strided) are [tokens, heads, head_size], and so is the result,
        unless the spec has `value_size` or `partial`.

        The last two are passed by name, and only to a backend that lists their features, "sinks"
        and "sparse" or "sparse_groups". Any other may leave them out. `sinks`, float32 [heads], is
        one more score for each head, whose value is zero. `selected` is what an indexer's `select`
        gave: a query sees those positions and no others.
        """
        raise NotImplementedError

    def forward_with_bias(self, layer: int, queries: Tensor, bias: Tensor) -> Tensor:
        """`forward`, with a number added to each scaled score. `bias` is float32
        [heads, 2 * bias_reach + 1], for keys from `bias_reach` before the query to as far after."""
        raise NotImplementedError

    def select(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        """For each token, the `top_k` positions up to its own with the highest scores: int32
        [tokens, top_k], ascending, padded with -1. Among equals the earliest wins.

        A score is the sum over heads of weight * relu(scale * query . key). `weights` are
        [tokens, heads].
        """
        raise NotImplementedError

    def compress(self, layer: int, scores: Tensor, values: Tensor) -> Tensor:
        """Store both, [tokens, heads, head_size], and give [tokens, head_size].

        A group is `window / heads` tokens. For a token that ends one, each element is the mean of
        the window's values, weighted by the softmax of their scores for that element. The window's
        first group gives its head 0, the next its head 1, and so on. Other tokens get zeros.
        """
        raise NotImplementedError

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """Each channel of x, [tokens, channels], convolved along its sequence with float32 `taps`,
        [state_size + 1, channels]. The last tap multiplies the token itself."""
        raise NotImplementedError

    def scan(self, layer: int, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Token by token, each head's state S, [head_size, state_size], becomes
        decay * S + outer(x, b), and gives S @ c. Everything is float32.

        x and the result are [tokens, heads, head_size], `decay` is [tokens, heads], and b and c
        are [tokens, kv_heads, state_size].
        """
        raise NotImplementedError

    def delta_rule(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        strengths: Tensor,
    ) -> Tensor:
        """Token by token, each head's state S, [head_size, state_size], is multiplied by
        exp(log_decay), gains strength * outer(v - S @ k, k), and gives S @ q / sqrt(state_size).
        A query or key x counts as x / sqrt(x . x + 1e-6). It works in float32.

        Queries and keys are [tokens, kv_heads, state_size], and values and the result are [tokens,
        heads, head_size]. `strengths` are [tokens, heads]. `log_decay` is [tokens, heads, 1], or
        [tokens, heads, state_size] with one for each column of S. These two may be float32.
        """
        raise NotImplementedError
