"""The kit passes a plugin that is right, and names the culprit in each that is not."""

import re

import pytest

from engine_conformance import check_platform

pytestmark = pytest.mark.usefixtures("faulty_plugin")
slow = pytest.mark.slow


def slowly(*values):
    return pytest.param(*values, marks=slow)


def check(fault, only, **settings):
    defaults = {"dtype": "float32", "quantization": "none", "quick": True}
    return check_platform("faulty", faulty_fault=fault, only=only, **defaults | settings)


@pytest.mark.slow
def test_a_plugin_with_no_fault_passes_the_quick_check():
    checks = ["detection", "ops", "sampling", "attention", "replay", "model"]
    report = check("none", checks, dtype="bfloat16", quantization=["none", "int8"])
    assert report.ok, report.to_text()
    assert {result.check for result in report.results if result.status == "passed"} == set(checks)


@slow
def test_a_plugin_with_no_fault_passes_the_whole_check_in_every_dtype():
    report = check_platform("faulty")
    assert report.ok, report.to_text()
    unrun = {result.name for result in report.results if result.status == "not run"}
    assert unrun == {"elsewhere"}


@pytest.mark.parametrize(
    ("fault", "only", "culprits", "words"),
    [
        ("fetch converts", "detection", {"upload and fetch"}, "turns int32 into float32"),
        ("interleaved rope", "ops", {"rope"}, r"rope\(float32\[5, 3, 80\]"),
        ("ragged tail", "ops", {"linear"}, r"weight\[75, 104\]"),
        ("ignored strides", "ops", {"linear"}, "on strided inputs: the result is nan"),
        ("rounded blocks", "ops", {"pack_stored Q6_K"}, r"pack_stored\(Q6_K\).unpack\(\) is"),
        ("zero points off by one", "ops", {"pack_quantized"}, r"with zero points\).unpack\(\) is"),
        ("narrow from the start", "ops", {"narrow"}, r"^narrow\(float32\[3, 77\], 5, 38\)"),
        slowly("pieces sorted by kind", "ops", {"pack_stored mixed"}, "Q6_K, FP8, MXFP4"),
        slowly("last among equals", "ops", {"top_k"}, "result 1 is"),
        slowly("absent expert computed", "ops", {"segment_linear"}, ", not 0 "),
        ("wrong gelu", "ops", {"unary"}, r"\('gelu', "),
        ("fixed eps", "ops", {"rms_norm"}, "0.001"),
        ("write past the row", "ops", {"rms_norm"}, "to the guard beside it"),
        ("shared scratch", "ops", {"gated_act"}, "overwrites the result of the call before"),
        ("crash", "ops", {"gated_act"}, r"ZeroDivisionError: no tiles \(.*faulty_device.py:\d+\)"),
        ("ignored token mask", "sampling", {"mask_logits"}, "not -inf"),
        ("masks whole words", "sampling", {"mask_logits"}, "to the guard beside it"),
        ("top-k off by one", "sampling", {"sample"}, "top-k [13]"),
        ("ignored min-p", "sampling", {"sample"}, "min-p 0.05"),
        ("padding writes KV", "attention", {"faulty"}, "passes without padding rows"),
        ("reads past the length", "attention", {"faulty"}, r"without NaN in unwritten slots\."),
        ("ignored causal mask", "attention", {"faulty"}, "without several new tokens in a seq"),
        ("sorted blocks", "attention", {"faulty"}, r"passes without shuffled blocks\."),
        ("unshifted softmax", "attention", {"faulty"}, r"passes without very large scores\."),
        ("unrotated keys", "attention", {"faulty"}, r"passes without the fused rope_write_kv\."),
        ("wrong layer", "attention", {"faulty"}, "layer 1: attend.*one plain token at a time"),
        ("counts on room", "attention", {"faulty"}, "a cache of one block.*more tokens than"),
        ("misspelt backend", "model", {"start"}, "no attention backend accepts"),
        slowly(
            "averaged sum", "collectives", {"all_reduce and all_gather"}, "^all_reduce of float32"
        ),
    ],
)
def test_a_fault_fails_its_check_and_is_named(fault, only, culprits, words):
    report = check(fault, only)
    assert not report.ok
    assert {failure.name for failure in report.failures} == culprits
    assert all(re.search(words, failure.detail) for failure in report.failures), report.to_text()


DENSE = "against eager"
LEARNED, EXPERTS = f"{DENSE}, learned positions", f"{DENSE}, experts"


@pytest.mark.parametrize(
    ("fault", "op", "places"),
    [
        ("replay ignores the row stride", "rms_norm", {}),
        ("replay loses a view's offset", "narrow", {}),
        ("stale length", None, dict.fromkeys((DENSE, LEARNED, EXPERTS), "layer 0, attend")),
        slowly(
            "replay reshapes in place",
            "reshape",
            dict.fromkeys((DENSE, LEARNED, EXPERTS), "layer 0, reshape"),
        ),
        slowly("replay keeps its first experts", "segment_linear", {}),
        slowly("replay swaps outputs", "add_rms_norm", {}),
        slowly("replay joins backwards", "concat", {}),
        slowly(
            "fusion drops bias", "linear", dict.fromkeys((DENSE, LEARNED), "layer 0, linear (qkv)")
        ),
        slowly("fusion drops positions", None, {LEARNED: "the embedding, binary"}),
        slowly(
            "stale positions",
            None,
            {
                DENSE: "layer 0, rope_write_kv",
                LEARNED: "the embedding, take_rows",
                EXPERTS: "layer 0, rope_write_kv",
            },
        ),
    ],
)
def test_a_fault_of_replay_is_put_down_to_one_op_and_found_in_each_model(fault, op, places):
    found = {failure.name: failure.detail for failure in check(fault, "replay").failures}
    assert found.keys() == {op, *places} - {None}, found
    assert op is None or found[op].startswith(f"{op}(")
    for model, place in places.items():
        assert found[model].startswith(f"The first to differ from eager is {place}. ")


@pytest.mark.parametrize(
    "fault",
    ["interleaved rope", "padding writes KV", "ignored causal mask", "stale length", "ragged tail"],
)
@pytest.mark.slow
def test_the_loosest_tolerances_still_catch_faults(fault):
    only = {"interleaved rope": "model", "stale length": "replay", "ragged tail": "ops"}
    quantization = "none" if fault not in only else "int8"
    report = check(fault, only.get(fault, "attention"), dtype="bfloat16", quantization=quantization)
    assert report.failures


@pytest.mark.parametrize(
    ("fault", "only", "words"),
    [
        ("lost tile", "ops", r"linear\(float32\[131, 104\]"),
        slowly("swapped nibbles", "ops", r"^pack_stored\(NVFP4\).unpack\(\) is"),
        slowly("one scale a row", "ops", r"^pack_stored\(FP8 in blocks\)"),
        slowly(
            "kernel's zero points off by one",
            "ops",
            r"^pack_quantized\(symmetric 8 bits\), in linear",
        ),
        ("short context", "attention", r"lengths \[513.*passes with short sequences"),
    ],
)
def test_a_fault_of_large_sizes_needs_the_whole_check(fault, only, words):
    assert check(fault, only).ok
    (failure,) = check(fault, only, quick=False).failures
    assert re.search(words, failure.detail)


@pytest.mark.parametrize(
    ("limit", "status"), [("no collectives", "declined"), ("room for one worker", "not run")]
)
def test_two_ranks_are_not_forced_on_a_platform_that_serving_would_not_give_two(limit, status):
    results = check(limit, "collectives").results
    assert [result.status for result in results if result.check == "collectives"] == [status]


def test_a_router_is_held_to_float32_in_a_narrower_model():
    (failure,) = check("narrow router", "ops", dtype="bfloat16").failures
    assert failure.detail.startswith("linear(float32[19, 104], weight[12, 104]")


@slow
def test_a_weight_must_come_back_from_offload_as_it_was():
    failures = check("offload rounds", "ops").failures
    assert {"pack", "pack_quantized"} <= {failure.name for failure in failures}
    assert all(failure.detail.startswith("after offload") for failure in failures)


def test_coarse_quantisation_is_the_fault_of_pack_and_not_of_linear():
    (failure,) = check("coarse weights", "ops", quantization="int8").failures
    assert (failure.name, failure.variant) == ("pack", "float32+int8")


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("interleaved rope", "layer 0, rope_write_kv"),
        ("swapped halves", "layer 0, gated_act"),
        ("no shift", "layer 0, layer_norm (norm)"),
        ("reversed expert weights", "layer 0, weighted_sum"),
        ("ragged tail", "layer 0, linear (down)"),
        ("wrong layer", "layer 1, attend"),
        ("ignored causal mask", "layer 0, attend"),  # The worker refuses to start on this one.
    ],
)
@pytest.mark.slow
def test_the_model_check_names_the_first_layer_and_op_to_diverge(fault, place):
    failures = check(fault, "model").failures
    assert failures
    assert all(f"The first to diverge is {place}:" in failure.detail for failure in failures)


def test_the_model_check_does_not_blame_an_op_for_a_fault_of_replay():
    failures = check("stale positions", "model").failures
    assert [f.name for f in failures] == [
        *("batching", "chunking", "preemption", "prefix reuse"),
        *("batching, learned positions", "batching, experts"),
    ]
    assert all("see the replay" in failure.detail for failure in failures)
