"""The unit that owns a device and runs plans on it."""

import logging
from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from engine.plugin.errors import EngineError
from engine.plugin.plan import Capacity, StepOutput, StepPlan
from engine.plugin.profile import Span
from engine.plugin.store import StoreState, Transfers

T_co = TypeVar("T_co", covariant=True)


class Pending(Protocol[T_co]):
    """A value that a device may still be computing. A `concurrent.futures.Future` is one."""

    def result(self) -> T_co:
        """Wait for the value."""


class Ready(Generic[T_co]):
    """A `Pending` whose value is there already."""

    __slots__ = ("_value",)

    def __init__(self, value: T_co) -> None:
        self._value = value

    def result(self) -> T_co:
        return self._value


class Worker(ABC):
    """Core supplies the worker. A plugin may wrap it, in `engine_create_worker`."""

    @abstractmethod
    def start(self) -> Capacity:
        """Open the device, load the model, allocate the KV cache and capture the graphs."""

    @abstractmethod
    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        """Begin a step. Steps run in order. Calls never overlap, but may come from any thread."""

    def submit_early(self, plan: StepPlan) -> None:  # noqa: B027 - optional
        """Start the model on a plan whose edits and masks must wait for the tokens of the step in
        flight. The next `submit` is of this plan, with those filled in, unless `sleep` or `close`
        comes first. By default all the work is left to that call, and the device waits for it."""

    def transfer(self, transfers: Transfers) -> StoreState:
        """Move pages to and from the disk, between steps and without waiting for it. Core's worker
        does so on any device, through `Attention.read_blocks` and `write_blocks`. By default
        nothing is found or stored."""
        return StoreState(found=dict.fromkeys(transfers.searches, frozenset()), refusing=True)

    def sleep(self, level: int) -> None:
        """Give back the KV cache's memory, whose contents are lost. Level 1 also moves the weights
        to the host, and level 2 drops them. No step is in flight."""
        raise EngineError(f"{type(self).__name__} cannot sleep.")

    def wake(self) -> None:
        """Undo `sleep`. The capacity is what it was."""
        raise EngineError(f"{type(self).__name__} cannot sleep.")

    def start_profile(self) -> None:
        """Begin to note the time of every op."""
        raise EngineError(f"{type(self).__name__} cannot profile.")

    def stop_profile(self) -> list[Span]:
        """What has run since `start_profile`."""
        raise EngineError(f"{type(self).__name__} cannot profile.")

    @abstractmethod
    def close(self) -> None:
        """Give back the device's memory and threads."""


class WorkerWrapper(Worker):
    """Passes every call on to `worker`. Override those that you act around.

    If you override `submit`, override `submit_early` too, and pass it on. Otherwise it stops here,
    so that no step runs without your knowledge.
    """

    _warned = False

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def start(self) -> Capacity:
        return self.worker.start()

    def submit(self, plan: StepPlan) -> Pending[StepOutput]:
        return self.worker.submit(plan)

    def submit_early(self, plan: StepPlan) -> None:
        kind = type(self)
        if (
            kind.submit is WorkerWrapper.submit
            or kind.submit_early is not WorkerWrapper.submit_early
        ):
            self.worker.submit_early(plan)
        elif not self._warned:
            self._warned = True
            logging.getLogger("engine").warning(
                "The device waits for the host in steps with penalties or a grammar, since %s "
                "overrides `submit` alone. Override `submit_early` too.",
                kind.__name__,
            )

    def transfer(self, transfers: Transfers) -> StoreState:
        return self.worker.transfer(transfers)

    def sleep(self, level: int) -> None:
        self.worker.sleep(level)

    def wake(self) -> None:
        self.worker.wake()

    def start_profile(self) -> None:
        self.worker.start_profile()

    def stop_profile(self) -> list[Span]:
        return self.worker.stop_profile()

    def close(self) -> None:
        self.worker.close()
