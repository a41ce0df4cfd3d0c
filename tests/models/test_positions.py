"""Rotary positions against transformers: on three axes, and over part of a head."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch

from engine import EngineError
from engine.models.families import DECODERS, qwen
from engine.models.families.rope import read_rope
from engine.models.registry import decoder_spec
from engine.plugin.plan import POSITION_OFFSETS
from tests.support.families import SIZES, VOCAB, assert_parity, save_random, shake
from tests.support.steps import score, start

TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2}
WIDE = TOWER | {"intermediate_size": 16, "out_hidden_size": 64}
MODELS = {
    "qwen2_vl": ([2, 3, 3], {}, TOWER | {"embed_dim": 16}),
    "qwen2_5_vl": ([3, 1, 4], {}, WIDE),
    "qwen3_vl": ([9, 4, 3], {"head_dim": 32}, WIDE | {"deepstack_visual_indexes": [0]}),
}
XLA = {"platform": "xla", "max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 64}
slow = pytest.mark.slow


def save(kind, folder):
    from transformers import AutoConfig, AutoModelForImageTextToText

    sections, text, tower = MODELS[kind]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    text = SIZES | text | {"rope_parameters": rope}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=dict(tower))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        shake(model := AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2_vl", {}),
        ("qwen3_vl", {}),
        pytest.param("qwen3_vl", XLA, marks=slow),
        pytest.param("qwen2_5_vl", {"enforce_eager": True}, marks=slow),
        pytest.param("qwen3_vl", {"compile": True, "compile_backend": "eager"}, marks=slow),
    ],
    ids=str,
)
def test_each_axis_rotates_its_own_pairs(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    reference, random = save(kind, tmp_path / "model"), np.random.default_rng(0)
    sequences = [random.integers(VOCAB, size=length).tolist() for length in (50, 9)]
    places = [random.integers(60, size=(3, len(tokens))) for tokens in sequences]
    offsets = {
        name: [(own[axis] - np.arange(own.shape[1])).astype(np.int32) for own in places]
        for axis, name in enumerate(POSITION_OFFSETS)
    }
    small = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 20}
    small |= {} if "platform" in settings else {"cpu_threads": 1}
    with closing(start(tmp_path / "model", **small, **settings)) as executor:
        assert settings or "one native call" in executor.capacity.notes["kernels"]
        chunk = min(16, executor.capacity.limits.max_logit_rows // len(sequences))
        scores = score(executor, sequences, chunk, token_inputs=offsets)
    for tokens, own, ours in zip(sequences, places, scores, strict=True):
        ids = torch.tensor([tokens])
        with torch.no_grad():
            logits = reference(
                ids, attention_mask=torch.ones_like(ids), position_ids=torch.tensor(own)[:, None]
            ).logits
        theirs = logits[0].log_softmax(1)[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@slow
@pytest.mark.parametrize("kind", MODELS)
def test_text_matches_transformers(tmp_path, kind):
    assert_parity(tmp_path, reference=save(kind, tmp_path))


def flat_config(**rope):
    """As transformers 4 wrote Qwen2-VL's."""
    name = "Qwen2VLForConditionalGeneration"
    return SIZES | {"architectures": [name], "rope_scaling": {"type": "mrope", **rope}}


@slow
def test_a_config_of_one_level_reads_as_the_nested_one(tmp_path):
    save("qwen2_vl", tmp_path)
    nested = json.loads((tmp_path / "config.json").read_text())
    flat = flat_config(mrope_section=[2, 3, 3]) | {"rope_theta": 100.0, "dtype": "float32"}
    assert decoder_spec(flat) == decoder_spec(nested)


@pytest.mark.parametrize("sections", [None, [2, 3], [2, 3, 4], [2, "3", 3]], ids=str)
def test_sections_that_do_not_fit_a_head_are_refused(sections):
    with pytest.raises(EngineError, match="mrope_section"):
        decoder_spec(flat_config(mrope_section=sections))


@slow
def test_a_heads_norm_follows_the_order_of_partial_rope(tmp_path, monkeypatch):
    def dense_glm(config):
        return qwen.qwen3(config, rope=read_rope(config, 16, partial=True))

    monkeypatch.setitem(DECODERS, "Glm4MoeForCausalLM", dense_glm)
    save_random("glm4_moe", tmp_path, head_dim=16, use_qk_norm=True, first_k_dense_replace=2)
    assert_parity(tmp_path, model_impl="native")
