import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, EngineError, RequestError, SamplingParams
from tests.support.adapters import save_adapter
from tests.support.families import save_random, save_tiny
from tests.support.images import noise, question, save_tiny_vlm
from tests.support.models import (
    SMALL,
    load_reference,
    real_folder,
    reference_logprobs,
    save_tiny_llama,
)

KINDS = {
    "all": {},
    "few": {"r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]},
    "odd": {
        "r": 7,
        "use_rslora": True,
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"up_proj": 40},
        "alpha_pattern": {r"layers\.1\.mlp\.down_proj": 3},
    },
}
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
PROMPT = np.random.default_rng(0).integers(300, size=70).tolist()


def make(model, root, kinds=KINDS, **more):
    """The flag's values, and each name's reference."""
    references = {
        name: save_adapter(model, root / name, seed, **settings, **more)
        for seed, (name, settings) in enumerate(kinds.items())
    }
    return [f"{name}={root / name}" for name in kinds], references | {None: load_reference(model)}


def start(model, modules, **settings):
    return LLM(model, platform="cpu", skip_tokenizer_init=True, lora_modules=modules, **settings)


def logprobs(output):
    choice = output.outputs[0]
    return [
        step[token].logprob for step, token in zip(choice.logprobs, choice.token_ids, strict=True)
    ]


def check(llm, references, tolerance=1e-3):
    outputs = llm.generate([PROMPT] * len(references), PARAMS, lora_request=list(references))
    for output, reference in zip(outputs, references.values(), strict=True):
        new = output.outputs[0].token_ids
        right = reference_logprobs(reference, [*PROMPT, *new])[len(PROMPT) - 1 : -1]
        np.testing.assert_allclose(logprobs(output), right[range(len(new)), new], atol=tolerance)
    assert len({logprobs(output)[0] for output in outputs}) == len(outputs)
    return outputs


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    return make(tiny_llama, tmp_path_factory.mktemp("adapters"))


def test_adapters_and_the_base_share_a_batch_but_no_cache(tiny_llama, adapters):
    modules, references = adapters
    with start(tiny_llama, modules, dtype="float32") as llm:
        assert "one native call" in llm.notes["kernels"]
        mixed = check(llm, references)
        assert [output.num_cached_tokens for output in mixed] == [0] * 4
        for name, together in zip(references, mixed, strict=True):
            (alone,) = llm.generate(PROMPT, PARAMS, lora_request=name)
            assert alone.num_cached_tokens == 64
            assert logprobs(alone) == logprobs(together)
        with pytest.raises(RequestError, match="few"):
            llm.generate(PROMPT, PARAMS, lora_request="many")


def test_adapters_work_over_quantised_weights(tiny_llama, adapters):
    with start(tiny_llama, adapters[0], quantization="int8") as llm:
        check(llm, adapters[1], tolerance=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"platform": "xla"}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}],
    ids=str,
)
def test_adapters_work_on_other_platforms_and_shards(tiny_llama, adapters, settings):
    small = {"skip_tokenizer_init": True, "dtype": "float32", "max_num_seqs": 4}
    with LLM(tiny_llama, lora_modules=adapters[0], **{"platform": "cpu"} | small | settings) as llm:
        check(llm, adapters[1])


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMALL, "openai-community/gpt2"])
def test_adapters_of_real_models_match_peft(model, tmp_path):
    kinds = KINDS if model == SMALL else {"all": {"fan_in_fan_out": True}}
    model = str(real_folder(model))
    modules, references = make(model, tmp_path, kinds, size=0.01)
    with start(model, modules, dtype="float32") as llm:
        check(llm, references)


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
TARGETS = {
    "phi3": "all-linear",  # fused, and partly rotated
    "llama4_text": [*ATTENTION, "gate_proj", "down_proj"],  # interleaved
    "deepseek_v32": [*LATENT, "wq_b", "wk"],
    "qwen3": "all-linear",
    "gemma3n_text": r".*(self_attn|mlp|laurel)\.\w+(_proj|_left)|.*per_layer_\w*projection",
    "lfm2": "all-linear",
    "granitemoehybrid": [*ATTENTION, "in_proj"],
    "starcoder2": "all-linear",  # on transformers' code
}


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=pytest.mark.slow) if i > 2 else f for i, f in enumerate(TARGETS)],
)
def test_adapters_of_fused_and_reordered_matrices_match_peft(family, tmp_path):
    model = (save_random if family == "starcoder2" else save_tiny)(family, tmp_path / "model")
    modules, references = make(model, tmp_path, {"a": {"target_modules": TARGETS[family]}})
    with start(model, modules, dtype="float32") as llm:
        check(llm, references)


def test_a_matrix_that_cannot_be_adapted_is_named(tmp_path):
    model = save_tiny("deepseek_v3", tmp_path / "model")
    modules, _ = make(model, tmp_path, {"a": {"target_modules": ["kv_b_proj"]}})
    with pytest.raises(EngineError, match=r"changes .*kv_b_proj, which engine cannot adapt"):
        start(model, modules)


def test_an_image_encoder_is_left_as_it_is_or_the_adapter_is_refused(tmp_path):
    model, adapter = save_tiny_vlm(tmp_path / "model", "gemma3"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA"}')

    def answers(**ups):
        tensors = {}
        for part, up in ups.items():
            layers = "vision_tower.vision_model.encoder" if part == "image" else "language_model"
            name = f"base_model.model.model.{layers}.layers.0.self_attn.q_proj"
            tensors[f"{name}.lora_A.weight"] = torch.eye(2, 32)
            tensors[f"{name}.lora_B.weight"] = torch.eye(32, 2) * up
        save_file(tensors, adapter / "adapter_model.safetensors")
        with LLM(model, platform="cpu", lora_modules=[f"a={adapter}"]) as llm:
            prompt = llm.chat_prompt(question(noise(9, 9), "What is this?"))
            return list(map(logprobs, llm.generate([prompt] * 2, PARAMS, lora_request=["a", None])))

    adapted, base = answers(text=1, image=0)
    assert adapted != base
    with pytest.raises(EngineError, match=r"changes .*vision_tower.*cannot adapt"):
        answers(text=1, image=1)


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters[0][1].partition("=")[2], tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "of type 'IA3', not LoRA"),
        ({"use_dora": True}, "use_dora = True, which is not supported. Merge"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"init_lora_weights": "astra"}, "init_lora_weights"),
        ({"use_rslora": "false"}, "use_rslora = 'false'"),
        ({"lora_alpha": float("nan")}, "bad lora_alpha"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_alpha": "high"}, "bad lora_alpha"),
    ],
)
def test_what_is_not_plain_lora_is_refused(tiny_llama, folder, changes, message):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(EngineError, match=f"The adapter 'a' .*{message}"):
        start(tiny_llama, [f"a={folder}"])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"hidden_size": 48}, r"does not fit the model: .*q_proj is \[48, 48\]"),
        ({"num_hidden_layers": 1}, r"holds .*layers\.1\..*none of the model's"),
    ],
)
def test_an_adapter_of_another_model_is_refused(folder, tmp_path, shape, message):
    with pytest.raises(EngineError, match=message):
        start(save_tiny_llama(tmp_path / "other", **shape), [f"a={folder}"])


def test_what_an_adapter_has_for_a_part_that_is_not_loaded_is_skipped(tmp_path):
    model = save_tiny("deepseek_v3", tmp_path / "model")
    modules, references = make(model, tmp_path, {"a": {"target_modules": LATENT}})
    tensors = load_file(path := tmp_path / "a" / "adapter_model.safetensors")
    further = {n.replace("layers.1.", "layers.2."): t.clone() for n, t in tensors.items()}
    save_file(further | tensors, path)  # Layer 2 predicts further tokens.
    with start(model, modules, dtype="float32") as llm:
        check(llm, references)


def test_bad_flags_and_files_are_named(tiny_llama, folder):
    for modules, message in [
        ([str(folder)], "takes NAME=PATH"),
        ([f"a={folder}", f" a = {folder}"], "'a' twice"),
        ([f"a={folder}/none"], "is not at"),
        ([f"a={folder.parent}"], "needs adapter_config.json"),
    ]:
        with pytest.raises(EngineError, match=message):
            start(tiny_llama, modules)
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(EngineError, match="truncated or damaged"):
        start(tiny_llama, [f"a={folder}"])


def test_an_adapter_that_cannot_be_downloaded_names_the_fix(tiny_llama, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(EngineError, match=r"'a', nobody/nothing, is not on disk.*give a folder"):
        start(tiny_llama, ["a=nobody/nothing"])


def test_a_config_saved_on_windows_gives_the_same_adapter(tiny_llama, adapters, folder):
    path = folder / "adapter_config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with start(tiny_llama, [f" few = {folder} "], dtype="float32") as llm:
        check(llm, {"few": adapters[1]["few"]})
