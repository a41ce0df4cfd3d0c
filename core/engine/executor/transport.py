"""What the engine and its worker processes say to each other, and what carries it.

A worker is sent its `Job`. It may then send numbers, and each time gets back the least that any
worker sent, until it sends its `Capacity`. After that it gets plans, which one rank answers, and
tuples of a method and its arguments, which every rank answers with a list of the one result. A
plan may also come in two parts, `Early` and `Complete`, of which the second is answered.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from engine.plugin import (
    Config,
    EngineError,
    KeptEdits,
    LogitEdits,
    Placement,
    StepPlan,
    TokenMasks,
)

HEADER = 8  # bytes, that give the length of the pickle behind them


class WorkerLostError(EngineError):
    """A worker has died, failed or hung. Its peers are of no more use either."""

    killed = False
    """By SIGKILL, which usually comes from outside and says little about what it was running."""


@dataclass(frozen=True)
class Job:
    """The first message to a worker process."""

    platform: str
    config: Config
    placement: Placement
    rank: int
    """Over all copies of the model."""
    hosts: tuple[str, ...]
    """Of each worker of its copy."""
    sharers: int
    """How many workers take their memory from its device, itself included."""
    store: str | tuple[str, int]
    """Where they meet: a file, or the first one's address and port."""
    listener: int | None = None
    """For the first one, the descriptor of the socket that listens there."""
    address: str = "127.0.0.1"
    """Where its peers reach it."""


@dataclass(frozen=True, slots=True)
class Early:
    """For `Worker.submit_early`."""

    plan: StepPlan


@dataclass(frozen=True, slots=True)
class Complete:
    """What the early plan lacked."""

    kept_edits: KeptEdits | None
    edits: LogitEdits | None
    masks: TokenMasks | None

    def of(self, plan: StepPlan) -> StepPlan:
        return replace(plan, kept_edits=self.kept_edits, edits=self.edits, masks=self.masks)


class Transport(Protocol):
    """The way to the processes of one copy of the model, which live and die together."""

    @property
    def jobs(self) -> Sequence[Job]: ...

    def send(self, message: object, ranks: Sequence[int]) -> None: ...

    def receive(self, rank: int, seconds: float) -> Any:
        """One rank's next message, or None if none comes in `seconds`, which are less than one.
        It raises `WorkerLostError` if any rank is lost."""

    def close(self, patience: float) -> None:
        """End them. They get so many seconds to close their devices."""


class Launcher(Protocol):
    """Starts worker processes: on this host, or on a cluster."""

    def launch(self, ranks: range) -> Transport: ...

    def close(self) -> None: ...


def answering_rank(config: Config) -> int:
    """The rank of a copy that answers plans: the first of the last stage."""
    stage = config.tensor_parallel_size * config.decode_context_parallel_size
    return stage * (config.pipeline_parallel_size - 1)


def count_sharers(placements: Sequence[Placement], index: int) -> int:
    return sum(other.device is placements[index].device for other in placements)


def frame(message: object) -> bytes:
    """For a socket pair between a process and its child. Nothing else can reach one."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(HEADER) + data
