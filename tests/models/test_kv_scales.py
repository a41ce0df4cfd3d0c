"""An fp8 KV cache with a checkpoint's scales, against transformers with the same rounding."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineError, SamplingParams
from engine.models.builder.parts import Parts
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import model_spec
from tests.support.families import load_eagerly, save_tiny, tiny_llm
from tests.support.models import reference_logprobs
from tests.support.tier import save_shrunken

TOKENS = list(range(5, 65))
FP8_KV = {"kv_cache_scheme": {"type": "float", "num_bits": 8}}
COMPRESSED = {"quant_method": "compressed-tensors", **FP8_KV}
# What makes keys too large for fp8 and values too small, in each of two KV heads.
KEY_GAINS, VALUE_GAINS = torch.tensor([2.0**11, 2.0**9]), torch.tensor([2.0**-12, 2.0**-14])
PLAIN_SCALE = 0.0123  # Suits keys and values without those gains.


def rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def out_of_range(folder, key, value, shape=(), quantization=COMPRESSED):
    """Store the same function with keys and values that fp8 cannot hold, and scales for them."""
    tensors = load_file(folder / "model.safetensors")
    k, v = (gains if shape else gains[:1].expand(2) for gains in (KEY_GAINS, VALUE_GAINS))
    for name in ("model.layers.0.self_attn.", "model.layers.1.self_attn."):
        tensors[name + "k_proj.weight"] *= k.repeat_interleave(16)[:, None]
        tensors[name + "q_proj.weight"] /= k.repeat_interleave(32)[:, None]
        tensors[name + "v_proj.weight"] *= v.repeat_interleave(16)[:, None]
        tensors[name + "o_proj.weight"] /= v.repeat_interleave(32)
        for end, gains in ((key, k), (value, v)):
            tensors[name + end] = PLAIN_SCALE * (gains.view(shape) if shape else gains[0])
    rewrite(folder, tensors, quantization)


def rounding_reference(folder):
    """transformers, with keys and values rounded by compressed-tensors."""
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from transformers import DynamicCache

    args, scale = QuantizationArgs(num_bits=8, type="float"), torch.tensor([PLAIN_SCALE])

    class Rounding(DynamicCache):
        def update(self, keys, values, *more, **named):
            rounded = (fake_quantize(x, scale, None, args) for x in (keys, values))
            return super().update(*rounded, *more, **named)

    model = load_eagerly(folder)
    return lambda ids: model(ids, cache=Rounding())


def chosen(reference):
    return reference_logprobs(reference, TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]


def scores(folder, **settings):
    with tiny_llm(folder, **{"kv_cache_dtype": "fp8"} | settings) as llm:
        [output] = llm.generate([TOKENS], SamplingParams(max_tokens=1, prompt_logprobs=0))
        pairs = zip(output.prompt_logprobs[1:], TOKENS[1:], strict=True)
        return np.array([entries[token].logprob for entries, token in pairs]), llm.notes


@pytest.mark.parametrize(
    ("key", "value", "shape", "settings"),
    [
        ("k_scale", "v_scale", (), {}),
        ("k_scale", "v_scale", (2, 1, 1), {}),
        ("k_scale", "v_scale", (2, 1, 1), {"attention_backend": "reference"}),
        ("k_scale", "v_scale", (2, 1, 1), {"model_impl": "transformers"}),
        ("k_proj.k_scale", "v_proj.v_scale", (), {}),
        ("k_proj.output_scale", "v_proj.output_scale", (), {}),
        pytest.param(
            "k_scale", "v_scale", (2, 1, 1), {"tensor_parallel_size": 2}, marks=pytest.mark.slow
        ),
    ],
)
def test_keys_and_values_are_rounded_as_the_scales_say(tmp_path, key, value, shape, settings):
    save_tiny("llama", tmp_path)
    exact, rounded = chosen(load_eagerly(tmp_path)), chosen(rounding_reference(tmp_path))
    out_of_range(tmp_path, key, value, shape)
    found, notes = scores(tmp_path, **settings)
    assert np.abs(found - rounded).mean() < np.abs(exact - rounded).mean() / 4
    assert "fp8 with the checkpoint's scales" in notes["attention"]
    assert bool(settings) or "one native call" in notes["kernels"]


def test_scales_are_for_an_fp8_cache_alone(tmp_path):
    exact = chosen(load_eagerly(save_tiny("llama", tmp_path)))
    nvfp4 = {"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}
    out_of_range(tmp_path, "k_proj.k_scale", "v_proj.v_scale", quantization=nvfp4)
    np.testing.assert_allclose(scores(tmp_path, kv_cache_dtype="auto")[0], exact, atol=1e-4)
    unscaled, notes = scores(tmp_path)
    assert "scales" not in notes["attention"]
    assert np.abs(unscaled - exact).mean() > 0.3


def test_a_latent_takes_the_keys_scale(tmp_path):
    save_tiny("deepseek_v3", tmp_path, first_k_dense_replace=2)
    exact, tensors = chosen(load_eagerly(tmp_path)), load_file(tmp_path / "model.safetensors")
    for name in ("model.layers.0.self_attn.", "model.layers.1.self_attn."):
        tensors[name + "kv_a_layernorm.weight"] *= 2**11
        tensors[name + "kv_b_proj.weight"] /= 2**11
        tensors |= {name + "k_scale": torch.tensor(20.0), name + "v_scale": torch.tensor(3.0)}
    rewrite(tmp_path, tensors, COMPRESSED)
    assert np.abs(scores(tmp_path)[0] - exact).mean() < 0.08


def test_layers_that_share_kv_share_its_scales(tmp_path):
    save_tiny("gemma3n_text", tmp_path)
    unscaled, tensors = scores(tmp_path)[0], load_file(tmp_path / "model.safetensors")
    scales = {f"model.layers.{i}.self_attn.kv_scale": torch.tensor(1 / 8) for i in range(2)}
    rewrite(tmp_path, tensors | scales, {"quant_method": "fp8"})
    found, notes = scores(tmp_path)
    assert "scales" in notes["attention"]
    assert np.abs(found - unscaled).mean() < 0.03  # A power of two changes only the least values.


@pytest.mark.parametrize("bad", [torch.zeros(1), torch.ones(3), torch.tensor(torch.nan)])
def test_a_scale_that_cannot_be_used_is_named(tmp_path, bad):
    tensors = load_file(save_tiny("llama", tmp_path) / "model.safetensors")
    rewrite(tmp_path, tensors | {"model.layers.1.self_attn.v_scale": bad}, COMPRESSED)
    with pytest.raises(EngineError, match=r"1\.self_attn\.v_scale must .* Leave out --kv-cache"):
        scores(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "module"),
    [
        ("gpt_neox", "gpt_neox.layers.{}.attention"),
        ("diffllama", "model.layers.{}.self_attn"),  # It attends twice in each layer.
    ],
)
def test_transformers_code_takes_the_scales_of_the_module_that_attends(
    tmp_path, model_type, module
):
    tensors = load_file(save_shrunken(model_type, tmp_path) / "model.safetensors")
    scales = {f"{module.format(i)}.kv_scale": torch.tensor(1.0 + i) for i in range(2)}
    rewrite(tmp_path, tensors | scales, {"quant_method": "fp8"})
    checkpoint = Checkpoint(tmp_path)
    model_spec(checkpoint).build(
        parts := Parts(
            "float32", 64, kv_scales=model_spec(checkpoint).tensors(checkpoint).kv_scales()
        )
    )
    found = [cache.scales.keys.make(lambda name, _: scales[name]) for cache in parts.caches]
    assert [float(each[0] / found[0][0]) for each in found] == sorted([1, 2] * (len(found) // 2))
