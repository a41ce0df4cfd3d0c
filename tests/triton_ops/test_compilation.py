"""The kernels compile for real GPUs, within their limits, and only once."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from engine.plugin import cache_folder
from tools.gpu_check.shapes import LAYERS

KIB = 1024
SHARED_MEMORY = {  # The most for one block of threads.
    "sm_75": 64 * KIB,
    "sm_80": 163 * KIB,
    "sm_89": 99 * KIB,
    "sm_90": 227 * KIB,
    "sm_100": 227 * KIB,
    "gfx90a": 64 * KIB,
    "gfx942": 64 * KIB,
}
SMALLER_GPUS = {"sm_75": "float16:float16", "sm_89": "bfloat16:bfloat16"}
HAVE_FP8 = ("sm_90", "sm_100", "gfx942")

# How often each kernel is compiled, over all the batches and contexts that a workload runs.
VARIANTS = {
    "attention": {
        "_rope": 2,
        "_write_pages": 1,
        "_rope_write_pages": 1,
    },
    "rows": {"_normalize": 3, "_gated_act": 4},
    "sample": dict.fromkeys(["_summarize", "_sample", "_edit", "_edit_from", "_mask", "_feed"], 1),
}


# The most for one kernel, in the workloads that run every tile that the tuner may try.
CANDIDATES = {"linear_tiles": 9, "dense": 17, "experts": 18}
# torch 2.11 brings the first.
OLDEST_AND_NEWEST = "3.6.0", "3.9.0"


def other_triton(version):
    """The folder of a Triton that is not the installed one. It is kept between runs."""
    folder = cache_folder("tests") / f"triton-{version}"
    if not (folder / f"triton-{version}.dist-info").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--upgrade", "--target", folder, f"triton=={version}"], check=True)
    return folder


def check(target, workloads, rootpath, version=None):
    command = [sys.executable, "-m", "tests.triton_ops.compile_for", target, *workloads]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    if version:
        environment["PYTHONPATH"] = str(other_triton(version))
    kernels = json.loads(subprocess.check_output(command, cwd=rootpath, env=environment))
    assert [k for k in kernels if k["spilled"] or k["shared"] > SHARED_MEMORY[target]] == []
    for workload in workloads:
        names = Counter(k["name"] for k in kernels if k["workload"] == workload)
        if workload.startswith("attention"):  # A tile for decodes, for prompts, and for both.
            assert 1 <= names.pop("attend") <= (1 if workload.endswith("invariant") else 3)
        if kind := VARIANTS.get(workload.partition(":")[0]):
            assert names == kind
        assert 0 < max(names.values()) <= CANDIDATES.get(workload.partition(":")[0], 4)
    assert not version or {k["triton"] for k in kernels} == {version}
    return kernels


def test_attention_of_an_8b_model_on_an_h100(pytestconfig):
    kernels = check("sm_90", ["attention:bfloat16:bfloat16:32:8:128"], pytestconfig.rootpath)
    assert all(k["pipelined"] for k in kernels if k["name"] == "attend")


@pytest.mark.slow
@pytest.mark.parametrize("target", SMALLER_GPUS)
def test_attention_fits_a_t4_and_a_desktop_card(pytestconfig, target):
    check(target, [f"attention:{SMALLER_GPUS[target]}:32:8:128"], pytestconfig.rootpath)


@pytest.mark.slow
@pytest.mark.parametrize("target", SMALLER_GPUS)
def test_gemma_4s_widest_heads_fit_them_too(pytestconfig, target):
    check(target, [f"attention:{SMALLER_GPUS[target]}:16:2:512"], pytestconfig.rootpath)


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in SHARED_MEMORY if name not in SMALLER_GPUS])
def test_every_kernel_of_an_8b_model(pytestconfig, target):
    workloads = [
        "attention:bfloat16:bfloat16:32:8:128",
        "attention:bfloat16:bfloat16:32:8:128:invariant",
        "attention:bfloat16:bfloat16:8:1:512",
        *["attention:bfloat16:fp8:32:8:128"] * (target in HAVE_FP8),
        "linear:bfloat16:int8:6144:4096",
        "linear:bfloat16:int4:4096:14336",
        "rows:bfloat16:4096:14336",
        "sample:128256",
        "layer:bfloat16:mla",  # The widest tile.
    ]
    check(target, workloads, pytestconfig.rootpath)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_other_kind_of_layer_at_a_real_models_shape(pytestconfig, target):
    workloads = [f"layer:bfloat16:{name}" for name in (*LAYERS, "modernbert", "mpnet")]
    check(target, workloads, pytestconfig.rootpath)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_tile_for_weights_at_their_stored_width(pytestconfig, target):
    shapes = "Q4_K:4096:4096", "NVFP4:28672:4096", "FP8_blocks:4096:14336"
    workloads = [f"linear_tiles:bfloat16:{shape}" for shape in shapes]
    kernels = check(target, workloads, pytestconfig.rootpath)
    if target in ("sm_80", "sm_90"):  # Weights are dequantised in registers.
        products = [k for k in kernels if k["name"] in ("_matvec", "_matmul")]
        assert [k for k in products if k["staged"] or not k["pipelined"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("version", OLDEST_AND_NEWEST)
def test_a_step_on_the_oldest_and_newest_triton(pytestconfig, version, target):
    workloads = [
        "attention:bfloat16:bfloat16:32:8:128",
        "dense:bfloat16",
        "experts:bfloat16:bfloat16",
        "experts:bfloat16:MXFP4",
        "linear:bfloat16:Q4_K:4096:4096",
        "linear:bfloat16:FP8_blocks:4096:14336",
        "rows:bfloat16:4096:14336",
        "sample:128256",
    ]
    check(target, workloads, pytestconfig.rootpath, version)
