"""The engine's state and counters, for metrics and health checks."""

from bisect import bisect_left
from dataclasses import dataclass, field, fields

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(slots=True)
class Histogram:
    """Durations in seconds. `counts[i]` were at most `bounds[i]` and above the bound before it.
    The last count is of those above every bound."""

    bounds: tuple[float, ...] = _BOUNDS
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds

    def __add__(self, other: "Histogram") -> "Histogram":
        counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        return Histogram(self.bounds, counts, self.total + other.total)


@dataclass(frozen=True)
class Latencies:
    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)
    request_latency: Histogram = field(default_factory=Histogram)

    def __add__(self, other: "Latencies") -> "Latencies":
        return Latencies(
            self.time_to_first_token + other.time_to_first_token,
            self.inter_token_latency + other.inter_token_latency,
            self.request_latency + other.request_latency,
        )


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """A snapshot. A request counts `n` times, once for each choice. Totals are since start-up."""

    waiting: int
    running: int
    kv_blocks_used: int
    """Blocks that requests hold. Those kept only for the prefix cache count as free."""
    kv_blocks_total: int
    prompt_tokens: int
    cached_tokens: int
    """The part of `prompt_tokens` that came from the prefix cache."""
    generated_tokens: int
    preemptions: int
    steps: int
    drafts: int
    """Proposals that speculation has checked."""
    draft_tokens: int
    accepted_tokens: int
    saved_blocks: int
    """KV blocks copied to the host's tier."""
    restored_blocks: int
    worker_restarts: int
    """How many times lost workers have been replaced."""
    finished: dict[str, int]
    """By reason: stop, length, abort and error."""
    stalled_seconds: float
    """How long the current step has taken so far. 0 when idle."""
    stopped: str | None
    """Why the engine serves no more requests. None while it does."""


def joint_stats(a: EngineStats, b: EngineStats) -> EngineStats:
    """Of two copies of a model. If either is stalled or stopped, so is the whole."""
    counts = (each.name for each in fields(EngineStats) if each.type is int)
    return EngineStats(
        **{name: getattr(a, name) + getattr(b, name) for name in counts},
        finished={reason: count + b.finished[reason] for reason, count in a.finished.items()},
        stalled_seconds=max(a.stalled_seconds, b.stalled_seconds),
        stopped=a.stopped or b.stopped,
    )
