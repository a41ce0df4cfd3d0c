"""Which models are loaded, with a launcher that starts none."""

import asyncio
import math
import random
import threading
import time
from types import SimpleNamespace

import pytest

from engine.executor.footprint import DeviceMemory, Footprint
from engine.plugin import EngineError
from engine.server.durations import keep_alive_seconds
from engine.server.errors import ApiError
from engine.server.models.pool import ModelPool
from engine.server.models.served import ServedModel
from engine.server.settings import ModelSettings, ServerSettings


class Model(ServedModel):
    def __init__(self, name, size, keep_alive="-1", task="generate"):
        self.name, self.names, self.size, self.task = name, [name], size, task
        self.settings = ModelSettings(keep_alive=keep_alive)
        self.service, self.memory_bytes, self.waiting, self.loads = None, 0, 0, 0
        self.fault = self.hangs = None

    def attach(self, service):
        self.service, self.loads = service, self.loads + 1


class Launcher:
    """It keeps its own account of the memory."""

    memory = DeviceMemory("none", 0, 1, True, True)

    def __init__(self, room):
        self.budget_bytes = self.room_bytes = room
        self.measured, self.resident, self.most, self.attempts = set(), {}, 0, 0
        self._lock = threading.Lock()

    def footprint(self, model):
        return Footprint(model.size, 0) if model in self.measured else None

    def measure(self, model, abandoned):
        self.measured.add(model)

    def load(self, model, abandoned):
        self.attempts += 1
        if model.hangs:
            abandoned.wait()
        if model.fault or model.hangs:
            raise model.fault or EngineError("Closed.")
        with self._lock:
            assert model.name not in self.resident
            self.resident[model.name] = model.size
            self.most = max(self.most, sum(self.resident.values()))
        time.sleep(0.001)
        stats = SimpleNamespace(stopped=None)
        return SimpleNamespace(model=model, open=True, llm=SimpleNamespace(stats=lambda: stats))

    def unload(self, service):
        service.open = False
        time.sleep(0.001)
        with self._lock:
            del self.resident[service.model.name]

    def trim(self):
        pass


def run(scenario, room, *models, **settings):
    async def main():
        pool = ModelPool(models, launcher, ServerSettings(**settings))
        async with asyncio.timeout(60):  # A request that starves never ends.
            await scenario(pool, *models)
            await pool.stop()

    launcher = Launcher(room)
    asyncio.run(main())
    assert launcher.most <= room
    assert not launcher.resident
    assert not any(model.memory_bytes or model.waiting for model in models)
    return launcher


async def use(pool, model, seconds=0):
    service = await pool.acquire(model)
    try:
        await asyncio.sleep(seconds)
        assert service.open or pool._stopped
        assert service.model is model
    finally:
        pool.release(model)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def loaded(pool):
    return "".join(model.name for model in pool.served if model.service)


def test_the_least_recently_used_idle_model_makes_room():
    async def scenario(pool, a, b, c):
        for model in (a, b, a, c):
            await use(pool, model)
        assert loaded(pool) == "ac"
        await pool.acquire(a)
        await use(pool, c)
        await use(pool, b)
        assert loaded(pool) == "ab"  # `a` is older, but busy.

    run(scenario, 21, *(Model(name, 10) for name in "abc"))


def test_no_model_is_unloaded_whose_room_is_not_needed():
    async def scenario(pool, *models):
        for model in models:
            await use(pool, model)
        assert loaded(pool) == "ac"

    run(scenario, 16, Model("a", 3), Model("b", 10), Model("c", 12))


def test_a_model_that_is_never_idle_keeps_no_other_out():
    async def scenario(pool, a, b):
        await pool.acquire(a)
        other = asyncio.create_task(use(pool, b))
        await until(lambda: b in pool._launcher.measured and not b.memory_bytes)
        later = asyncio.create_task(use(pool, a))
        await until(lambda: a.waiting)
        assert (a.service.open, other.done()) == (True, False)
        pool.release(a)
        await asyncio.gather(other, later)
        assert (a.loads, b.loads) == (2, 1)

    run(scenario, 11, Model("a", 10), Model("b", 10))


def test_a_draining_model_goes_on_if_the_request_for_its_room_leaves():
    async def scenario(pool, a, b):
        await pool.acquire(a)
        other = asyncio.create_task(use(pool, b))
        await until(lambda: b.waiting)
        later = asyncio.create_task(use(pool, a))
        await until(lambda: a.waiting)
        other.cancel()
        await later
        assert (a.loads, b.loads) == (1, 0)

    run(scenario, 10, Model("a", 10), Model("b", 10))


@pytest.mark.parametrize("seed", range(12))
def test_every_request_is_served_within_the_budget_while_others_never_pause(seed):
    draw = random.Random(seed)

    async def insist(pool, model):
        while True:
            await use(pool, model, 0.002)

    async def client(pool, models):
        for _ in range(8):
            request = asyncio.create_task(use(pool, draw.choice(models), draw.random() / 500))
            if draw.random() < 0.3:
                await asyncio.sleep(draw.choice([0, 0.001, 0.003]))
                request.cancel()
            await asyncio.wait([request])
            assert request.cancelled() or not request.exception()

    async def scenario(pool, *models):
        steady = [asyncio.create_task(insist(pool, model)) for model in models[:2] * 3]
        await asyncio.gather(*(client(pool, models) for _ in range(5)))
        assert all(task.cancel() for task in steady)
        await asyncio.wait(steady)
        assert not any(slot.users for slot in pool._slots.values())

    stays = ["-1", "-1", "0", "1ms"]
    run(scenario, 20, *(Model(x, draw.randint(2, 20), draw.choice(stays)) for x in "abcde"))


def test_an_idle_model_goes_after_its_keep_alive_which_a_request_may_change():
    async def scenario(pool, a, b):
        await use(pool, a, 0.02)  # Not while it is in use.
        await use(pool, b)
        await until(lambda: loaded(pool) == "b")
        assert pool.seconds_left(b) == math.inf
        pool.keep(b, 0)
        assert loaded(pool) == ""
        await use(pool, b)
        assert (loaded(pool), b.loads) == ("b", 2)

    run(scenario, 30, Model("a", 10, "5ms"), Model("b", 10))


@pytest.mark.parametrize("fault", [EngineError("Bad weights."), KeyError("secret"), None])
def test_a_load_that_fails_or_hangs_fails_its_own_requests_and_is_tried_again_later(fault):
    async def scenario(pool, a, b):
        a.fault, a.hangs = fault, fault is None
        *errors, served = await asyncio.gather(
            use(pool, a), use(pool, a), use(pool, b), return_exceptions=True
        )
        why = {EngineError: "Bad weights", KeyError: "KeyError"}.get(type(fault), "--load-timeout")
        assert [(x.status, why in x.message, "secret" in x.message) for x in errors] == [
            (503, True, False)
        ] * 2
        assert served is None
        a.fault = a.hangs = None
        with pytest.raises(ApiError, match=why):
            await use(pool, a)
        assert loaded(pool) == "b"
        pool._slots[a].retry_at = 0
        await use(pool, a)

    assert run(scenario, 12, Model("a", 10), Model("b", 10), load_timeout=1).attempts == 3


def test_a_model_that_has_stopped_is_loaded_afresh():
    async def scenario(pool, a):
        first = await pool.acquire(a)
        first.llm.stats().stopped = "The engine has failed."
        later = asyncio.create_task(use(pool, a))
        await until(lambda: a.waiting)
        pool.release(a)
        await later
        assert (first.open, a.loads) == (False, 2)

    run(scenario, 10, Model("a", 10))


def test_the_wait_for_a_model_is_bounded_in_number_and_ends_with_the_server():
    async def scenario(pool, a):
        a.hangs = True
        requests = [asyncio.create_task(use(pool, a)) for _ in range(3)]
        await until(lambda: pool._launcher.attempts)
        await pool.stop()
        errors = await asyncio.gather(*requests, return_exceptions=True)
        assert [error.code for error in errors] == ["engine_stopped"] * 2 + ["queue_full"]

    run(scenario, 10, Model("a", 10), max_queued_requests=2)


def test_a_request_that_names_no_model_gets_the_only_one_for_its_route():
    async def scenario(pool, a, b, c):
        assert await pool.find(None, ("classify", "embed")) == (c, "c")
        assert await pool.find("b:latest", ("embed",)) == (b, "b")
        with pytest.raises(ApiError, match="Use 'a' or 'b'"):
            await pool.find(None, ("generate",))
        with pytest.raises(ApiError, match="No model here can classify"):
            await pool.find(None, ("classify",))

    run(scenario, 1, Model("a", 1), Model("b", 1), Model("c", 1, task="embed"))


def test_durations_are_read_as_ollama_reads_them():
    right = {"5m": 300, "1h30m": 5400, " 1H 30M ": 5400, "1.5s": 1.5, "250ms": 0.25, "90": 90}
    right |= {0: 0, "0": 0, "0s": 0, 2.5: 2.5, -1: math.inf, "-1m": math.inf, 10**400: math.inf}
    assert {given: keep_alive_seconds(given) for given in right} == right
    for wrong in ("", "m", "5 days", "1m5", "--1", "1" * 10_000, True, [5], None):
        with pytest.raises(ValueError):  # noqa: PT011 - its callers say why
            keep_alive_seconds(wrong)
