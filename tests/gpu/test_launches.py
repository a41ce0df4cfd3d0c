"""What a step launches on a stand-in for a GPU, and how often the host waits for it."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from engine_triton.vendor import GpuOptions
from tests.support import toy_device, toy_scenarios
from tests.support.families import save_tiny

slow = pytest.mark.slow
OWN_KERNELS = {"platform_options": GpuOptions(batch_invariant=True)}


@pytest.fixture(scope="module")
def child():
    with ProcessPoolExecutor(1, get_context("spawn"), toy_device.install) as pool:
        yield pool


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("qwen3_moe", {"mlp_only_layers": []}, {}),
        pytest.param("llama", {}, {}, marks=slow),
        pytest.param("llama", {}, {"quantization": "int4"}, marks=slow),
        pytest.param("qwen3", {}, OWN_KERNELS, marks=slow),
        pytest.param("mixtral", {}, OWN_KERNELS, marks=slow),
        pytest.param("gpt_oss", {}, {}, marks=slow),
    ],
)
def test_a_step_is_one_graph_of_12_launches_a_layer(child, tmp_path, family, config, settings):
    seen = []
    for layers in 2, 4:
        folder = save_tiny(family, tmp_path / str(layers), num_hidden_layers=layers, **config)
        seen.append(child.submit(toy_scenarios.launches, folder, settings).result())
    for step in "decode", "mixed", "guesses":
        (few, *_), (more, graphs, outside, waits) = (each[step] for each in seen)
        each_layer = (more - few) / 2
        assert 6 <= each_layer <= 12, step
        assert more - 4 * each_layer <= 8, step  # The embedding, the logit rows and the head.
        assert (graphs, waits) == (1, 1), step
        assert outside <= 5, step  # The upload, the sampling and the copy back.
