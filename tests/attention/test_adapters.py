"""The vendors' adapters, and what each backend refuses."""

import subprocess
import sys
import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from engine.plugin import Bucket
from engine.worker.attention.choice import choose_attention, refusal
from engine_attention import engine_attention_backends, flash_attention
from engine_attention.tuning import Tuner
from tests.attention import mla_stand_ins, stand_ins
from tests.attention.features import Comparison
from tests.support.attention import Sequences, check_prefill_mixed_and_decode, make_spec
from tests.support.interpreter import HostDevice

pytestmark = pytest.mark.usefixtures("interpreter")
BACKENDS = {backend.name: backend for backend in engine_attention_backends()}
T4, A100, H100, B200, RTX5090 = (
    {"vendor": "nvidia", "capability": capability}
    for capability in [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)]
)
MI250, MI300 = ({"vendor": "amd", "gfx": gfx} for gfx in ["gfx90a", "gfx942"])
FA2, FA3, FA4 = stand_ins.flash_attn_2(), stand_ins.flash_attn_3(), stand_ins.flash_attn_4()
FLASHINFER, AITER = stand_ins.flashinfer(), stand_ins.aiter()
OLD_AITER = stand_ins.aiter("aiter.ops.triton.unified_attention")
FLASH_MLA, FLASHINFER_MLA = mla_stand_ins.flash_mla(), mla_stand_ins.flashinfer_mla()
MLA = {"kind": "mla", "num_kv_heads": 1, "head_size": 576, "value_size": 512, "scale": 0.05}
SHARED = {"shared_pages": True, "block_copies": True}


@pytest.fixture
def machine(monkeypatch, pretend_gpu):
    """Call it with a GPU and the libraries that are installed."""

    def describe(gpu, *libraries, processors=1):
        pretend_gpu(processors=processors, **gpu)
        for library in FA2, FA3, FA4, FLASHINFER, AITER, OLD_AITER, FLASH_MLA, FLASHINFER_MLA:
            installed = library if library in libraries else None
            monkeypatch.setitem(sys.modules, library.__name__, installed)

    return describe


@pytest.mark.parametrize(
    ("name", "gpu", "library", "kv_dtype"),
    [
        ("flash_attn", A100, FA2, None),
        ("flash_attn", H100, FA3, None),
        ("flash_attn", B200, FA4, None),
        ("flashinfer", B200, FLASHINFER, None),
        ("aiter", MI300, AITER, "fp8"),
        pytest.param("flashinfer", H100, FLASHINFER, "fp8", marks=pytest.mark.slow),
        pytest.param("aiter", MI300, OLD_AITER, None, marks=pytest.mark.slow),
    ],
)
def test_matches_dense_attention(machine, name, gpu, library, kv_dtype):
    machine(gpu, library)
    spec = make_spec(dtype="bfloat16", kv_dtype=kv_dtype)
    sequences = check_prefill_mixed_and_decode(BACKENDS[name], spec)
    sequences.check_step([1], Bucket(4, 2, 1, 1, 48))


@pytest.fixture
def quick_writes(monkeypatch):
    """The interpreter is slow, and the kernel that writes has tests of its own."""

    def write_pages(keys, values, slots, key_pages, value_pages, compression):
        assert compression == 1
        pages = key_pages, value_pages
        size, live = pages[0].shape[1], slots >= 0
        for cache, new in zip(pages, (keys, keys if values is None else values), strict=True):
            cache[slots[live] // size, slots[live] % size] = new[live].to(cache.dtype)

    monkeypatch.setattr("engine_attention.paged.write_pages", write_pages)


def spec_with(changes):
    return replace(make_spec(2, 1, dtype="bfloat16"), **changes)


STANDARD = [
    ("flash_attn", A100, FA2),
    ("flash_attn", H100, FA3),
    ("flash_attn", B200, FA4),
    ("flashinfer", B200, FLASHINFER),
    ("flashinfer", H100, FLASHINFER),
    ("aiter", MI300, AITER),
]


@pytest.mark.parametrize(("name", "gpu", "library"), STANDARD)
@pytest.mark.parametrize("mask", ["window", "chunk", "encoder"])
def test_features_match_the_reference(machine, quick_writes, name, gpu, library, mask):
    machine(gpu, library)
    size = 256 if library is FA2 else 16
    changes = {
        "window": SHARED | {"window": 5, "soft_cap": 1.5, "sinks": library in (FA4, AITER)},
        "chunk": {"chunk": size, "block_copies": True},
        "encoder": {"kind": "encoder"},
    }[mask]
    if (name, mask) == ("aiter", "encoder"):
        assert "encoder" in refusal(BACKENDS[name], spec_with(changes), HostDevice())
        return
    context = 3 * size
    steps = [
        ([size + 5, 3], None),
        ([size - 2, 1, 2], Bucket(size + 3, 4, 1, size, context)),
        ([1, 1], Bucket(3, 3, 3, 1, context)),
    ]
    Comparison(BACKENDS[name], spec_with(changes), context).run(steps)


@pytest.mark.parametrize(
    ("name", "gpu", "library", "changes", "block_size"),
    [
        ("flash_attn_mla", H100, FA3, SHARED, 16),
        ("flashmla", H100, FLASH_MLA, SHARED, 64),
        ("flashinfer_mla", B200, FLASHINFER_MLA, SHARED, 64),
        ("cutlass_mla", B200, FLASHINFER_MLA, {"block_copies": True}, 128),
        ("flashmla_sparse", B200, FLASH_MLA, {"top_k": 4}, 64),
    ],
)
def test_mla_matches_the_reference(
    machine, quick_writes, monkeypatch, name, gpu, library, changes, block_size
):
    machine(gpu, library)
    monkeypatch.setattr("engine_attention.mla_attention._SPARSE_QUERIES", 4)
    comparison = Comparison(BACKENDS[name], spec_with(MLA | changes), context=256)
    assert comparison.attention.block_size == block_size
    assert comparison.attention.block_bytes == 2 * block_size * 576 * 2  # The latent, once.
    decode = [1, 1], Bucket(3, 3, 3, 1, 256)
    comparison.run([([5], None), ([1, 3, 1], Bucket(7, 4, 1, 4, 256)), decode, decode])


def test_reshaped_decodes_are_refilled_where_a_graph_captured_them(machine, quick_writes):
    machine(H100, FA3)
    comparison = Comparison(BACKENDS["flash_attn"], spec_with({"chunk": 16}))
    attention, bucket = comparison.attention, Bucket(3, 3, 3, 1, 48)
    attention.prepare(comparison.buffers.view(bucket).batch)  # Only padding, as in a capture.
    captured = attention.parts[0][1].device
    comparison.run([([20, 3], None), ([1, 1], bucket)])
    assert captured.seq_lens.tolist() == [5, 4, 0]
    assert captured.block_tables[:2, 0].tolist() == comparison.tables[[0, 1], [1, 0]].tolist()


def test_a_library_would_meet_other_layers_nans_if_left_to_itself(machine, quick_writes):
    machine(H100, FA3)
    comparison = Comparison(BACKENDS["flash_attn"], spec_with(SHARED))
    comparison.attention._stale_nans = False
    with pytest.raises(AssertionError, match="nan"):
        comparison.run()


def test_a_forced_backend_leaves_the_indexer_to_the_devices_list():
    device = HostDevice()
    device.attention_priority = lambda spec: ["reference"]
    indexer = spec_with({"kind": "indexer", "top_k": 4})
    assert (
        choose_attention(BACKENDS, indexer, device, "flashmla_sparse").backend.name == "reference"
    )


def test_sdpa_encodes_sequences_of_mixed_lengths():
    steps = [([9, 2, 13], None), ([4, 4], Bucket(10, 3, 1, 8, 48))]
    Comparison(BACKENDS["sdpa"], spec_with({"kind": "encoder"})).run(steps)


@pytest.mark.parametrize(
    ("name", "gpu", "library", "changes", "reason"),
    [
        ("flash_attn", H100, FA3, {"sinks": True}, "not installed (pip install flash-attn-4)"),
        ("flash_attn", A100, FA2, {"sinks": True}, "only FlashAttention 4"),
        ("flash_attn", A100, FA2, {"chunk": 64}, "not whole blocks of 256"),
        ("flashinfer", H100, FLASHINFER, {"lookahead": True}, "lookahead"),
        ("flashmla", H100, None, MLA, "deepseek-ai/FlashMLA"),
        ("flashmla", B200, FLASH_MLA, MLA, "capability 9.x"),
        ("flashmla", H100, FLASH_MLA, MLA | {"block_size": 16}, "block size of 64"),
        ("flashmla", H100, FLASH_MLA, MLA | {"value_size": 448}, "latent of 512"),
        ("flashmla_sparse", H100, FLASH_MLA, MLA, "only sparse"),
        ("flashinfer_mla", B200, FLASHINFER_MLA, MLA | {"block_size": 128}, "32 or 64"),
        ("flashinfer_mla", B200, FLASHINFER_MLA, MLA | {"num_heads": 96}, "96 heads"),
        ("cutlass_mla", B200, FLASHINFER_MLA, MLA | SHARED, "shared_pages"),
        ("triton_mla", H100, None, {"num_heads": 1}, "only MLA"),
        ("triton", H100, None, {"head_size": 640}, "up to 512"),
        ("sdpa", H100, None, {}, "only encoders"),
    ],
)
def test_refusals_of_features_say_why(machine, name, gpu, library, changes, reason):
    machine(gpu, library)
    assert reason in refusal(BACKENDS[name], spec_with(changes), HostDevice())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_harms_only_its_own_request(machine, bad):
    machine(MI300, AITER)
    sequences = Sequences(BACKENDS["aiter"], make_spec(2, 1), count=1, context=16)
    sequences.begin([4])
    queries, keys, values = sequences.inputs()
    values[3, 0, 5] = bad
    sequences.attention.write(1, keys, values)
    assert sequences.attention.forward(1, queries)[3].isnan().all()
    sequences.lens[:] = 0  # Another request takes the block.
    sequences.check_step([2])


def test_flashinfers_groups_share_a_workspace_while_any_of_them_lives(machine):
    machine(H100, FLASHINFER)
    device = HostDevice()
    groups = [BACKENDS["flashinfer"].create(spec_with({"window": n}), device) for n in (None, 5)]
    workspace = weakref.ref(groups[0]._workspace)
    assert groups[1]._workspace is workspace()
    del groups
    assert workspace() is None


def test_flashinfer_replans_into_the_buffers_that_a_graph_captured(machine):
    machine(H100, FLASHINFER)
    sequences = Sequences(BACKENDS["flashinfer"], make_spec(2, 1), count=3, context=32)
    attention, bucket = sequences.attention, Bucket(3, 3, 3, 1, 32)
    attention.prepare(sequences.buffers.view(bucket).batch)  # Only padding, as in a capture.
    ((captured, _),) = attention._plans.values()
    assert captured.graph
    sequences.check_step([16, 2, 3])
    sequences.check_step([1, 1], bucket)
    assert [wrapper for wrapper, _ in attention._plans.values()] == [captured]


@pytest.mark.parametrize(
    ("gpu", "kv_dtype", "prompt", "mixed"),
    [
        (H100, None, "fa3", ["fa2", "fa3", "fa3"]),
        (H100, "fp8", "fa2", ["fa2"]),
        (A100, None, "fa2", ["fa2"]),
    ],
)
def test_flashinfer_takes_hoppers_kernels_for_prompts(
    machine, quick_writes, gpu, kv_dtype, prompt, mixed
):
    machine(gpu, FLASHINFER)
    spec = make_spec(2, 1, kv_dtype=kv_dtype)
    sequences = Sequences(BACKENDS["flashinfer"], spec, count=3, context=96)

    def kernels(*counts):
        sequences.check_step(counts)
        return [wrapper.backend for wrapper, _ in sequences.attention._plans.values()]

    assert kernels(9, 3) == [prompt]
    assert kernels(1, 70, 5) == mixed
    assert kernels(4, 4) == kernels(1, 1, 1) == ["fa2"]  # Guessed tokens, and decodes.


@pytest.mark.parametrize(
    ("gpu", "changes", "bucket", "ours"),
    [
        (H100, {}, Bucket(3, 3, 3, 1, 1024), True),
        (H100, {}, Bucket(4, 4, 4, 1, 1024), False),  # Every processor has a head.
        (H100, {}, Bucket(3, 3, 3, 1, 512), False),
        (H100, {"window": 20}, Bucket(3, 3, 3, 1, 1024), False),
        (H100, {}, Bucket(80, 3, 3, 80, 1024), False),  # A prompt has tiles of its own.
        (B200, {}, Bucket(3, 3, 3, 1, 1024), False),
        pytest.param(H100, {}, Bucket(8, 3, 3, 4, 1024), True, marks=pytest.mark.slow),
        pytest.param(
            H100,
            SHARED | {"sinks": True, "window": 600, "soft_cap": 1.5},
            Bucket(3, 3, 3, 1, 1024),
            True,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_long_decodes_of_few_sequences_leave_flash_attention_4_on_hopper(
    machine, quick_writes, monkeypatch, gpu, changes, bucket, ours
):
    machine(gpu, FA4, processors=8)
    theirs, triton = (
        Mock(wraps=each) for each in (FA4.flash_attn_varlen_func, flash_attention.triton_attend)
    )
    monkeypatch.setattr(FA4, "flash_attn_varlen_func", theirs)
    monkeypatch.setattr(flash_attention, "triton_attend", triton)
    spec = replace(make_spec(4, 2, dtype="bfloat16"), **changes)
    comparison = Comparison(BACKENDS["flash_attn"], spec, context=1024)
    comparison.run([([40, 3], None)])
    theirs.reset_mock()
    comparison.step([min(bucket.query_len, 4), 1], bucket)
    assert (triton.call_count, theirs.call_count) == ((1, 0) if ours else (0, 1))


@pytest.mark.parametrize(
    ("name", "gpu", "library", "mixed"),
    [
        ("flash_attn", H100, FA3, True),
        ("flash_attn", H100, FA4, True),
        ("aiter", MI300, AITER, True),
        ("flash_attn", A100, FA2, False),
        ("flashinfer", B200, FLASHINFER, False),
    ],
)
def test_a_graph_may_hold_mixed_steps_if_their_layout_is_read_on_the_device(
    machine, quick_writes, name, gpu, library, mixed
):
    machine(gpu, library)
    sequences = Sequences(BACKENDS[name], make_spec(2, 1), count=3, context=48)
    attention, bucket = sequences.attention, Bucket(16, 4, 1, 16, 48)
    assert attention.capturable_mixed == mixed
    if mixed:
        attention.prepare(sequences.buffers.view(bucket).batch)  # Only padding, as in a capture.
        attention.prepare = lambda batch: None  # A replay runs what was captured.
        sequences.check_step([9, 2], bucket)
        sequences.check_step([1, 7, 5], bucket)


@pytest.mark.parametrize("name", BACKENDS)
def test_only_our_triton_kernels_serve_batch_invariant_results(machine, name):
    machine(MI300 if name == "aiter" else H100, FA3, FLASHINFER, AITER, FLASH_MLA)
    changes = MLA if "mla" in name else {"kind": "encoder"} if name == "sdpa" else {}
    device = HostDevice()
    device.tuner = Tuner(invariant=True)
    reason = refusal(BACKENDS[name], spec_with(changes), device)
    assert reason is None if name.startswith("triton") else "batch-invariant" in reason


def test_libraries_are_timed_by_their_versions_unless_they_are_slow_to_start(machine, monkeypatch):
    machine(H100, FA3, FLASHINFER)
    spec, device = make_spec(), HostDevice()
    for name, library in ("flash_attn", FA3), ("flashinfer", FLASHINFER):
        monkeypatch.setattr(library, "__version__", "7.7.7", raising=False)
        assert f"{library.__name__} 7.7.7" in BACKENDS[name].timing_key(spec, device)
    assert sys.modules["triton"].__version__ in BACKENDS["triton"].timing_key(spec, device)
    assert [BACKENDS[n].timing_key(spec, device) for n in ("flex", "reference")] == [None, None]
    assert BACKENDS["flashinfer"].compiles_slowly()
    ready = stand_ins.module("flashinfer_jit_cache", __spec__=object())
    monkeypatch.setitem(sys.modules, ready.__name__, ready)
    assert not BACKENDS["flashinfer"].compiles_slowly()


@pytest.mark.parametrize(
    ("gpu", "head_size", "adapter", "block_size"),
    [
        (A100, 128, "FlashAttention2", 256),
        (H100, 128, "FlashAttention3", 16),
        (B200, 128, "FlashAttention4", 16),
        (B200, 160, "FlashAttention2", 256),
        (RTX5090, 128, "FlashAttention2", 256),
    ],
)
def test_takes_the_best_flash_attention_for_the_gpu(machine, gpu, head_size, adapter, block_size):
    machine(gpu, FA2, FA3, FA4)
    attention = BACKENDS["flash_attn"].create(make_spec(head_size=head_size), HostDevice())
    assert (type(attention).__name__, attention.block_size) == (adapter, block_size)


@pytest.mark.parametrize(
    ("name", "gpu", "libraries", "spec", "reason"),
    [
        ("flash_attn", A100, [FA4], {}, "not installed (pip install flash-attn)"),
        ("flash_attn", B200, [], {}, "not installed (pip install flash-attn-4)"),
        ("flash_attn", T4, [FA2], {}, "compute capability 8.0"),
        ("flash_attn", A100, [FA2], {"block_size": 16}, "multiple of 256"),
        ("flash_attn", H100, [FA3], {"kv_dtype": "fp8"}, "fp8_kv"),
        ("flashinfer", H100, [], {}, "pip install flashinfer-python"),
        ("flashinfer", MI300, [FLASHINFER], {}, "NVIDIA"),
        ("flashinfer", A100, [FLASHINFER], {"kv_dtype": "fp8"}, "no fp8"),
        ("flashinfer", H100, [FLASHINFER], {"head_size": 80}, "head size 80"),
        ("aiter", MI300, [], {}, "github.com/ROCm/aiter"),
        ("aiter", MI250, [AITER], {}, "gfx942"),
        ("aiter", MI300, [AITER], {"dtype": "float32"}, "not float32"),
        ("triton", A100, [], {"kv_dtype": "fp8"}, "no fp8"),
        ("triton", MI250, [], {"kv_dtype": "fp8"}, "no fp8"),
        ("triton", {"vendor": "nvidia", "capability": (6, 1)}, [], {}, "capability 7.0"),
        ("flex", H100, [], {"block_size": 24}, "power of two"),
    ],
)
def test_refusals_say_why(machine, name, gpu, libraries, spec, reason):
    machine(gpu, *libraries)
    assert reason in refusal(BACKENDS[name], make_spec(**spec), HostDevice())


def test_triton_refuses_a_cpu_outside_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert refusal(BACKENDS["triton"], make_spec(), HostDevice()) == "it needs a GPU"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", "ImportError: undefined symbol"),
        ("import flashinfer_cubins", "No module named 'flashinfer_cubins'"),
    ],
)
def test_a_broken_install_is_not_called_missing(machine, monkeypatch, tmp_path, source, reason):
    machine(H100)
    (tmp_path / "flashinfer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flashinfer")
    assert reason in refusal(BACKENDS["flashinfer"], make_spec(), HostDevice())


def test_a_library_that_computes_something_else_is_passed_over(machine, monkeypatch):
    machine(H100, FA3, FLASHINFER)
    right = FA3.flash_attn_with_kvcache
    monkeypatch.setattr(
        FA3, "flash_attn_with_kvcache", lambda *a, **k: right(*a, **k | {"causal": False})
    )
    device = HostDevice()
    device.attention_priority = lambda spec: ["flash_attn", "flashinfer", "triton"]
    choice = choose_attention(BACKENDS, make_spec(), device)
    assert choice.backend.name == "flashinfer"
    assert "differs from the reference" in choice.refusals["flash_attn"]


def test_listing_the_backends_imports_neither_torch_nor_triton():
    code = (
        "import sys, engine_attention; engine_attention.engine_attention_backends();"
        "print({'torch', 'triton', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
