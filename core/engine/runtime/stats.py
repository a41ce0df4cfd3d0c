"""The engine's state and counters, for metrics and health checks."""

from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Histogram

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Latencies:
    """Of all the copies of a model. Any thread may observe them."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.time_to_first_token = self._add("time_to_first_token", "From arrival to first token.")
        self.inter_token_latency = self._add("inter_token_latency", "From one token to the next.")
        self.request_latency = self._add("e2e_request_latency", "From arrival to last token.")

    def _add(self, name: str, help: str) -> Histogram:
        return Histogram(f"engine_{name}_seconds", help, registry=self.registry, buckets=_BOUNDS)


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
    disk_saved_blocks: int = 0
    """KV blocks handed to the disk cache."""
    disk_restored_blocks: int = 0
    worker_restarts: int
    """How many times lost workers have been replaced."""
    finished: dict[str, int]
    """By reason: stop, length, abort and error."""
    stalled_seconds: float
    """How long the current step has taken so far. 0 when idle."""
    stopped: str | None
    """Why it serves no requests: for good, or until a Ray node is back. None while it does."""


class LoopStats(NamedTuple):
    """The part of `EngineStats` that a loop knows, and its state."""

    counts: dict[str, int]
    busy_since: float | None = None
    """When the current step began, by `time.monotonic()`."""
    ready: bool = False
    asleep: bool = False
    stopped: str | None = None

    def totals(self) -> dict[str, int]:
        """The counts that only grow."""
        gauges = "running", "kv_blocks_used", "kv_blocks_total"
        return {name: count for name, count in self.counts.items() if name not in gauges}
