from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.plugin import Bucket
from engine_attention.backends import TritonBackend
from engine_attention.tuning import Tuner
from tests.attention.features import Comparison
from tests.support.attention import Sequences, check_prefill_mixed_and_decode, make_spec
from tests.support.dense_attention import Contexts, spec_of
from tests.support.interpreter import HostDevice

pytestmark = pytest.mark.usefixtures("interpreter")
slow = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "spec",
    [
        make_spec(dtype="bfloat16"),
        make_spec(heads=1, kv_heads=1, head_size=24, dtype="float32", block_size=5),
        pytest.param(make_spec(heads=20, kv_heads=1, head_size=8), marks=slow),
        pytest.param(make_spec(heads=7, kv_heads=1, head_size=256, block_size=1), marks=slow),
        pytest.param(make_spec(heads=8, head_size=128, block_size=256), marks=slow),
    ],
    ids=lambda spec: f"{spec.num_heads}x{spec.head_size}-{spec.dtype}",
)
def test_matches_dense_attention(spec):
    check_prefill_mixed_and_decode(TritonBackend(), spec)


@pytest.mark.parametrize(
    ("gpu", "stored"),
    [
        ({"vendor": "nvidia", "capability": (9, 0)}, torch.float8_e4m3fn),
        ({"vendor": "amd", "gfx": "gfx942"}, torch.float8_e4m3fnuz),
    ],
)
def test_fp8_cache_is_the_gpus_own_type_and_saturates(pretend_gpu, gpu, stored):
    pretend_gpu(processors=1, **gpu)
    spec = make_spec(heads=2, kv_heads=1, head_size=16, dtype="bfloat16", kv_dtype="fp8")
    sequences = Sequences(TritonBackend(), spec, count=1, context=16)
    attention = sequences.attention
    assert attention.block_bytes == 2 * 2 * 16 * 16
    sequences.check_step([9])
    sequences.check_step([1])

    huge = torch.full((1, 1, 16), 1e4, dtype=torch.bfloat16)
    attention.write(1, huge, -huge)
    keys, values = (pages[0, 9, 0] for pages in attention.pages(1))
    assert keys.dtype == stored
    assert keys.float().tolist() == (-values.float()).tolist() == [torch.finfo(stored).max] * 16


@pytest.fixture
def merges(pretend_gpu, monkeypatch):
    """How many parts each merge had, on a GPU with a few processors."""
    from engine_attention import attention_kernel

    pretend_gpu("nvidia", 4, capability=(9, 0))
    counts, merge = [], attention_kernel.merge_parts

    def counting(first, count, row, *rest):
        if row.handle.data[0] == 0:
            counts.append(int(count.handle.data[0]))
        return merge(first, count, row, *rest)

    monkeypatch.setattr(attention_kernel, "merge_parts", counting)
    return counts


def test_splits_follow_the_real_lengths_and_not_the_bucket(merges):
    contexts = Contexts(spec_of(2, 1, 16, "float16"), [1100, 40], CPU)
    contexts.check([(1, 39, 40)], tokens=2, seqs=2)
    assert merges == []
    contexts.check([(1, 39, 40), (0, 519, 520)], tokens=3, seqs=3)
    assert merges == [4]
    contexts.check(
        [(0, 382, 386), (1, 0, 40)], tokens=64, seqs=64, query_len=64
    )  # Beside a prompt.
    assert merges == [4, 3]
    contexts.check([(0, 1060, 1100)], tokens=64, seqs=64, query_len=64)
    assert merges == [4, 3, 4]


def test_programs_take_more_work_when_there_is_more_than_programs(merges):
    contexts = Contexts(spec_of(2, 2, 16, "float16"), [9], CPU)
    contexts.check([(0, stop - 1, stop) for stop in range(1, 10)])


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    "features",
    [
        {"window": 700, "sinks": True, "soft_cap": 3.0, "lookahead": True},
        {"chunk": 1024, "partial": True},
        {"kind": "mla", "value_size": 8, "top_k": 300},
    ],
    ids=lambda features: "-".join(features),
)
@slow
def test_split_keys_are_merged_with_every_feature(merges, features, invariant):
    contexts = Contexts(spec_of(2, 1, 16, "float16", **features), [900, 40], CPU, Tuner(invariant))
    contexts.check([(1, 39, 40), (0, 899, 900)], tokens=3, seqs=3)
    assert len(merges) > 0
    contexts.check([(0, 890, 900), (1, 0, 3)], tokens=30, seqs=4)


@pytest.mark.parametrize("features", [{}, pytest.param({"window": 600}, marks=slow)])
def test_invariant_bits_depend_on_neither_splits_nor_chunks(
    merges, pretend_gpu, monkeypatch, features
):
    # NumPy's sums depend on where a row is in the matrix, and a GPU's do not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[..., None] * b).sum(1, dtype=dtype))
    spec = spec_of(2, 1, 16, "float32", **features)
    split = Contexts(spec, [790], CPU, Tuner(invariant=True))
    decoded = split.attend([(0, 769, 770)])
    split.check([(0, 769, 770)], decoded)
    assert merges == [2 if features else 3]
    pretend_gpu("nvidia", 1, capability=(9, 0))
    whole = Contexts(spec, [790], CPU, Tuner(invariant=True))
    chunk = whole.attend([(0, 764, 776)])
    assert len(merges) == 1
    assert torch.equal(chunk[5:6], decoded)


def test_tiles_are_timed_on_a_step_of_their_own(pretend_gpu, monkeypatch, tmp_path):
    from engine_attention import attention_tiles, triton_attention

    pretend_gpu("nvidia", 1, capability=(9, 0))
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(attention_tiles, "_EXAMPLE_CONTEXT", 20)
    launches, launch = [], triton_attention._launch

    def noting(cache, call, tile):
        launch(cache, call, tile)
        launches.append((tile, call.arrays.seq_lens.tolist(), bool(call.out.abs().sum() > 0)))

    def last_is_fastest(runs):
        return [run() or -index for index, run in enumerate(runs)]

    monkeypatch.setattr(triton_attention, "_launch", noting)
    tuner = Tuner(stopwatch=last_is_fastest, seconds=60)
    contexts = Contexts(spec_of(2, 1, 16, "float16"), [5], CPU, tuner)
    with tuner.measuring():
        contexts.attend([(0, 0, 0)], tokens=1, query_len=1)
    *timed, step = launches
    assert len(timed) > 1
    assert [each[1:] for each in timed] == [([20], True)] * len(timed)
    assert step == (timed[-1][0], [0], False)


def test_takes_heads_of_up_to_512():
    spec = spec_of(2, 1, 512, "float16")
    assert TritonBackend().refusal(spec, HostDevice()) is None
    assert "up to 512" in TritonBackend().refusal(replace(spec, head_size=520), HostDevice())
    Contexts(spec, [20], CPU).check([(0, 10, 20)])


def test_the_cache_is_divided_for_a_device_that_refuses_large_allocations(monkeypatch):
    spec, zeros = replace(make_spec(2, 1, 16), block_copies=True), torch.zeros
    limit = 10 * 16 * 16 * 2 * 3  # Three of the four planes, of ten blocks each.

    def refusing(*shape, **options):
        made = zeros(*shape, **options)
        if made.dtype == torch.uint8 and made.dim() == 3 and made.nbytes > limit:
            raise torch.OutOfMemoryError("too large for one allocation")
        return made

    monkeypatch.setattr(torch, "zeros", refusing)
    with pytest.raises(torch.OutOfMemoryError):
        Comparison(TritonBackend(), spec)
    monkeypatch.setattr(HostDevice, "largest_allocation", limit)
    comparison = Comparison(TritonBackend(), spec).run()  # Blocks go out and come back too.
    assert [x.untyped_storage().nbytes() for x in comparison.attention.pages(1)] == [
        limit,
        limit // 3,
    ]


def test_lengths_come_from_the_device_alone():
    sequences = Sequences(TritonBackend(), make_spec(2, 1, 16), count=2, context=32)
    sequences.fill([20, 3])
    sequences.begin([1, 1], Bucket(2, 2, 2, 1, 32))
    attention = sequences.attention
    attention.prepare(replace(attention.batch, host=None))
    queries, keys, values = sequences.inputs()
    attention.write(1, keys, values)
    sequences.check(attention.forward(1, queries))
    assert attention.capturable


def test_padding_rows_and_other_layers_are_not_written():
    sequences = Sequences(TritonBackend(), make_spec(2, 1, 16), count=2, context=16)
    sequences.begin([3], Bucket(8, 2, 1, 8, 16))
    ones = torch.ones(8, 1, 16, dtype=torch.float16)
    sequences.attention.write(1, ones, ones)
    assert [int((pages == 1).sum()) for pages in sequences.attention.pages(1)] == [3 * 16] * 2
    assert not any(pages.any() for pages in sequences.attention.pages(0))


@slow
def test_finds_its_sequence_among_hundreds():
    sequences = Sequences(TritonBackend(), make_spec(1, 1, 16), count=260, context=4)
    sequences.check_step([1] * 257 + [3, 1, 2])
