"""The shared GPU device and graph wrapper, and core's runner, on a stand-in for a GPU."""

import inspect
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from engine.plugin import Bucket, Config, DeviceInfo, EngineError, Limits, Placement
from engine.scheduler import Sampling, Scheduler
from engine_attention.hardware import Gpu
from engine_cuda.platform import CudaPlatform
from engine_rocm.platform import RocmPlatform
from engine_triton.graphs import DeviceGraphs
from engine_xpu.platform import XpuPlatform
from tests.support import toy_device, toy_scenarios
from tests.support.constraints import NoRepeats
from tests.support.families import load_eagerly, save_tiny
from tests.support.models import load_reference, reference_logprobs
from tests.support.predictors import NARROW, Checkpoint
from tests.support.steps import start


@pytest.fixture(scope="module")
def on_toy():
    with ProcessPoolExecutor(1, get_context("spawn"), toy_device.install) as child:
        yield lambda function, *args, **kwargs: child.submit(function, *args, **kwargs).result()


def prompts(*lengths):
    return [np.random.default_rng(length).integers(300, size=length).tolist() for length in lengths]


@pytest.mark.parametrize(
    ("expression", "syncs"),
    [
        ("(x + 1).sum()", 0),
        ("x[0].item()", 1),
        ("x.cpu()", 1),
        ("x.tolist()", 1),
        ("x[x > 0]", 1),
        ("torch.ones(3).to(x.device)", 1),
        ("x.copy_(torch.ones(3), non_blocking=True)", 1),
    ],
)
def test_stand_in_counts_every_kind_of_wait(on_toy, expression, syncs):
    assert on_toy(toy_scenarios.syncs_of, expression) == syncs


def test_stand_in_refuses_mixed_devices(on_toy):
    with pytest.raises(RuntimeError, match="same device"):
        on_toy(toy_scenarios.syncs_of, "x + torch.ones(3)")


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu])
def test_stand_in_offers_nothing_that_the_real_runtimes_lack(module):
    own = {"submit", "wait", "allocate"}
    for name, method in vars(toy_device.Runtime).items():
        if not name.startswith("_") and name not in own:
            arguments = list(inspect.signature(method).parameters.values())[1:]
            required = [None for argument in arguments if argument.default is argument.empty]
            named = {a.name: None for a in arguments if a.default is not a.empty}
            inspect.signature(getattr(module, name)).bind(*required, **named)


@pytest.mark.parametrize(
    ("settings", "how"),
    [
        ({}, "toy graphs for 4 sizes of step up to 16, with attention outside them except in"),
        pytest.param(
            {"attention_backend": "reference"},
            "up to 16, with attention outside them;",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"attention_backend": "triton"}, "Triton on toy; toy graphs", marks=pytest.mark.slow
        ),
    ],
)
def test_runner_waits_once_a_step_and_matches_transformers(on_toy, tiny_llama, settings, how):
    asked = zip(prompts(3, 9, 12, 5, 2), (9, 3, 6, 4, 8), strict=True)
    requests = [(prompt, Sampling(max_tokens=count, logprobs=2)) for prompt, count in asked]
    seen = on_toy(toy_scenarios.generate, tiny_llama, requests, settings)

    reference = load_reference(tiny_llama)
    for (prompt, sampling), tokens, logprobs in zip(
        requests, seen["tokens"], seen["logprobs"], strict=True
    ):
        expected = reference_logprobs(reference, prompt + tokens)[len(prompt) - 1 : -1]
        assert len(tokens) == sampling.max_tokens
        assert tokens == expected.argmax(1).tolist()
        np.testing.assert_allclose(logprobs, expected.max(1), atol=1e-4)
    assert set(seen["syncs"]) == {1}
    # While the host reads one step's tokens, the next step is already on the device.
    assert seen["steps_ahead"] == len(seen["syncs"]) - 1
    assert how in seen["notes"]["kernels"]
    assert seen["replays"] >= len(seen["syncs"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend"), [("granitemoehybrid", "triton"), ("deepseek_v32", "triton_mla")]
)
def test_states_experts_and_sparse_keys_replay_in_graphs(on_toy, tmp_path, family, backend):
    save_tiny(family, tmp_path)
    prompt, sampling = [7, 8, 9], Sampling(max_tokens=3, logprobs=1)
    settings = {"attention_backend": backend, "max_num_seqs": 1, "kv_cache_memory_bytes": 2**22}
    seen = on_toy(toy_scenarios.generate, tmp_path, [(prompt, sampling)], settings)
    expected = reference_logprobs(load_eagerly(tmp_path), prompt + seen["tokens"][0])[2:-1]
    np.testing.assert_allclose(seen["logprobs"][0], expected.max(1), atol=1e-3)
    # In a step with a prompt, each of the two indexers runs between graphs.
    assert (set(seen["syncs"]), seen["replays"]) == ({1}, 5 if family == "deepseek_v32" else 3)


@pytest.mark.slow
def test_a_predictor_guesses_in_graphs_as_it_does_eagerly(on_toy, tmp_path):
    folder = Checkpoint("glm4_moe", tmp_path).folder
    requests = [([7, 8, 9], Sampling(max_tokens=8, logit_bias=NARROW))]
    settings = {"speculative_config": {"method": "mtp"}, "kv_cache_memory_bytes": 2**22}
    settings |= {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    replayed, eager = (
        on_toy(toy_scenarios.generate, folder, requests, settings | {"enforce_eager": each})
        for each in (False, True)
    )
    assert replayed["replays"] > eager["replays"] == 0
    assert replayed["tokens"] == eager["tokens"]
    assert replayed["guesses"] == eager["guesses"] > (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full_and_piecewise", "full"])
def test_compiled_graphs_are_captured_again_after_sleep(on_toy, tiny_llama, tmp_path, mode):
    on_toy(toy_scenarios.keep_code_in, tmp_path)
    settings = {"compile": True, "compile_backend": "eager", "graph_mode": mode}
    settings |= {"attention_backend": "triton", "kv_cache_memory_bytes": 2**20}
    settings |= {"max_num_seqs": 2, "max_num_batched_tokens": 4}
    (prompt,), sampling = prompts(7), Sampling(max_tokens=2, logprobs=1)
    seen = on_toy(toy_scenarios.generate, tiny_llama, [(prompt, sampling)], settings, [1])
    expected = reference_logprobs(load_reference(tiny_llama), prompt + seen["tokens"][0])[6:-1]
    np.testing.assert_allclose(seen["logprobs"][0], expected.max(1), atol=1e-4)
    assert max(seen["syncs"]) == 1
    assert seen["replays"] == 3 if mode == "full" else seen["replays"] > 3


def test_sleep_frees_the_device_and_graphs_follow_the_new_memory(on_toy, tiny_llama):
    requests = [(prompts(5)[0], Sampling(max_tokens=4, logprobs=1))]
    settings = {"max_num_seqs": 1, "kv_cache_memory_bytes": 2**20}
    seen = on_toy(toy_scenarios.generate, tiny_llama, requests, settings, [1, 2])
    expected = reference_logprobs(load_reference(tiny_llama), requests[0][0] + seen["tokens"][0])
    np.testing.assert_allclose(seen["logprobs"][0], expected[4:-1].max(1), atol=1e-4)
    assert seen["replays"] == 5 + 3  # For the prompt, each write and attention ends a graph.
    assert max(seen["memory_asleep"]) < 0.05


@pytest.mark.parametrize(
    ("steps", "settings", "logprobs"),
    [
        (4, {}, 0),
        pytest.param(100, {"max_model_len": 104}, None, marks=pytest.mark.slow),
        pytest.param(3, {"attention_backend": "triton"}, 0, marks=pytest.mark.slow),
    ],
)
def test_penalties_and_grammars_add_no_step_and_no_wait(
    on_toy, tiny_llama, steps, settings, logprobs
):
    drawn = Sampling(max_tokens=steps, temperature=0.9, top_k=40, top_p=0.9, seed=3)
    penalised = replace(drawn, repetition_penalty=1.3, frequency_penalty=0.7, logit_bias={7: 2.0})
    scored = replace(penalised, logprobs=logprobs, prompt_logprobs=logprobs)
    grammars = [None, None, *(NoRepeats(load_reference(tiny_llama).vocab_size) for _ in range(2))]
    greedy = Sampling(max_tokens=steps)
    samplings = drawn, scored, greedy, penalised
    requests = list(zip(prompts(4, 2, 3, 2), samplings, grammars, strict=True))
    seen = on_toy(toy_scenarios.generate, tiny_llama, requests, settings)

    executor = start(tiny_llama, dtype="float32", kv_cache_memory_bytes=2**20)
    scheduler = Scheduler(executor.capacity, executor.submit)
    on_host = [toy_scenarios.sequence_of(*request) for request in requests]
    for sequence in on_host:
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    executor.close()
    assert seen["tokens"] == [sequence.output_ids for sequence in on_host]
    wanted = [each.logprob for each in on_host[1].logprobs]
    np.testing.assert_allclose(seen["logprobs"][1], wanted, atol=1e-4)
    assert (seen["syncs"], seen["steps_ahead"]) == ([1] * steps, steps - 1)


def test_transfers_keep_their_order_and_wait_only_for_themselves(on_toy):
    syncs, first, still_queued, second = on_toy(toy_scenarios.transfers)
    assert (syncs, first, second) == (0, [0, 1, 2], [10, 11, 12])
    assert still_queued == 2


@pytest.mark.parametrize(
    ("situation", "mib"),
    [
        ({"enforce_eager": True}, 128 - 20 - 8),
        ({}, 128 - 20 - 2 * 8),
        ({"used_by_others": 90}, 128 - 20 - 2 * 8),
        ({"used_by_others": 150}, 512 - 150 - 256 - 512 // 16 - 20 - 2 * 8),
    ],
)
def test_cache_gets_the_share_less_weights_and_the_measured_peak(on_toy, situation, mib):
    assert on_toy(toy_scenarios.budget_mib, 20, 8, gpu_memory_utilization=0.25, **situation) == mib


@pytest.mark.parametrize(
    ("situation", "fix"),
    [
        ({"work": 8, "gpu_memory_utilization": 0.05}, "Raise --gpu-memory-utilization"),
        ({"work": 8, "used_by_others": 300}, "Free some of its memory"),
        ({"work": 500}, "Lower --max-num-batched-tokens"),
    ],
)
def test_too_little_memory_names_the_fix(on_toy, situation, fix):
    with pytest.raises(EngineError, match=fix):
        on_toy(toy_scenarios.budget_mib, 20, **situation)


def test_unified_memory_follows_the_host_and_leaves_it_a_tenth(on_toy):
    assert on_toy(toy_scenarios.unified_budget_mib, 600) == 500


@pytest.mark.parametrize(("unified", "mib"), [(True, 500), (False, 128 - 20 - 2 * 8)])
def test_driver_that_cannot_count_free_memory_still_gets_a_cache(on_toy, unified, mib):
    assert on_toy(toy_scenarios.budget_mib_without_a_count, unified) == mib


def test_closing_a_faulted_device_keeps_the_first_error(on_toy):
    with pytest.raises(EngineError, match="the first error"):
        on_toy(toy_scenarios.close_after_a_fault)


def test_graphs_replay_on_new_inputs_into_one_buffer(on_toy):
    assert on_toy(toy_scenarios.capture, "x * 2") == ([[0, 2, 4, 6], [0, 2]], True)


def test_step_that_waits_cannot_be_captured(on_toy):
    with pytest.raises(EngineError, match=r"(?s)is capturing.*--enforce-eager"):
        on_toy(toy_scenarios.capture, "x * x[0].item()")


@pytest.mark.parametrize("seqs", [1, 3, 64, 100, 256, 2000])
def test_every_step_has_a_bucket_with_little_padding(seqs):
    graphs = DeviceGraphs(Mock(), Mock(), Mock(), [], Mock())
    buckets = graphs.buckets(limits := Limits(8000, seqs, 4096, 9000))
    assert all(Bucket.largest(limits).holds(bucket) for bucket in buckets)
    assert len(buckets) < 100
    for batch in range(1, seqs + 1):
        padded = min(b.tokens for b in buckets if b.holds(Bucket(batch, batch, batch, 1, 9000)))
        assert padded - batch <= max(7, batch // 4)
    for tokens in range(2, 8001, 7):
        step = Bucket(tokens, min(tokens, seqs), min(tokens, 4096), tokens, 9000)
        assert min(b.tokens for b in buckets if b.holds(step)) - tokens <= max(15, tokens // 8)


def test_platforms_and_kernels_agree_on_each_gpus_fp8():
    for major, minor in ((7, 5), (8, 6), (8, 9), (9, 0), (10, 0), (12, 1)):
        gpu = DeviceInfo("", details={"compute_capability": f"{major}.{minor}"})
        fp8 = CudaPlatform().abilities(gpu).fp8
        assert (fp8 and getattr(torch, fp8)) == Gpu("nvidia", 1, (major, minor)).fp8
    for gfx in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"):
        fp8 = RocmPlatform().abilities(DeviceInfo("", details={"architecture": gfx})).fp8
        assert (fp8 and getattr(torch, fp8)) == Gpu("amd", 1, gfx=gfx).fp8


def test_a_new_vendor_needs_no_details_and_counts_as_a_gpu(on_toy):
    assert on_toy(toy_scenarios.open_new_vendor) == ("Triton on Toy", "other")


def test_a_verdict_on_no_devices_is_absent():
    assert XpuPlatform().verdict([], []).status == "absent"


def test_missing_collectives_are_named(on_toy):
    with pytest.raises(EngineError, match="built without toyccl"):
        on_toy(toy_scenarios.communicate)


GPU = DeviceInfo("Some GPU", details={"architecture": "gfx942", "compute_capability": "9.0"})
PLATFORMS = [
    (CudaPlatform, "cuda", "nccl"),
    (RocmPlatform, "cuda", "nccl"),
    (XpuPlatform, "xpu", "xccl"),
]


@pytest.mark.parametrize(("platform", "device_type", "collectives"), PLATFORMS)
def test_platform_opens_its_own_runtime(monkeypatch, platform, device_type, collectives):
    opened = Mock()
    monkeypatch.setattr("engine_triton.device.GpuDevice", opened)
    platform().open(Placement(GPU), Config(""))
    api = opened.call_args.args[0]
    assert (api.device_type, api.collectives) == (device_type, collectives)
    assert torch.distributed.Backend.default_device_backend_map[device_type] == collectives
    runtime = torch.get_device_module(device_type)
    assert api.new_graph.__module__ == runtime.graph.__module__
    inspect.signature(runtime.graph).bind(None, pool=None, stream=None, **api.capture_options)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("platform", [CudaPlatform, RocmPlatform, XpuPlatform])
def test_gpu_that_torch_cannot_open_is_an_error_for_the_user(platform):
    with pytest.raises(EngineError, match="cannot use Some GPU"):
        platform().open(Placement(GPU), Config(""))
