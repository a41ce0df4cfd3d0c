"""Several models within one memory budget: each loads when a request needs it.

Models wait for room in the order that they were asked for. To make it, the least recently used
idle ones are unloaded. If that is not enough, busy ones *drain*: they finish their requests while
new ones wait, so that a model in constant use cannot keep another out.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from engine.plugin import EngineError
from engine.plugin.sizes import size
from engine.server.errors import ApiError
from engine.server.models.launcher import Launcher
from engine.server.models.served import Models, ServedModel
from engine.server.service import Service, logger
from engine.server.settings import ServerSettings

T = TypeVar("T")

RETRY_SECONDS = 15.0  # After a failed load. Each attempt may unload other models.


@dataclass(eq=False)
class _Slot:
    """A model that has been asked for."""

    model: ServedModel
    state: Literal["absent", "measuring", "loading", "loaded", "unloading"] = "absent"
    waiters: list[asyncio.Future[Service]] = field(default_factory=list)
    users: int = 0
    draining: bool = False
    last_used: float = 0.0
    keep_alive: float = 0.0
    expiry: asyncio.TimerHandle | None = None
    abandoned: threading.Event = field(default_factory=threading.Event)
    failure: ApiError | None = None
    retry_at: float = 0.0

    @property
    def has_stopped(self) -> bool:
        """Its own recovery has given up."""
        return bool(self.model.service and self.model.service.llm.stats().stopped)


class ModelPool(Models):
    def __init__(
        self,
        served: Sequence[ServedModel],
        launcher: Launcher,
        settings: ServerSettings,
        scan: Callable[[], list[ServedModel]] | None = None,
    ) -> None:
        """`scan` lists the models again, if there may come to be others."""
        self.served = served
        self.platform, self.on_host = launcher.memory.platform, launcher.memory.is_hosts
        self.budget_bytes = launcher.budget_bytes
        self.notes = {"platform": self.platform, "memory budget": size(self.budget_bytes)}
        if scan:
            self.more_advice = "To add a model, run `engine pull MODEL` on the server's machine."
        self._launcher = launcher
        self._settings = settings
        self._scan = scan
        self._scanning = asyncio.Lock()
        self._slots: dict[ServedModel, _Slot] = {}
        self._queue: list[_Slot] = []  # Those that have waiters, by when the first one came.
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = ThreadPoolExecutor(64, "model")  # Requests need the default ones.
        self._stopped = False

    async def refresh(self) -> None:
        """A model that is in use stays as it is, whatever becomes of its files."""
        if self._scan:
            async with self._scanning:
                found = {model.name: model for model in await self._in_thread(self._scan)}
            in_use = {m.name: m for m in self.served if m.memory_bytes or m.waiting}
            self.served = list((found | in_use).values())

    async def acquire(self, model: ServedModel) -> Service:
        slot = self._slots.setdefault(model, _Slot(model))
        if self._stopped:
            raise _stopping()
        if model.service and not (slot.draining or slot.has_stopped):
            return self._use(slot)
        if slot.failure and time.monotonic() < slot.retry_at:
            raise slot.failure.copy()
        if model.waiting >= self._settings.max_queued_requests:
            message = f"{model.waiting:,} requests are waiting for this model. Try again shortly."
            raise ApiError(message, code="queue_full")
        waiter: asyncio.Future[Service] = asyncio.get_running_loop().create_future()
        slot.waiters.append(waiter)
        model.waiting += 1
        if slot not in self._queue:
            self._queue.append(slot)
        self._schedule()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter in slot.waiters:
                slot.waiters.remove(waiter)
                self._schedule()
            elif not waiter.cancelled() and not waiter.exception():  # It had just been admitted.
                self.release(model)
            raise
        finally:
            model.waiting -= 1

    def release(self, model: ServedModel) -> None:
        slot = self._slots[model]
        slot.users -= 1
        if not slot.users:
            self._start_idling(slot)
            self._schedule()

    def keep(self, model: ServedModel, seconds: float) -> None:
        if (slot := self._slots.get(model)) and slot.state == "loaded":
            slot.keep_alive = seconds
            if not slot.users:
                self._start_idling(slot)

    def seconds_left(self, model: ServedModel) -> float:
        slot = self._slots[model]
        return slot.keep_alive - (0 if slot.users else time.monotonic() - slot.last_used)

    async def stop(self) -> None:
        self._stopped = True
        for slot in self._slots.values():
            self._refuse(slot, _stopping())
            if slot.state == "loaded":
                self._unload(slot, "the server is stopping")
            elif slot.state != "unloading":
                slot.abandoned.set()
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _schedule(self) -> None:
        """Do what can be done now for the requests that wait. Every change ends with this."""
        self._queue = [slot for slot in self._queue if slot.waiters]
        for slot in self._slots.values():
            slot.draining = False
            if slot.has_stopped and not slot.users:
                self._unload(slot, "it has failed")
        for slot in self._queue:
            if slot.state == "loaded" and not slot.has_stopped:
                self._admit(slot)
            elif slot.state == "absent" and not self._start(slot):
                break  # Those behind it would take the room that it is waiting for.
        for slot in self._queue:  # Those behind it that are not in its way.
            if slot.state == "loaded" and not (slot.draining or slot.has_stopped):
                self._admit(slot)
        self._queue = [slot for slot in self._queue if slot.waiters]

    def _start(self, slot: _Slot) -> bool:
        """Begin to load it, or else to make room for it."""
        footprint = self._launcher.footprint(slot.model)
        needed = footprint.total_bytes if footprint else self._launcher.memory.process_bytes
        free = self._launcher.room_bytes - sum(model.memory_bytes for model in self._slots)
        if needed <= free:
            slot.state, slot.model.memory_bytes = "loading" if footprint else "measuring", needed
            slot.abandoned = threading.Event()
            self._spawn(self._load(slot))
            return True
        leaving = (x for x in self._slots.values() if x.state in ("measuring", "unloading"))
        victims = self._victims(needed - free - sum(x.model.memory_bytes for x in leaving))
        for victim in victims:
            victim.draining = True
        if all(victim.state == "loaded" and not victim.users for victim in victims):
            for victim in victims:
                self._unload(victim, f"{slot.model.name} needs the memory")
        return False

    def _victims(self, lacking: int) -> list[_Slot]:
        """Models that hold so many bytes between them, and none that it can do without."""
        held = [slot for slot in self._slots.values() if slot.state in ("loading", "loaded")]
        held.sort(key=lambda slot: (slot.state == "loading", slot.users > 0, slot.last_used))
        chosen = []
        while held and lacking > 0:
            chosen.append(held.pop(0))
            lacking -= chosen[-1].model.memory_bytes
        for slot in chosen[::-1]:
            if lacking + slot.model.memory_bytes <= 0:
                chosen.remove(slot)
                lacking += slot.model.memory_bytes
        return chosen

    async def _load(self, slot: _Slot) -> None:
        """The first time round, this only measures it."""
        model, limit, began = slot.model, self._settings.load_timeout, time.monotonic()
        work = self._launcher.load if slot.state == "loading" else self._launcher.measure
        timeout = asyncio.get_running_loop().call_later(limit, slot.abandoned.set)
        service = failure = None
        try:
            service = await self._in_thread(work, model, slot.abandoned)
        except EngineError as error:
            failure = str(error)
        except Exception as error:
            logger.exception("Loading %s failed.", model.name)
            failure = f"The server's log has more about the {type(error).__name__}."
        timeout.cancel()
        if slot.abandoned.is_set():
            failure = f"It took more than {limit:g} s. If it is only slow, raise --load-timeout."
            if service:
                await self._in_thread(self._launcher.unload, service)
        if service and not failure:
            logger.info("Loaded %s in %.1f s.", model.name, time.monotonic() - began)
            model.attach(service)
            slot.state, slot.keep_alive = "loaded", model.settings.keep_alive_seconds
            self._admit(slot)  # Even if another wants the room: no load is for nothing.
            if not slot.users:
                self._start_idling(slot)
        else:
            slot.state, model.memory_bytes = "absent", 0
            if failure and not self._stopped:
                message = f"The model {model.name!r} cannot be loaded. {failure}"
                logger.error("%s", message)
                slot.failure = ApiError(message, code="model_not_loaded")
                slot.retry_at = time.monotonic() + RETRY_SECONDS
                self._refuse(slot, slot.failure)
        self._schedule()

    def _unload(self, slot: _Slot, why: str) -> None:
        assert slot.model.service
        logger.info("Unloading %s: %s.", slot.model.name, why)
        closing = self._threads.submit(self._launcher.unload, slot.model.service)
        slot.state, slot.model.service = "unloading", None
        _cancel_expiry(slot)

        async def await_memory() -> None:
            try:
                await asyncio.wrap_future(closing)
                await self._in_thread(self._launcher.trim)
            finally:
                slot.state, slot.model.memory_bytes = "absent", 0
                self._schedule()

        self._spawn(await_memory())

    def _use(self, slot: _Slot) -> Service:
        assert slot.model.service
        slot.users, slot.last_used = slot.users + 1, time.monotonic()
        _cancel_expiry(slot)
        return slot.model.service

    def _admit(self, slot: _Slot) -> None:
        waiters, slot.waiters = slot.waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(self._use(slot))

    def _refuse(self, slot: _Slot, error: ApiError) -> None:
        waiters, slot.waiters = slot.waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(error.copy())

    def _start_idling(self, slot: _Slot) -> None:
        _cancel_expiry(slot)
        slot.last_used, why = time.monotonic(), "its keep-alive has run out"
        if slot.state != "loaded" or slot.keep_alive == math.inf:
            return
        if slot.keep_alive:
            slot.expiry = asyncio.get_running_loop().call_later(
                slot.keep_alive, self._unload, slot, why
            )
        else:
            self._unload(slot, why)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))


def _cancel_expiry(slot: _Slot) -> None:
    if slot.expiry:
        slot.expiry.cancel()
        slot.expiry = None


def _stopping() -> ApiError:
    return ApiError("The server is stopping.", code="engine_stopped")
