"""The delta rule's families as they are published: in multimodal models, as GGUF, with adapters."""

from statistics import median

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineError, SamplingParams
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
from tests.support.gguf_families import convert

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
QWEN4 = {
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [1],
    "heads_per_ngram": 1,
    "hc_lowrank": 32,
}
QWEN4 |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 7}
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


def generated(path, **settings):
    with tiny_llm(path, max_model_len=128, **settings) as llm:
        return llm.generate([PROMPT], PARAMS)[0], llm.notes["weights"]


@pytest.mark.parametrize(
    ("family", "changes", "merged"),
    [
        ("qwen3_5_text", {"rope_parameters": ROPE}, True),
        ("qwen3_5_moe_text", {}, False),
        ("qwen3_next", {"mlp_only_layers": [], "norm_topk_prob": True}, False),
        ("qwen4_exp_text", QWEN4, True),
    ],
)
def test_a_gguf_file_matches_and_keeps_its_blocks(tmp_path, family, changes, merged):
    reference = load_eagerly(save_tiny(family, tmp_path, **changes))
    output, _ = generated(convert(tmp_path, tmp_path / "wide.gguf", merged=merged))
    assert_matches(output, reference)
    rounded, note = generated(convert(tmp_path, tmp_path / "narrow.gguf", "Q8_0", merged))
    assert "Q8_0 (as stored)" in note
    assert "quantised" not in note
    pairs = zip(PROMPT[1:], output.prompt_logprobs[1:], rounded.prompt_logprobs[1:], strict=True)
    # Rounding may change a token's experts, and so a few rows by a lot.
    assert median(abs(a[token].logprob - b[token].logprob) for token, a, b in pairs) < 0.1


def test_so_does_a_file_of_kimi_linear(tmp_path):
    path = convert(save_tiny("kimi_linear", tmp_path), tmp_path / "model.gguf")
    assert_matches(generated(path)[0], load_eagerly(tmp_path))


def test_workers_share_out_the_heads_of_a_gguf_file(tmp_path):
    """Each has three of the six, so its two key heads do not come round evenly."""
    path = convert(save_tiny("qwen3_5_text", tmp_path), tmp_path / "model.gguf")
    assert_matches(generated(path, tensor_parallel_size=2)[0], load_eagerly(tmp_path))


def test_an_adapter_fits_a_gguf_file_or_is_refused(tmp_path):
    folder = save_tiny("qwen3_5_text", tmp_path / "model")
    path = convert(folder, tmp_path / "model.gguf")
    reference = save_adapter(folder, tmp_path / "inputs", target_modules=r".*\.in_proj\w*")
    with tiny_llm(path, lora_modules=[f"tuned={tmp_path / 'inputs'}"]) as llm:
        assert_matches(llm.generate([PROMPT], PARAMS, lora_request="tuned")[0], reference)
    save_adapter(folder, tmp_path / "outputs", target_modules=["out_proj"])
    with pytest.raises(EngineError, match=r"linear_attn\.out_proj.*merge it"):
        tiny_llm(path, lora_modules=[f"tuned={tmp_path / 'outputs'}"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"prism.hadamard.version": 1}, "rotated"), ({"ssm.state_size": 16}, "192 rows, not 160")],
)
def test_a_gguf_file_that_would_be_misread_is_refused(tmp_path, keys, message):
    with pytest.raises(EngineError, match=message):
        tiny_llm(convert(save_tiny("qwen3_5_text", tmp_path), tmp_path / "model.gguf", **keys))


def test_qwen4s_n_grams_stop_at_the_end_of_a_document(tmp_path):
    """Its table is saved whole here, and its steps are cut next to the ends."""
    reference = load_eagerly(
        save_tiny(
            "qwen4_moe_text",
            tmp_path / "cut",
            ngram_size=4,
            ple_conv_kernel_size=4,
            ple_embed_dim=48,
        )
    )
    reference.save_pretrained(tmp_path / "whole", save_original_format=False)
    end = SIZES["eos_token_id"]
    prompt = [7, 8, end, 9, 10, 11, end, end, 12, 13, end, 14, 15, 16, 17, 18, 19, 20, 21]
    for settings in {"max_num_batched_tokens": 3}, {"attention_backend": "reference"}:
        with tiny_llm(tmp_path / "whole", **settings) as llm:
            assert_matches(llm.generate([prompt], PARAMS)[0], reference)
