import pytest

from engine import EngineError
from tests.support.families import assert_parity, save_tiny, tiny_llm
from tests.support.tier import save_shrunken

FAMILIES = ["qwen2", "qwen3", "phi3", "smollm3", "gpt2", "mixtral"]


@pytest.mark.parametrize(
    "family", ["qwen3_moe", *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES)]
)
def test_a_family_with_plain_attention_matches_transformers(family, tmp_path):
    plain = {"use_sliding_window": False, "sliding_window": None} if family == "smollm3" else {}
    assert_parity(save_tiny(family, tmp_path, **plain), platform="xla", max_num_seqs=3)


@pytest.mark.slow
def test_a_traced_model_matches_transformers(tmp_path):
    assert_parity(save_shrunken("glm4", tmp_path), platform="xla", max_num_seqs=3)


def test_a_family_that_needs_more_is_refused_by_feature(tmp_path):
    with pytest.raises(EngineError, match=r"xla: it lacks the feature .*window"):
        tiny_llm(save_tiny("gemma2", tmp_path), platform="xla")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "mamba2"])
def test_the_reference_attention_runs_between_compiled_sections(family, tmp_path):
    settings = {"platform": "xla", "attention_backend": "reference", "max_num_seqs": 3}
    assert_parity(save_tiny(family, tmp_path), **settings)
