"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    """The model's own log-probability of a token: before penalties, bias and temperature."""

    logprob: float
    rank: int | None
    """1 for the likeliest token. None if it is not among the likeliest that were asked for."""
    decoded_token: str | None
    """Part of a character shows as U+FFFD. None without a tokenizer."""
    bytes: bytes | None
    """Exactly what the token stands for. None without a tokenizer."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    """Every token generated, the one that stopped it included."""
    logprobs: list[dict[int, Logprob]] | None
    """For each token: itself first, then the rest of the likeliest, in order of rank."""
    cumulative_logprob: float | None
    finish_reason: Literal["stop", "length", "abort"] | None
    stop_reason: str | int | None
    """The entry of `stop` or `stop_token_ids` that ended it, if one did."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestMetrics:
    """A request's times, in seconds, over all its choices. Those named `_ts` are read from
    `time.monotonic()`. What never happened is None."""

    arrival_time: float
    """As `time.time()` gives it."""
    queued_ts: float
    """When it had been checked and tokenised."""
    scheduled_ts: float | None
    first_token_ts: float | None
    last_token_ts: float | None
    first_token_latency: float | None
    """From its arrival."""
    num_generation_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOutput:
    """A request's result, or in a stream a part of it."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """For each token of the prompt; None for the first. Among deltas, only the first has them."""
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    """The prompt's tokens that came from the prefix cache."""
    metrics: RequestMetrics | None = field(default=None, compare=False)
    """Only the output that is `finished` has them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True, slots=True, kw_only=True)
class ClassificationOutput:
    probs: list[float]
    """One for each of the model's `labels`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRequestOutput(Generic[T]):
    """What `embed`, `classify` or `score` gives for one input."""

    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
