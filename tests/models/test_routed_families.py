"""The routed families' other settings, and those that transformers has under other names."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineError
from engine.models.builder.parts import Parts
from engine.models.builder.shard import Shard, Share
from engine.models.registry import decoder_spec
from tests.support.checkpoints import rewrite
from tests.support.families import (
    assert_parity,
    load_eagerly,
    save_tiny,
    tiny_config,
    tiny_llm,
)
from tests.support.gguf_families import convert
from tests.support.wrapped_families import STEP, save_kimi, save_step
from tests.support.wrong_values import assert_wrong_values_are_only_refused

DENSE = ["linear_attention", "mlp", "linear_attention", "full_attention"]
VARIANTS = {
    "nemotron of odd sizes, with no latent": (
        "nemotron_h",
        {"moe_latent_size": None, "moe_intermediate_size": 40, "n_group": 2, "topk_group": 1},
    ),
    "lfm2 with no correction": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_match_transformers(tmp_path, variant):
    family, config = VARIANTS[variant]
    assert_parity(save_tiny(family, tmp_path, **config), model_impl="native")


@pytest.mark.slow
def test_a_dense_nemotron_may_write_1e308_for_no_limit(tmp_path):
    changes = {"layers_block_type": DENSE, "time_step_limit": [0.02, 1e30], "mlp_bias": True}
    saved = save_tiny("nemotron_h", tmp_path / "saved", **changes)
    tensors = load_file(saved / "model.safetensors")
    folder = rewrite(saved, tmp_path / "published", tensors, time_step_limit=[0.02, 1e308])
    assert_parity(folder, reference=load_eagerly(saved), enforce_eager=True)


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    folder = tmp_path_factory.mktemp("step")
    return folder, save_step(folder)


@pytest.mark.slow
@pytest.mark.parametrize("written_by", ["transformers", "its makers"])
def test_step_matches_transformers(step, tmp_path, written_by):
    folder, reference = step
    if written_by == "its makers":
        folder = rewrite(
            folder, tmp_path, load_file(folder / "model.safetensors"), text_config=STEP
        )
    assert_parity(folder, reference=reference)
    with tiny_llm(folder) as llm:
        assert "each step replayed in one native call" in llm.notes["kernels"]


@pytest.mark.slow
def test_steps_three_stacks_are_shared_out(step):
    folder, reference = step
    assert_parity(folder, reference=reference, tensor_parallel_size=2)


@pytest.mark.slow
def test_steps_stacks_keep_their_fp8(step, tmp_path):
    folder, stored = step[0], load_file(step[0] / "model.safetensors")
    plain = dict(stored)
    for name in [name for name in stored if ".moe." in name and "_proj" in name]:
        scales = torch.linspace(1e-3, 2e-3, len(stored[name]))[:, None, None]
        stored[name] = (stored[name] / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], plain[name] = scales, stored[name].float() * scales
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    quantized = rewrite(folder, tmp_path / "fp8", stored, quantization_config=config)
    reference = type(step[1]).from_pretrained(rewrite(folder, tmp_path / "plain", plain))
    assert_parity(quantized, reference=reference)
    with tiny_llm(quantized) as llm:
        assert "FP8 (as stored)" in llm.notes["weights"]


@pytest.mark.slow
def test_steps_gguf_file_matches_transformers(step, tmp_path):
    folder, reference = step
    save_file(load_file(folder / "model.safetensors"), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(STEP | {"model_type": "step3p5"}))
    assert_parity(convert(tmp_path, tmp_path / "model.gguf"), reference=reference)


@pytest.mark.slow
def test_kimis_text_model_matches_transformers(tmp_path):
    assert_parity(tmp_path, reference=save_kimi(tmp_path))


@pytest.mark.slow
def test_mimo_is_a_qwen2_with_more_layers(tmp_path):
    qwen = save_tiny("qwen2", tmp_path / "qwen")
    tensors = load_file(qwen / "model.safetensors")
    tensors["model.mtp_layers.0.input_proj.weight"] = torch.ones(2)
    names = {"architectures": ["MiMoForCausalLM"], "model_type": "mimo"}
    assert_parity(rewrite(qwen, tmp_path / "mimo", tensors, **names), reference=load_eagerly(qwen))


def test_layers_that_share_a_selection_stay_in_one_stage_and_store_its_keys_once():
    kinds = ["full", "shared", "shared", "shared", "full", "shared"]
    changes = {"num_hidden_layers": 6, "indexer_types": kinds, "mlp_layer_types": None}
    spec = decoder_spec(tiny_config("glm_moe_dsa") | changes)

    def caches(rank, size):
        spec.build(parts := Parts("float32", 128, Shard(pipeline=Share(rank, size))))
        return [cache.spec.kind for cache in parts.caches if cache.local]

    assert caches(0, 2) == ["indexer", *["mla"] * 4]
    assert caches(1, 2) == ["indexer", *["mla"] * 2]
    with pytest.raises(EngineError, match="at most 2 stages"):
        caches(0, 3)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, r"= '\?'"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window = 8"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 3}, "needs an indexer of its own"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type = 'per_head'"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "only full attention"),
        ("mimo_v2_flash", {"add_full_attention_sink_bias": True}, "add_full_attention_sink_bias"),
    ],
)
def test_a_value_that_is_not_implemented_is_refused_by_name(family, changes, message):
    with pytest.raises(EngineError, match=message):
        decoder_spec(tiny_config(family) | changes)


def test_no_wrong_value_in_a_step_config_gives_anything_but_a_refusal():
    assert_wrong_values_are_only_refused(STEP | {"architectures": ["Step3p5ForCausalLM"]}, STEP)
