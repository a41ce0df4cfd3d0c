"""The delta rule's Triton kernels, against the reference."""

from dataclasses import replace

import pytest
import torch

from engine.plugin import Bucket
from engine_attention.backends import TritonBackend
from engine_attention.tuning import Tuner
from tests.attention.features import Comparison
from tests.support.attention import make_spec

pytestmark = pytest.mark.usefixtures("interpreter")
SPEC = replace(make_spec(2, 1, 6, "float32", block_size=20), kind="delta", state_size=21)
# Chunks, one of them cut by a block's edge, beside a few tokens; then from the middle of a chunk.
STEPS = [([23, 2], None), ([19, 1], Bucket(24, 3, 1, 24, 48)), ([1], None)]


def compare(**changes):
    return Comparison(TritonBackend(), replace(SPEC, shared_pages=True, **changes))


def test_chunks_and_single_tokens_match():
    compare(num_heads=1).run([([23, 1], None)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "bfloat16", "block_copies": True},
        {"head_size": 40, "block_size": 4, "num_heads": 1},
        {"block_size": 48, "num_kv_heads": 2},
    ],
    ids=str,
)
def test_so_do_other_shapes(changes):
    compare(**changes).run(STEPS)


@pytest.mark.slow
def test_each_column_may_have_its_own_decay():
    comparison = compare()
    comparison.decays = SPEC.state_size
    comparison.run([([17, 2], None), ([1, 1], None)])


@pytest.mark.slow
def test_states_are_kept_where_the_table_says():
    comparison = compare(num_heads=1, block_size=8)
    comparison.tables[0, 1] = -1
    comparison.tables[1] = comparison.tables[1, 0]  # One block, overwritten as it goes.
    comparison.run([([20, 3], None), ([1, 19], None), ([1, 1], None)])
    assert (comparison.pages[0] == 255).all()
    comparison.lens[0] = 8  # A prefix hit: from the state that the first block was left with.
    comparison.step([17])


def in_steps(counts, inputs, tuner=None):
    """The results for one sequence, and the reference's."""
    comparison, results = compare(num_heads=1), []
    comparison.device.tuner = tuner
    for part in zip(*(each.split(counts) for each in inputs), strict=True):
        comparison.step([len(part[0])])  # It lays the step out, and uses layer 1 alone.
        sides = comparison.attention, comparison.reference
        results.append([side.delta_rule(0, *part) for side in sides])
    return [torch.cat(side) for side in zip(*results, strict=True)]


def one_sequence():
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(32, 1, width, generator=random) for width in (21, 21, 6))
    return q, k, v, torch.zeros(32, 1, 1), torch.ones(32, 1)


@pytest.mark.slow
def test_a_repeated_key_and_a_sudden_decay_lose_no_digits():
    q, k, v, logs, strengths = one_sequence()
    logs[2], logs[3:] = -1e6, -1e-3
    got, expected = in_steps([32], (q, k[:1] + k / 100, v, logs, strengths))
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-6)


@pytest.mark.slow
def test_batch_invariance_gives_the_same_bits_however_a_prompt_is_cut():
    whole, cut = (in_steps(each, one_sequence(), Tuner(True))[0] for each in ([32], [5, 26, 1]))
    assert torch.equal(whole, cut)
