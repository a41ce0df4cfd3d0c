"""What is settled for models of real size, before any weight is read."""

from contextlib import closing

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine import EngineError
from engine.discovery import load_plugins
from engine.executor.device_choice import choose_device
from engine.models.builder.parts import Parts
from engine.models.builder.shard import Shard
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.plugin import Config
from engine.worker.memory import shortfall
from engine.worker.setup import build_setup
from tests.support.published import BILLIONS, PUBLISHED, save_config


@pytest.fixture
def settled(tmp_path):
    def run(name, rank=0, **settings):
        plugins, folder = load_plugins(), save_config(name, tmp_path)
        choice = choose_device(plugins, Config(str(folder), platform="cpu", **settings))
        config, backends = choice.config, plugins.attention_backends
        with closing(choice.open()) as device:
            shard = Shard.of_rank(config, rank)
            return build_setup(config, [Checkpoint(folder)], device, backends, shard)

    return run


def least_filled(cache):
    """The share of a page that the emptiest table of KV uses."""
    used = dict.fromkeys((i for i, kind in enumerate(cache.tables) if not kind.recurrent), 0)
    for group in cache.groups:
        if group.addressing.table in used and not group.addressing.logit_rows:
            used[group.addressing.table] += group.attention.block_bytes * group.addressing.split
    return min(used.values(), default=cache.page_bytes) / cache.page_bytes


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * n.startswith(("deepseek", "gemma-4")))
        for n in PUBLISHED
    ],
)
def test_the_weights_are_as_large_as_published_and_pages_are_well_filled(settled, name):
    setup = settled(name)
    assert setup.weight_bytes / 2e9 == pytest.approx(BILLIONS[name], rel=0.03)
    # 26B-A4B's 25 windowed layers go in threes, but for two tables of two.
    assert least_filled(setup.cache) >= (0.66 if name == "gemma-4-26b-a4b" else 0.75)


def test_a_short_block_does_not_take_a_page_that_would_hold_a_state(settled):
    assert least_filled(settled("granite-4-h-tiny", block_size=32).cache) > 0.95


@pytest.mark.parametrize("name", ["gemma-3-1b", "granite-4-h-tiny", "gpt-oss-20b"])
def test_workers_with_unequal_shares_agree_on_the_tables(settled, name):
    sizes = {"tensor_parallel_size": 3, "pipeline_parallel_size": 2}
    caches = [settled(name, rank, **sizes).cache for rank in (0, 2, 4)]
    assert len({(cache.tables, cache.page_tokens) for cache in caches}) == 1


def test_an_indexer_refuses_context_parallelism(settled, monkeypatch):
    monkeypatch.setitem(PUBLISHED["deepseek-v3.2"], "num_hidden_layers", 1)
    with pytest.raises(EngineError, match=r"indexer layers.*--decode-context-parallel-size"):
        settled("deepseek-v3.2", decode_context_parallel_size=2)


def test_the_tables_of_positions_count_as_memory(settled):
    assert settled("llama-4-scout").limits.max_model_len == 2**20
    setup = settled("llama-4-scout", max_model_len=10 << 20)
    config = Config("", kv_cache_memory_bytes=2**30)
    assert shortfall(config, setup, setup.weight_bytes + (7 << 30)) is None
    reason = shortfall(config, setup, setup.weight_bytes + (2 << 30))
    assert "5.0 GiB for its tables" in reason
    assert "lower --max-model-len" in reason


@pytest.mark.parametrize(("name", "size"), [("llama-4-scout", 128), ("deepseek-v3", 64)])
def test_scaled_rope_has_transformers_angles_far_into_the_context(name, size):
    values = PUBLISHED[name]
    theirs = AutoConfig.for_model(**values | {"rope_scaling": dict(values["rope_scaling"])})
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs, "cpu")
    angles = torch.outer(torch.arange(20_000.0), frequencies)
    table = read_rope(HfConfig(values), size).build(Parts("float32", 20_000), size).table.make(None)
    right = torch.cat([angles.cos(), angles.sin()], 1) * magnitude
    torch.testing.assert_close(table, right, rtol=0, atol=1e-3)
