"""What the scheduler and a worker say to each other. Arrays are NumPy's, int32 unless stated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import ndarray

SHORT_ROPE = "short_rope"
"""The token input that is 1 in a sequence that is no longer than `Capacity.rope_switch`."""
POSITION_OFFSETS = ("time_offsets", "height_offsets", "width_offsets")
"""The token inputs that are added to a token's place, where positions have three axes."""


@dataclass(frozen=True)
class Limits:
    """The largest step that a worker takes."""

    max_tokens: int
    max_seqs: int
    max_logit_rows: int
    max_model_len: int
    _: KW_ONLY
    mixed_batches: bool = True
    """If false, a step is either one sequence, or sequences of one new token each."""
    whole_prompts: bool = False
    """If true, every sequence of a step starts at position 0 and ends in that step."""


@dataclass(frozen=True)
class Retention:
    """What the layers behind one block table need of a sequence's past. Default: all of it.

    `AttentionSpec` defines the terms.
    """

    window: int | None = None
    chunk: int | None = None
    recurrent: bool = False


def most_blocks(retention: Retention, length: int, block_size: int) -> int:
    """The blocks that let one sequence reach this length, in steps as short as need be."""
    blocks = -(-length // block_size)
    if retention.recurrent:
        return min(blocks, 2)  # The state to start from may be a cached one.
    span = retention.window or retention.chunk
    return min(blocks, -(-(span - 1) // block_size) + 1) if span else blocks


@dataclass(frozen=True)
class Capacity:
    """What a started worker offers."""

    limits: Limits
    block_size: int
    num_blocks: int
    weight_bytes: int
    block_bytes: int
    steps_in_flight: int
    """How many plans may be submitted before the first one's output is read."""
    notes: Mapping[str, str]
    """What was chosen, by topic ("kernels", "attention", ...), for the start-up log."""
    tables: tuple[Retention, ...] = (Retention(),)
    """One for each of a plan's block tables. All take their blocks from the one pool."""
    host_blocks: int = 0
    """How many blocks the host's tier holds."""
    stages: int = 1
    """Pipeline stages. With more than one, a plan cannot refer to a token of the plan before."""
    rope_switch: int | None = None
    """With longrope, every token of a sequence longer than this is rotated by other frequencies.
    One that grows past it is computed again from its start."""
    kept_edits: int = 0
    """How many entries each list of `KeptEdits` holds. 0: the worker keeps none."""
    batch_invariant: bool = False
    """True if a token's logits are the same bits in any step."""
    disk_cache: bool = False
    """True if `Worker.transfer` reaches a store."""
    guess_states: bool = False
    """Whether it takes `StepPlan.guess_states`."""
    predicts: bool = False
    """Its draft model is the checkpoint's own predictor: see `StepPlan.follows_rows`."""


@dataclass(frozen=True, slots=True)
class Image:
    """One input of the vision encoder, and the tokens of a step that stand for its output."""

    digest: bytes
    pixels: ndarray  # [height, width, 3] uint8
    first_row: int
    """The first row of the encoder's output that the step uses."""
    tokens: ndarray
    """Indices in `StepPlan.token_ids`, for that row and the following ones."""


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Penalties and biases. No (row, token) pair comes twice.

    A logit x becomes (x / penalty if x > 0 else x * penalty) + bias.
    """

    index: ndarray  # [edits, 2]: logit row, token
    values: ndarray  # [edits, 2] float32: penalty, bias


@dataclass(frozen=True, slots=True)
class KeptEdits:
    """`LogitEdits` that stay on the device, so that a plan carries only what has changed.

    A worker keeps `Limits.max_seqs` lists until it sleeps. An entry is a token, a penalty and a
    bias. The changes are written first; none is to an entry that another one changes.
    """

    rows: ndarray  # [rows, 3]: logit row, list, how many of the list's first entries apply
    index: ndarray  # [changes, 3]: list, entry, token
    values: ndarray  # [changes, 2] float32: penalty, bias


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """Token t is allowed in `rows[i]` if bit t % 32 of `bits[i, t // 32]` is set."""

    rows: ndarray  # [masks]
    bits: ndarray  # [masks, ceil(vocabulary / 32)]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One step. A worker keeps nothing about requests but their KV blocks and `KeptEdits`.

    Every layer writes the KV of all the step's tokens before any of them attends, so a sequence
    may read blocks that another one fills in the same step.
    """

    token_ids: ndarray
    """[tokens], sequence after sequence. -1 - i stands for the token that logit row i of the
    previous plan produced, so that a plan can be made before that token is known."""
    query_starts: ndarray
    """[seqs + 1]: where each sequence's tokens begin in `token_ids`."""
    seq_lens: ndarray
    """[seqs]: each sequence's length, this step's tokens included."""
    block_tables: tuple[ndarray, ...]
    """[seqs, blocks] for each of `Capacity.tables`. An entry that is not needed is any valid
    block, except that in a recurrent table -1 marks a state that is not to be stored."""
    logit_rows: ndarray
    """[rows]: the indices in `token_ids` whose next token is wanted. May be empty."""
    sampling: ndarray | None = None
    """[rows, 5] float32: temperature (0: greedy), top-k (0: off), top-p, min-p, and a uniform
    number in [0, 1). None if every row is greedy."""
    targets: ndarray | None = None
    """[rows]: a token to score in place of a sampled one (prompt logprobs), or -1."""
    edits: LogitEdits | None = None
    masks: TokenMasks | None = None
    num_logprobs: int | None = None
    """How many of the likeliest tokens to report for every row. None: no logprobs at all."""
    token_inputs: Mapping[str, ndarray] = field(default_factory=dict)
    """Further arrays, [tokens], for the models that read them. One that is left out is zeros."""
    images: tuple[Image, ...] = ()
    draft: bool = False
    """Run the draft model, whose layers use the same tables."""
    saves: ndarray | None = None
    """[copies, 3]: table, block, host block. Copied to the host's tier before all else."""
    loads: ndarray | None = None
    """The same, copied back after the saves and before the step."""
    kept_edits: KeptEdits | None = None
    """Applied before `edits`."""
    copies: ndarray | None = None
    """[copies, 2]: source block (-1: zeros), target block. Made in order, after the loads and
    before the step. Only a model with a recurrent table has them."""
    guess_states: ndarray | None = None
    """[guesses, 1 + tables]: a guess's index in `token_ids`, and for each recurrent table the block
    for the state after it. Its sequence's own block gets the state before the guesses. Each guess
    counts against `Limits.max_seqs`."""
    follows_rows: ndarray | None = None
    """For a predictor, [tokens]: the logit row of its last plan that drew each token. None: the
    plan has the rows of the model's last one, each with the token that came next."""


@dataclass(frozen=True, slots=True)
class StepOutput:
    """One entry for each logit row. Logprobs are the model's own: before edits and temperature."""

    token_ids: ndarray
    """[rows]. -1 where nothing could be drawn: the logits hold a NaN, or none is finite."""
    logprobs: ndarray | None = None  # [rows] float32
    top_ids: ndarray | None = None  # [rows, num_logprobs], likeliest first
    top_logprobs: ndarray | None = None  # [rows, num_logprobs] float32
    pooled: ndarray | None = None
    """[rows, size] float32, from a model that embeds or classifies. Its token ids are 0 or -1."""
