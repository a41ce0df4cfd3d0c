import gc
import weakref

import pytest

from engine.worker import loader
from tests.support.steps import score, start


@pytest.fixture
def start_watched(tiny_llama, monkeypatch):
    """Gives an executor, and weak references to its weights and its cache."""
    held, build_setup = [], loader.build_setup

    def start_one(cycle):
        def watched(*args, **kwargs):
            setup = build_setup(*args, **kwargs)
            parts = setup.models[0].parts
            if cycle:
                parts.itself = parts
            held.extend([weakref.ref(parts), weakref.ref(setup.cache.groups[0].attention)])
            return setup

        monkeypatch.setattr(loader, "build_setup", watched)
        executor = start(tiny_llama, kv_cache_memory_bytes=1 << 20)
        score(executor, [[1, 2, 3]], 1)
        return executor, held

    gc.disable()
    yield start_one
    gc.enable()


@pytest.mark.parametrize("cycle", [False, True])
def test_closing_frees_the_weights_and_the_cache(start_watched, cycle):
    executor, held = start_watched(cycle)
    executor.close()
    assert [each() for each in held] == [None, None]


def test_sleep_frees_a_cycle_that_a_server_has_frozen(start_watched):
    executor, held = start_watched(cycle=True)
    was_frozen = gc.get_freeze_count() > 10_000
    gc.freeze()
    try:
        executor.call("sleep", 2)
        assert [each() for each in held] == [None, None]
    finally:
        executor.close()
        if not was_frozen:
            gc.unfreeze()
