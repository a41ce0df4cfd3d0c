"""Qwen3.5 as it is published: inside a multimodal model, and with adapters."""

import pytest
import torch
from safetensors.torch import load_file

from engine import SamplingParams
from tests.support.adapters import save_adapter
from tests.support.checkpoints import rewrite
from tests.support.families import (
    SIZES,
    TINY_FAMILIES,
    assert_matches,
    assert_parity,
    load_eagerly,
    save_tiny,
    shake,
    tiny_llm,
)

pytestmark = pytest.mark.slow

PROMPT = list(range(5, 65))
PARAMS = SamplingParams(max_tokens=3, logprobs=3, prompt_logprobs=3, ignore_eos=True, seed=0)
ROPE = {
    "rope_type": "default",
    "rope_theta": 1e3,
    "partial_rotary_factor": 0.5,
    "mrope_interleaved": True,
    "mrope_section": [3, 3, 2],
}
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
TOWER |= {"out_hidden_size": SIZES["hidden_size"], "num_position_embeddings": 16}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_of_a_multimodal_checkpoint_matches(tmp_path, family):
    """Its experts are in stacks, and a layer that predicts further tokens is stored beside it."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = SIZES | TINY_FAMILIES[f"{family}_text"] | {"rope_parameters": dict(ROPE)}
    torch.manual_seed(0)
    settings = AutoConfig.for_model(family, text_config=text, vision_config=dict(TOWER))
    shake(model := AutoModelForImageTextToText.from_config(settings).eval())
    model.save_pretrained(tmp_path / "saved", save_original_format=False)
    tensors = load_file(tmp_path / "saved/model.safetensors") | {"mtp.fc.weight": torch.ones(2)}
    assert any(name.endswith("experts.gate_up_proj") for name in tensors) == ("moe" in family)
    assert_parity(rewrite(tmp_path / "saved", tmp_path / "published", tensors), reference=model)


def test_heads_of_the_published_sizes_match(tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    folder = save_tiny("qwen3_5_text", tmp_path, tie_word_embeddings=True, **sizes)
    with tiny_llm(folder, max_num_batched_tokens=37) as llm:
        [output] = llm.generate([PROMPT], PARAMS)
    assert_matches(output, load_eagerly(folder))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_an_adapter_may_change_every_projection(tmp_path, family):
    folder = save_tiny(family, tmp_path / "model")
    reference = save_adapter(folder, tmp_path / "adapter", target_modules=r".*attn\.\w*proj\w*")
    with tiny_llm(folder, lora_modules=[f"tuned={tmp_path / 'adapter'}"]) as llm:
        [output] = llm.generate([PROMPT], PARAMS, lora_request="tuned")
    assert_matches(output, reference)
