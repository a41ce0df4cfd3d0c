"""The store of responses, and the reading of a custom tool's input, by themselves."""

import json
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.server.dialects.responses.store import Item, Record, ResponseStore
from engine.server.dialects.responses.tools import CustomInput


def record(*names, size=1000):
    return Record(b"{}", tuple(Item(name, b"a" * size) for name in names), len(names))


def test_a_turn_costs_only_what_it_adds_and_outlives_the_turns_before_it():
    store = ResponseStore(10**6, 10**6)
    store.add("key", "first", record("a", size=100_000))
    store.add("key", "second", record("a", "b", size=100_000))
    assert 200_000 < store.size < 205_000
    store.remove("key", "first")
    assert list(store.items("key", "abc")) == ["a", "b"]
    store.remove("key", "second")
    assert (store.size, store.items("key", "abc")) == (0, {})


def test_an_item_outlives_a_later_one_of_the_same_id():
    store = ResponseStore(10**6, 10**6)
    store.add("key", "first", first := record("a", size=1))
    store.add("key", "second", second := record("a", size=2))
    assert store.items("key", "a") == {"a": second.items[0]}
    store.remove("key", "second")
    assert store.items("key", "a") == {"a": first.items[0]}


def test_a_busy_key_loses_its_own_least_recent_responses():
    store = ResponseStore(20_000, 10**6)
    store.add("quiet", "0", record("a"))
    for id in map(str, range(100)):
        assert store.add("busy", id, record(id))
        assert store.record("busy", "0")
    assert store.record("quiet", "0")
    assert not store.record("busy", "1")
    before = store.size
    assert not store.add("busy", "huge", record("huge", size=20_000))
    assert store.size == before


def test_the_size_is_that_of_what_can_be_read_and_stays_within_the_bound():
    rng, store, added = random.Random(0), ResponseStore(30_000, 10**6), []
    for id in map(str, range(300)):
        key = rng.choice("xyz")
        store.add(key, id, record(*rng.choices("abcdefgh", k=4), size=rng.choice([10, 2000])))
        added = [each for each in [*added, (key, id)] if store.record(*each)]
        if rng.random() < 0.2:
            store.remove(*added.pop(rng.randrange(len(added))))
        items = {(key, item) for key, id in added for item in store.record(key, id).items}
        sizes = [store.record(*each).size for each in added] + [item.size for _, item in items]
        assert sum(sizes) == store.size <= 30_000
    assert len(added) > 2


@settings(max_examples=60, derandomize=True)
@given(st.text('a"\\u/\n\x01é🦩}'), st.booleans(), st.integers(1, 7))
def test_a_custom_tools_input_is_what_json_reads_however_it_is_cut(text, escaped, step):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escaped), CustomInput()
    pieces = [reader.feed(arguments[at : at + step]) for at in range(0, len(arguments), step)]
    assert ("".join(pieces), reader.finish()) == (text, "")


def test_no_text_of_a_custom_call_that_is_cut_off_or_malformed_is_lost():
    for arguments, text in [('{"input": "a\\u00', "a\\u00"), ('{"text": 1}', '{"text": 1}')]:
        reader = CustomInput()
        assert reader.feed(arguments) + reader.finish() == text
