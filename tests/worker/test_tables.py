from dataclasses import replace

from engine.plugin import AttentionSpec, Retention
from engine.worker.kv.tables import plan_tables

FULL = AttentionSpec(1, 8, 4, 128, 1, "bfloat16", "bfloat16")
WINDOWED = replace(FULL, window=512)
STATE = replace(FULL, kind="ssm", num_heads=48, head_size=64, state_size=128)


def layers_by_table(layers):
    tables = plan_tables(layers)
    return [(kind, tables.of_layer.count(i)) for i, kind in enumerate(tables.retentions)]


def test_like_layers_share_one_table():
    assert layers_by_table([FULL] * 30) == [(Retention(), 30)]
    assert layers_by_table([STATE] * 24) == [(Retention(recurrent=True), 24)]


def test_tables_of_unlike_layers_are_equally_large():
    found = layers_by_table(([WINDOWED] * 5 + [FULL]) * 8)
    assert found == [(Retention(window=512), 8)] * 5 + [(Retention(), 8)]


def test_a_page_that_holds_a_state_is_filled_with_kv():
    layers = ([STATE] * 9 + [FULL]) * 4
    most_states = max(count for kind, count in layers_by_table(layers) if kind.recurrent)
    state_bytes, token_bytes = 48 * 64 * 128 * 4, 4 * 2 * 4 * 128 * 2
    assert plan_tables(layers).least_tokens * token_bytes == most_states * state_bytes


def test_small_states_get_no_tables_of_their_own():
    conv = replace(FULL, kind="conv", num_heads=1, head_size=6144, state_size=3)
    found = layers_by_table(([conv, STATE] * 3 + [replace(FULL, num_kv_heads=1)]) * 6)
    assert len({count for kind, count in found if kind.recurrent}) == 1
