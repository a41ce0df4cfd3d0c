import math
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import report
from benchmarks.harness import real_size_tables, shapes
from benchmarks.harness.padding import write_padded
from tests.support.models import load_reference
from tests.support.published import PUBLISHED

MIB = 2**20


def results(ours=140, limit=400, peak=1650, start=4.9):
    row = {"limit": limit, "engine": {"median": ours}, "llama": {"median": 100}}
    return {
        "shape": "moe",
        "format": "Q4_K_M",
        "layers": 3,
        "rows": {"decode": row, "batch": row},
        "file_bytes": 1000 * MIB,
        "kv_tokens": 10,
        "kv_bytes": MIB,
        "ours": {"peak_bytes": peak * MIB, "start_seconds": start},
        "llama": {"peak_bytes": 1200 * MIB, "start_seconds": 2},
    }


def test_only_decode_may_meet_its_target_by_its_share_of_the_limit():
    table = real_size_tables.speed_table([results(), results(130), results(130, limit=140)])
    decode, batch = ([row[-1] for row in table.rows[first::2]] for first in (0, 1))
    assert decode == ["1.40x (1.4x: met)", "1.30x (1.4x: MISSED)", "1.30x (1.4x: met by the share)"]
    assert batch[-1] == "1.30x (3.5x: MISSED)"


def test_memory_and_start_are_judged_by_the_file_and_by_llama_server():
    table = real_size_tables.footprint_table([results(), results(peak=1670, start=5.1)])
    assert [(row[2], row[4]) for row in table.rows] == [
        ("1.65 (1.66: met)", "4.9 (5.0: met)"),
        ("1.67 (1.66: MISSED)", "5.1 (5.0: MISSED)"),
    ]


def test_the_headline_comes_from_the_real_sizes(tmp_path):
    host = {"logical_cores": 2, "processor": "EPYC", "system": "Linux"}
    peaks = {"read_bytes_per_second": 3e10, "ops_per_second": 4e11}
    saved = results() | {"benchmark": "real_sizes", "date": "2026", "host": host, "peaks": peaks}
    texts = report.blocks([saved | {"rounds": 1}], tmp_path)
    assert "Qwen3-30B-A3B, 3 of 48 layers, Q4_K_M | 140 (1.4x) | -" in texts["headline"][0]
    assert "30 GB/s and 400 GOP/s" in texts["real_sizes"][-1].replace("\n", " ")
    speeds, footprints, _ = texts["real_sizes"]
    assert "| 1.40x |" in speeds
    assert "| 1.65 " in footprints
    assert not re.search("target|MISSED|: met", speeds + footprints)


@pytest.mark.parametrize(("name", "model_type"), [("dense", "qwen3"), ("moe", "qwen3_moe")])
def test_a_shape_has_the_weights_that_transformers_gives_it(name, model_type):
    shape = shapes.SHAPES[name]
    config = AutoConfig.for_model(
        model_type,
        hidden_size=shape.hidden,
        num_hidden_layers=2,
        vocab_size=shapes.VOCABULARY,
        intermediate_size=shape.mlp,
        moe_intermediate_size=shape.mlp,
        head_dim=128,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    assert sum(map(math.prod, shapes.tensor_sizes(shape, 2).values())) == expected


@pytest.mark.parametrize(
    ("name", "model_type"), [("qwen3.5", "qwen3_5_text"), ("qwen3.5-moe", "qwen3_5_moe_text")]
)
def test_so_has_a_shape_with_the_delta_rule(name, model_type):
    shape = shapes.SHAPES[name]
    config = AutoConfig.for_model(
        model_type,
        hidden_size=shape.hidden,
        num_hidden_layers=4,
        vocab_size=shapes.VOCABULARY,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        linear_num_value_heads=shape.delta_heads,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    assert sum(map(math.prod, shapes.tensor_sizes(shape, 4).values())) == expected


@pytest.mark.parametrize("name", ["gemma4", "gemma4-moe"])
def test_so_has_a_shape_of_gemma_4(name):
    shape = shapes.SHAPES[name]
    published = PUBLISHED[shape.title.lower()] | {"num_hidden_layers": 8}
    config = AutoConfig.for_model(**published | {"vocab_size": shapes.VOCABULARY})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    sizes = shapes.tensor_sizes(shape, 8)
    del sizes["rope_freqs.weight"]
    assert sum(map(math.prod, sizes.values())) == model.num_parameters() + 8  # The layers' scalars.


@torch.no_grad()
def test_a_padded_model_computes_the_same_function(tiny_llama, tmp_path):
    write_padded(tiny_llama, tmp_path / "padded")
    model, padded = load_reference(tiny_llama), load_reference(tmp_path / "padded")
    assert {weight.shape[-1] % 256 for weight in padded.parameters()} == {0}
    ids = torch.arange(40)[None]
    torch.testing.assert_close(padded(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
