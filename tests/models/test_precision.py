"""Weights keep their stored values, and sums the reference's precision, under default settings."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import SamplingParams
from engine.executor.inspection import describe_setup
from engine.models.builder.rows import Rows
from engine.models.builder.shard import Shard
from engine.models.checkpoint.reader import stored_tensors
from engine.models.hub.finding import find_checkpoint
from engine.models.layers.router import ExpertRouter
from engine.models.weights.loading import load_weights
from engine.plugin import Config, Device
from engine.worker.setup import build_setup, formats_of
from engine_attention.reference import ReferenceBackend
from engine_cpu.device import CpuDevice
from tests.support.families import assert_matches, load_eagerly, save_random, save_tiny, tiny_llm
from tests.support.gguf_files import write_gguf
from tests.support.models import reference_logprobs

TOKENS = list(range(5, 65))
PARAMS = SamplingParams(max_tokens=3, logprobs=3, prompt_logprobs=3, ignore_eos=True)


class Accelerator(Device):
    """Its activations have the model's dtype."""

    def free_memory(self):
        return 1 << 30


def loaded(model, device, **settings):
    config = Config(str(model), **settings)
    backends = {"reference": ReferenceBackend()}
    setup = build_setup(config, [find_checkpoint(config)], device, backends, Shard())
    [built] = setup.models
    with stored_tensors(built.tensors, built.parts.names) as read:
        load_weights(built.parts, read, setup.ops, formats_of(config, built, setup.ops))
    return setup, built.parts


def stored_as(folder, dtype, declared=True, change=lambda tensors: tensors):
    tensors = change(load_file(folder / "model.safetensors"))
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype if declared else None}))
    return tensors


def error(folder, dtype):
    right = reference_logprobs(load_eagerly(folder), TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]
    with tiny_llm(folder, dtype=dtype) as llm:
        [output] = llm.generate([TOKENS], PARAMS)
    pairs = zip(output.prompt_logprobs[1:], TOKENS[1:], strict=True)
    return np.abs([entries[token].logprob for entries, token in pairs] - right).mean()


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # Gemma overflows float16 activations.
def test_a_float16_checkpoint_is_computed_from_its_own_values(tmp_path, family):
    stored_as(save_tiny(family, tmp_path), "float16")
    assert error(tmp_path, "auto") < 1e-3 < error(tmp_path, "bfloat16")


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_matrices_keep_their_type_even_if_the_config_names_none(tmp_path, dtype, declared):
    tensors = stored_as(save_tiny("llama", tmp_path), dtype, declared)
    setup, parts = loaded(tmp_path, CpuDevice("auto", 1))
    assert setup.dtype == dtype
    for matrix in parts.matrices:
        stored = torch.cat([tensors[piece.name] for piece in matrix.pieces])
        assert matrix.value.format == dtype
        assert torch.equal(matrix.value.unpack(), stored.float())


@pytest.mark.parametrize("kind", ["Q6_K", "Q4_K", "Q5_0", "F16", "F32"])
@pytest.mark.parametrize("tied", [True, False])
def test_a_gguf_vocabulary_is_not_rounded_again(tmp_path, kind, tied):
    save_tiny("llama", tmp_path, hidden_size=256, num_hidden_layers=1, tie_word_embeddings=tied)
    kinds = dict.fromkeys(["lm_head.weight", "embed_tokens.weight"], kind)
    values = write_gguf(tmp_path, path := tmp_path / "model.gguf", "Q4_0", kinds=kinds)
    setup, parts = loaded(path, CpuDevice("auto", 1))
    ends = [matrix for matrix in parts.matrices if matrix.layer is None]
    assert len(ends) == 2 - tied
    for matrix in ends:
        assert torch.equal(matrix.value.unpack(), values[matrix.pieces[0].name])
    assert setup.weight_bytes == pytest.approx(setup.loaded_bytes(), rel=0.1)


@pytest.mark.parametrize(
    ("device", "settings", "format"),
    [
        (CpuDevice("auto", 1), {}, "int8"),
        (CpuDevice("auto", 1), {"quantization": "int4"}, "int5"),
        (Accelerator(), {}, "bfloat16"),
    ],
)
def test_a_k_quant_head_keeps_its_bits_unless_asked_or_without_a_kernel(
    tmp_path, device, settings, format
):
    save_tiny("llama", tmp_path, hidden_size=256, num_hidden_layers=1)
    write_gguf(tmp_path, path := tmp_path / "m.gguf", "Q4_0", kinds={"lm_head.weight": "Q6_K"})
    _, parts = loaded(path, device, **settings)
    assert [each.value.format for each in parts.matrices if each.role == "head"] == [format]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize("device", [Accelerator(), CpuDevice("auto", 1)], ids=["narrow", "cpu"])
def test_deepseek_chooses_the_experts_that_transformers_does(tmp_path, monkeypatch, family, device):
    from transformers import AutoModelForCausalLM

    routes, build = [], ExpertRouter.build
    monkeypatch.setattr(
        ExpertRouter, "build", lambda *given: routes.append(build(*given)) or routes[0]
    )
    settings = {"dtype": "bfloat16", "speculative_config": {"method": "none"}}
    setup, _ = loaded(save_tiny(family, tmp_path), device, **settings)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16")
    x = torch.randn(4000, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        _, weights, experts = reference.model.layers[1].mlp.gate(x)
    ours, our_weights = routes[0](Rows(setup.ops, {}), x.to(setup.ops.dtype))
    assert torch.equal(ours.sort().values, experts.int().sort().values)
    expected = weights.to(our_weights.dtype).sort().values
    torch.testing.assert_close(our_weights.sort().values, expected)


def test_a_gguf_file_routes_in_float32_as_llama_cpp_does(tmp_path):
    save_tiny("qwen3_moe", tmp_path, mlp_only_layers=[], num_hidden_layers=1)
    values = write_gguf(tmp_path, path := tmp_path / "m.gguf", "Q8_0", kinds={"gate.weight": "F32"})
    _, parts = loaded(path, Accelerator())
    [router] = (matrix for matrix in parts.matrices if matrix.role == "router")
    assert torch.equal(router.value.unpack(), values["model.layers.0.mlp.gate.weight"])


def test_a_device_without_float32_is_asked_for_none(tmp_path):
    device = Accelerator()
    device.dtypes = ("bfloat16",)
    _, parts = loaded(save_tiny("deepseek_v3", tmp_path), device)
    assert {matrix.value.format for matrix in parts.matrices} == {"bfloat16"}


@pytest.mark.parametrize(
    ("family", "table"),
    [
        ("llama", "model.embed_tokens"),
        ("gpt2", "transformer.wte"),
        ("lfm2", "model.embed_tokens"),
        ("olmo2", "model.embed_tokens"),  # On transformers' code.
    ],
)
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, family, table):
    (save_random if family == "olmo2" else save_tiny)(family, tmp_path, tie_word_embeddings=True)

    def weight_bytes(order):
        stored_as(
            tmp_path,
            "float32",
            change=lambda all: all | {"lm_head.weight": all[f"{table}.weight"][order]},
        )
        with tiny_llm(tmp_path) as llm:
            [output] = llm.generate([{"prompt_token_ids": TOKENS}], PARAMS)
        assert_matches(output, load_eagerly(tmp_path))
        return describe_setup(Config(str(tmp_path), platform="cpu")).weight_bytes

    same = torch.arange(300)
    assert weight_bytes(same.roll(1)) - weight_bytes(same) == 300 * 64 * 4


def test_transformers_code_keeps_its_router_in_float32(tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    tensors = load_file(save_random("glm4_moe", tmp_path, **sizes) / "model.safetensors")
    setup, _ = loaded(tmp_path, Accelerator(), dtype="bfloat16", model_impl="transformers")
    gate = setup.models[0].model.module.model.layers[1].mlp.gate
    assert torch.equal(gate.weight, tensors["model.layers.1.mlp.gate.weight"])
