"""The Triton ops and attention as a platform, under the conformance kit."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from engine import SamplingParams
from engine_conformance import check_platform
from tests.support.families import assert_matches, load_eagerly, save_tiny, tiny_llm
from tests.support.models import load_reference, reference_logprobs
from tests.support.pooling import MODERN
from tests.support.pooling import save_tiny as save_encoder
from tests.support.steps import score, start
from tests.support.tier import save_shrunken

_FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
DELTA = {
    "qwen3_5_text": _FEW_HEADS,
    "qwen4_moe_text": _FEW_HEADS | {"ple_layer_ids": [1], "hc_count": 2},
    "kimi_linear": {"linear_attn_config": {"num_heads": 1, "head_dim": 16}},
}


@pytest.fixture(autouse=True)
def installed(interpreter, tmp_path, monkeypatch):
    metadata = tmp_path / "interpreted-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: interpreted\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[engine.plugins.v1]\ninterpreted = interpreted_plugin\n"
    )
    for folder in (tmp_path, Path(__file__).parent / "plugin"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


def passed(**scope):
    report = check_platform("interpreted", quick=True, **scope)
    assert report.ok, report.to_text()
    return {(result.check, result.name) for result in report.results if result.status == "passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "atol"),
    [("glm4", "float32", 1e-3), ("dots1", "float32", 1e-3), ("gemma", "bfloat16", 0.2)],
)
def test_a_traced_model_generates_as_transformers_does(tmp_path, kind, dtype, atol):
    folder = save_shrunken(kind, tmp_path / kind)
    settings = {"max_model_len": 32, "max_num_batched_tokens": 6, "max_num_seqs": 2}
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=5)
    with tiny_llm(folder, platform="interpreted", dtype=dtype, **settings) as llm:
        assert "traced" in llm.notes["model code"]
        (output,) = llm.generate([{"prompt_token_ids": list(range(5, 12))}], params)
    assert_matches(output, load_eagerly(folder), atol)


def test_a_tiny_model_scores_as_transformers_does(tiny_llama):
    tokens = [5, 299, 17, 0, 42]
    with closing(start(tiny_llama, platform="interpreted", max_model_len=32)) as executor:
        assert executor.capacity.notes["attention"] == "triton"
        (scores,) = score(executor, [tokens], chunk=3)
    expected = reference_logprobs(load_reference(tiny_llama), tokens)[range(4), tokens[1:]]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "gpt_oss",
        "gemma3n_text",
        "gemma4_text",
        "deepseek_v32",
        "deepseek_v4",
        "granitemoehybrid",
        "nemotron_h",
        "mimo_v2_flash",
    ],
)
def test_other_kinds_of_layer_generate_as_transformers_does(tmp_path, family):
    folder = tmp_path / family
    save_tiny(family, folder)
    settings = {"max_model_len": 32, "max_num_batched_tokens": 6, "max_num_seqs": 2}
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=5)
    with tiny_llm(folder, platform="interpreted", **settings) as llm:
        (output,) = llm.generate([{"prompt_token_ids": list(range(5, 15))}], params)
    assert_matches(output, load_eagerly(folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", DELTA)
def test_the_delta_rules_families_generate_as_transformers_does(tmp_path, family):
    """The prompt is a chunk and a few tokens more."""
    small = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = save_tiny(family, tmp_path / family, **small, **DELTA[family])
    settings = {"max_model_len": 32, "max_num_batched_tokens": 17, "max_num_seqs": 2}
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=5)
    with tiny_llm(folder, platform="interpreted", **settings) as llm:
        (output,) = llm.generate([{"prompt_token_ids": list(range(5, 24))}], params)
    assert_matches(output, load_eagerly(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "config"), [("MPNet", {}), ("ModernBert", MODERN)])
def test_encoders_classify_as_transformers_does(tmp_path, family, config):
    import torch
    from transformers import AutoModelForSequenceClassification

    name, tokens = f"{family}ForSequenceClassification", list(range(5, 20))
    folder = save_encoder(tmp_path / family, name, **config, vocab_size=200)
    with tiny_llm(
        folder, platform="interpreted", max_model_len=16, max_num_batched_tokens=16
    ) as llm:
        [output] = llm.classify([{"prompt_token_ids": tokens}])
    with torch.no_grad():
        logits = AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([tokens]))
    np.testing.assert_allclose(output.outputs.probs, logits.logits[0].softmax(0), atol=1e-4)


def test_ops_conform():
    assert ("ops", "linear") in passed(only=["ops"], dtype=["float16"])


@pytest.mark.slow
def test_a_quantised_model_generates():
    done = passed(only=["sampling", "model"], dtype=["bfloat16"], quantization=["int4"])
    assert {("sampling", "sample"), ("model", "batching"), ("model", "preemption")} <= done
