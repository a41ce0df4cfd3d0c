"""Gemma 4 as it is published: the first releases' keys, wide heads, and quantised experts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import SamplingParams
from tests.support.families import (
    WINDOW,
    assert_matches,
    assert_parity,
    load_eagerly,
    save_random,
    save_tiny,
    tiny_llm,
)

pytestmark = pytest.mark.slow

A4B = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": WINDOW,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
"""26B-A4B's kind of layers, with its head sizes."""


def publish(folder, tensors, **outer):
    """Write it as the text model of a multimodal checkpoint, with the first releases' keys."""
    text = json.loads((folder / "config.json").read_text()) | A4B
    del text["per_layer_config"]
    names = {name.replace("model.", "model.language_model."): x for name, x in tensors.items()}
    save_file(names | {"model.audio_tower.weight": torch.ones(2)}, folder / "model.safetensors")
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | outer))


def calm(folder):
    """Scores are not scaled down, so wide heads need the small query norms of real models."""
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: x / 16 if "q_norm" in name else x for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def test_the_published_layout_and_head_sizes_match_transformers(tmp_path):
    tensors = calm(save_random("gemma4_text", tmp_path, **A4B))
    reference = load_eagerly(tmp_path).double().float()  # No longer a view of the file.
    publish(tmp_path, tensors)
    assert_parity(tmp_path, reference=reference, kv_cache_memory_bytes=64 << 20)


def test_nvfp4_experts_are_stored_one_by_one_and_kept_so(tmp_path):
    tensors, exact = calm(save_random("gemma4_text", tmp_path, **A4B)), {}
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels, random = torch.cat([levels, -levels]), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".experts." in name]:
        codes = torch.randint(16, tensors.pop(name).shape, generator=random, dtype=torch.uint8)
        exact[name] = levels[codes.long()] / 32
        stem, _, parts = name.removesuffix("_proj").rpartition(".")
        for expert, matrix in enumerate(codes):
            for part, rows in zip(parts.split("_"), matrix.chunk(1 + ("_" in parts)), strict=True):
                own, scales = f"{stem}.{expert}.{part}_proj", torch.ones_like(rows[:, ::16])
                tensors[f"{own}.weight"] = rows[:, ::2] | rows[:, 1::2] << 4
                tensors[f"{own}.weight_scale"] = scales.to(torch.float8_e4m3fn)
                tensors[f"{own}.weight_scale_2"] = torch.tensor(1 / 32)
                tensors[f"{own}.input_scale"] = torch.tensor(1.0)
    reference = load_eagerly(tmp_path).double().float()
    reference.load_state_dict(exact, strict=False)
    publish(tmp_path, tensors, quantization_config={"quant_algo": "NVFP4"})
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=1, prompt_logprobs=0)
    with tiny_llm(tmp_path, max_model_len=64) as llm:
        assert "NVFP4 (as stored)" in llm.notes["weights"]
        [output] = llm.generate([list(range(5, 25))], params)
    assert_matches(output, reference, atol=0.15)  # Activations are rounded to 8 bits.


def test_experts_that_transformers_saved_as_stacks_load_too(tmp_path):
    reference = load_eagerly(save_tiny("qwen3_moe", tmp_path / "apart"))
    reference.save_pretrained(tmp_path / "stacks", save_original_format=False)
    assert "model.layers.1.mlp.experts.down_proj" in load_file(
        tmp_path / "stacks/model.safetensors"
    )
    assert_parity(tmp_path / "stacks", reference=reference)
