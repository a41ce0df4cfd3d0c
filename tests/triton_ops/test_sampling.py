import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.plugin import Ops
from engine_triton.kernels import logits as kernels
from engine_triton.kernels import sampling
from engine_triton.sampling_ops import TritonSampling
from tests.support.logits import logit_changes

CPU = torch.device("cpu")
INF, NAN = torch.inf, torch.nan
SMALL_SIZES = {"_GROUP": 8, "_BEST_GROUPS": 16, "_SUMMARY_GROUPS": 32, "_BLOCK": 64}
REAL_SIZES = {name: getattr(sampling, name) for name in SMALL_SIZES}


@pytest.fixture(autouse=True)
def several_blocks(interpreter, monkeypatch):
    """300 logits then take two programs, and more groups than fit in registers."""
    for name, size in SMALL_SIZES.items():
        monkeypatch.setattr(sampling, name, size)


def draw(logits, rows, ops=TritonSampling):
    """One row of logits, under each row of (temperature, top-k, top-p, min-p, uniform)."""
    logits = torch.as_tensor(logits).float().expand(len(rows), -1)
    return ops(torch.float32, CPU).sample(logits, torch.tensor(rows).float()).tolist()


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 1000),
    tied=st.booleans(),
    temperature=st.sampled_from([0.7, 0.05, 1, 4]),
    top_k=st.sampled_from([0, 7, 1, 50, 299, 1000]),
    top_p=st.sampled_from([0.9, 1, 0.31, 1e-6]),
    min_p=st.sampled_from([0, 0.07, 1]),
)
def test_draws_the_references_token(seed, tied, temperature, top_k, top_p, min_p):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(300, generator=generator)
    logits[torch.rand(300, generator=generator) < 0.2] = -INF
    logits = logits.round() if tied else logits
    rows = [[temperature, top_k, top_p, min_p, torch.rand(1, generator=generator).item()]]
    assert draw(logits, rows) == draw(logits, rows, Ops)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "last"),
    [
        (0, 1, 0, 4),
        (2, 1, 0, 2),  # The tie is kept whole.
        (0, 0.39, 0, 0),
        (0, 0.41, 0, 2),
        (0, 0.81, 0, 3),
        (3, 0.45, 0, 0),  # Top-p is a share of what top-k kept.
        (0, 1, 0.3, 3),
    ],
)
def test_filters_end_where_they_are_defined_to(top_k, top_p, min_p, last):
    logits = torch.tensor([0.4, 0.2, 0.2, 0.15, 0.05, 0]).log()
    assert draw(logits, [[1, top_k, top_p, min_p, u] for u in (0, 1 - 2**-24)]) == [0, last]


def test_greedy_takes_the_lowest_id_among_equals():
    logits = torch.zeros(2, 310)[:, :300]
    logits[0, [299, 140, 135, 263]] = 1
    logits[1] = -5
    assert TritonSampling(torch.float32, CPU).sample(logits, None).tolist() == [135, 0]
    assert draw(logits[0], [[0, 3, 0.5, 0, 0.99]]) == [135]


def test_a_tiny_temperature_is_greedy():
    assert draw([1, 3, 2], [[1e-45, 0, 0.9, 0, 0.99]]) == [1]


@pytest.mark.parametrize("row", [[1, NAN, 2], [0, INF, 1], [-INF] * 3])
def test_a_row_with_nothing_to_draw_gives_minus_one_and_harms_no_other(row):
    logits = torch.tensor([row, [0, 50, 0], row])
    chosen = torch.tensor([[1, 2, 0.5, 0, 0.5], [1, 0, 1, 0, 0.5], [0, 0, 1, 0, 0]])
    ops = TritonSampling(torch.float32, CPU)
    assert ops.sample(logits, chosen).tolist() == ops.sample(logits, None).tolist() == [-1, 1, -1]


@pytest.mark.parametrize("spread", [pytest.param(0, marks=pytest.mark.slow), 0.3, 5])
@pytest.mark.parametrize(
    "filters",
    [(5, 1, 0), (5, 0.7, 0), (90, 1, 0), (90, 0.7, 0), (0, 0.7, 0), (90, 0.7, 0.6), (0, 1e-50, 0)],
)
def test_flat_and_peaked_rows_are_cut_alike(spread, filters):
    """A peaked row is settled among its best groups, and a flat one by passes over all of it."""
    logits = spread * torch.randn(300, generator=torch.Generator().manual_seed(1))
    rows = [[1, *filters, 0.613]]
    assert draw(logits, rows) == draw(logits, rows, Ops)


def test_edits_and_masks_have_the_references_bits_and_need_no_copy(monkeypatch):
    monkeypatch.setattr(kernels, "_EDIT_BLOCK", 16)
    monkeypatch.setattr(kernels, "_MASK_BLOCK", 128)
    for name, arguments in logit_changes(rows=4, vocabulary=300).items():
        logits = torch.randn(4, 310, generator=torch.Generator().manual_seed(0))[:, :300]
        wanted = getattr(Ops(torch.float32, CPU), name)(logits.clone(), *arguments)
        assert not wanted.equal(logits)
        assert getattr(TritonSampling(torch.float32, CPU), name)(logits, *arguments) is logits
        assert logits.equal(wanted), name


@pytest.mark.parametrize("ops", [Ops, TritonSampling])
def test_sampled_tokens_take_the_places_kept_for_them(ops):
    ids = torch.tensor([-3, 7, -1, 0, -2], dtype=torch.int32)
    ops(torch.float32, CPU).feed_tokens(ids, torch.tensor([11, -1, 13], dtype=torch.int32))
    assert ids.tolist() == [13, 7, 11, 0, 0]


def test_a_real_vocabulary(monkeypatch):
    for name, size in REAL_SIZES.items():
        monkeypatch.setattr(sampling, name, size)
    logits = 4 * torch.randn(49152 + 5, generator=torch.Generator().manual_seed(0))
    rows = [[0.8, 0, 0.95, 0, 0.6], [1, 40, 1, 0, 0.3]]
    assert draw(logits, rows) == draw(logits, rows, Ops)
