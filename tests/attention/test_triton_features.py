"""Each kind and feature of the Triton backends, against the reference."""

from dataclasses import replace

import pytest
import torch

from engine.plugin import Bucket, Limits
from engine.worker.buffers import Addressing, StepBuffers
from engine_attention import sparse_attention
from engine_attention.backends import TritonBackend
from engine_attention.mla_backends import TritonMlaBackend
from tests.attention.features import Comparison
from tests.support.attention import make_spec

pytestmark = pytest.mark.usefixtures("interpreter")
BASE = replace(make_spec(2, 1, 16, "float32", block_size=4), shared_pages=True)
MLA = {"kind": "mla", "head_size": 32, "value_size": 24}
CONV = {"kind": "conv", "num_heads": 1, "head_size": 70, "state_size": 3}
SSM = {"kind": "ssm", "num_heads": 4, "num_kv_heads": 2, "head_size": 6, "state_size": 5}
INDEXER = {"kind": "indexer", "num_heads": 3, "scale": 0.25, "top_k": 6}
SHORT = [([7, 3], None), ([4, 1, 2], Bucket(9, 4, 1, 8, 48)), ([1, 1], Bucket(3, 3, 3, 1, 48))]


def compare(changes, **sizes):
    backend = TritonMlaBackend() if changes.get("kind") == "mla" else TritonBackend()
    return Comparison(backend, replace(BASE, **changes), **sizes)


def slow(**changes):
    return pytest.param(changes, marks=pytest.mark.slow)


def named(changes):
    return "-".join(str(value) if key == "kind" else key for key, value in changes.items())


@pytest.mark.parametrize(
    "changes",
    [
        {"window": 6, "soft_cap": 1.5, "sinks": True, "block_copies": True},
        {"chunk": 10, "lookahead": True},
        {"kind": "encoder", "shared_pages": False},
        MLA | {"partial": True},
        CONV | {"block_copies": True},
        slow(window=9, lookahead=True, num_heads=4, num_kv_heads=2, dtype="bfloat16"),
        slow(kind="encoder", window=6),
        slow(kind="encoder", bias_reach=7),
        slow(head_size=512, num_heads=8),  # Gemma 4's full layers.
        slow(partial=True, sinks=True, shared_pages=False, block_copies=True),
        slow(**MLA, num_heads=20, dtype="bfloat16", kv_dtype="fp8", block_copies=True),
        slow(top_k=2, selected_group=4, num_heads=4, num_kv_heads=2),
        slow(**MLA, top_k=18, partial=True),
        slow(**MLA, compression=4, partial=True),
        slow(**MLA, compression=2, top_k=5, partial=True, block_size=32),
        slow(**MLA, window=6, sinks=True, partial=True),
        slow(**INDEXER, compression=2),
        slow(kind="compressor", num_kv_heads=2, head_size=20, window=6),
        slow(**CONV | {"state_size": 6}, dtype="bfloat16", shared_pages=False),
        slow(**INDEXER | {"top_k": 20}, dtype="bfloat16", kv_dtype="bfloat16"),
    ],
    ids=named,
)
def test_matches_the_reference(changes):
    compare(changes).run()


@pytest.mark.parametrize("changes", [MLA | {"top_k": 5}, SSM], ids=named)
def test_kernels_with_a_program_or_a_turn_for_each_token_match(changes):
    compare(changes).run(SHORT)


def test_indexer_keeps_the_earliest_of_equals_in_prompts_cut_to_its_workspace(monkeypatch):
    monkeypatch.setattr(sparse_attention, "_WORKSPACE", 30)
    monkeypatch.setattr(sparse_attention, "_BLOCK", 8)
    comparison = compare(INDEXER)
    comparison.step([9, 1])
    assert [part.bucket.tokens for _, part in comparison.attention._parts] == [3, 3, 3, 1]
    comparison.step([1, 1], Bucket(3, 3, 3, 1, 48))


def test_indexer_keeps_to_its_workspace_in_a_step_of_padding(monkeypatch):
    monkeypatch.setattr(sparse_attention, "_WORKSPACE", 100)
    attention, scored = compare(INDEXER).attention, []
    select = attention._select
    monkeypatch.setattr(attention, "_select", lambda *a: scored.append(len(a[2])) or select(*a))
    buffers = StepBuffers(attention.device, Limits(9, 4, 1, 48), [Addressing(4)])
    attention.prepare(buffers.view(Bucket(9, 4, 1, 9, 48)).batch)
    assert attention.select(0, torch.ones(9, 3, 16), torch.ones(9, 3)).shape == (9, 6)
    assert scored == [100 // 48]


@pytest.mark.parametrize("changes", [CONV | {"state_size": 5}, SSM | {"num_heads": 2}], ids=named)
def test_states_are_kept_where_the_table_says(changes):
    comparison = compare(changes)
    comparison.tables[0, 1] = -1
    comparison.tables[1] = comparison.tables[1, 0]  # One block, overwritten as it goes.
    comparison.run([([10, 3], None), ([1, 7], None), ([1, 1], None)])
    assert (comparison.pages[0] == 255).all()
    comparison.lens[0] = 4  # A prefix hit: from the state that the first block was left with.
    comparison.step([3])


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, MLA | {"top_k": 5}, CONV, SSM, INDEXER], ids=named)
def test_a_graph_needs_nothing_from_the_host(monkeypatch, changes):
    comparison = compare(changes)
    comparison.step([7, 3])
    attention, prepare = comparison.attention, comparison.attention.prepare
    monkeypatch.setattr(attention, "prepare", lambda batch: prepare(replace(batch, host=None)))
    comparison.step([1, 1], Bucket(3, 3, 3, 1, 48))
    assert attention.capturable


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, CONV, SSM, INDEXER], ids=named)
def test_blocks_past_two_billion_elements(changes):
    """The memory is never touched, bar the blocks in use."""
    comparison = compare(changes, context=12, seqs=1)
    pages = torch.empty(4, 3 << 30, dtype=torch.uint8)
    comparison.attention.share(pages[:, : comparison.attention.block_bytes])
    comparison.step([10])
    comparison.step([1])
