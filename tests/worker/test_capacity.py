from contextlib import closing

import pytest

from tests.support.steps import start


@pytest.mark.parametrize(
    ("settings", "attention", "invariant"),
    [({"attention_backend": "cpu"}, "cpu", True), ({"block_size": 8}, "reference", False)],
)
def test_batch_invariance_follows_the_attention_that_was_chosen(
    tiny_llama, settings, attention, invariant
):
    with closing(start(tiny_llama, kv_cache_memory_bytes=1 << 20, **settings)) as executor:
        assert executor.capacity.notes["attention"].split()[0] == attention
        assert executor.capacity.batch_invariant is invariant
