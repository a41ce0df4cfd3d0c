"""A GGUF model with its image encoder in an mmproj file, and how that file is found."""

import json
import shutil
from dataclasses import replace

import pytest

from engine import LLM, EngineError, RequestError
from engine.cli.llama_flags import translate
from engine.models.decoder.vision import VisionSpec
from engine.models.hub.finding import find_checkpoint, locate_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Config
from tests.images.test_parity import assert_same
from tests.support.hub import local_hub
from tests.support.images import Reference, save_tiny_vlm
from tests.support.mmproj import convert_text, convert_tower
from tests.support.towers import CHATS, GREEDY, SMALL, TowerReference, save_tower

slow = pytest.mark.slow
# A file does not record these, and they are taken to be the published models'.
ASSUMED = {
    "qwen3_vl": {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}},
    "gemma4": {"max_soft_tokens": 280},
    "gemma4_small": {"max_soft_tokens": 280},
    "ministral3": {},
}
GEMMA_NAMES = {
    "<fake_token_around_image>": "<start_of_image>",
    "<global-img>": "<end_of_image>",
    "<image>": "<pad>",
}


def saved(case, folder):
    """Returns the reference."""
    if case in ASSUMED:
        longer = {"max_position_embeddings": 2048} if case == "qwen3_vl" else {}
        return TowerReference(save_tower(folder, case, longer, processor=ASSUMED[case]))
    save_tiny_vlm(folder, case)
    if case == "gemma3":
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["query_pre_attn_scalar"] = 16
        (folder / "config.json").write_text(json.dumps(config))
        for file in folder.glob("tokenizer*.json"):
            for old, new in GEMMA_NAMES.items():
                file.write_text(file.read_text().replace(old, new))
    return Reference(folder)


@slow
@pytest.mark.parametrize("case", [*ASSUMED, "gemma3", "idefics3"])
def test_the_two_files_answer_as_their_model_does(tmp_path, case):
    reference = saved(case, folder := tmp_path / "folder")
    model = convert_text(folder, tmp_path / "model.gguf")
    mmproj = convert_tower(folder, tmp_path / "mmproj.gguf", swap_mlp=case == "gemma3")
    with LLM(model, **SMALL) as llm:
        assert llm.notes["images"] == f"encoded by {mmproj}"
        assert_same(llm.chat(CHATS[0], GREEDY)[0], reference.answer(CHATS[0], GREEDY.max_tokens))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_tower(tmp_path_factory.mktemp("folder"), "ministral3")
    convert_text(folder, folder / "model.gguf")
    return folder


@pytest.fixture
def model(folder, tmp_path):
    return shutil.copy(folder / "model.gguf", tmp_path / "tiny-Q4_K_M.gguf")


def found(model, find=find_checkpoint, **settings):
    """The name of the file that it takes, and the note on that."""
    checkpoint = find(Config(str(model), **settings))
    files = [file.name for file in checkpoint.encoder_files()]
    assert isinstance(model_spec(checkpoint), VisionSpec) == bool(files)
    return next(iter(files), None), checkpoint.notes.get("images")


def test_the_best_file_beside_the_model_is_taken(folder, model, tmp_path):
    assert found(model) == (None, None)
    names = ["MMPROJ.GGUF", "mmproj-F32.gguf", "tiny.mmproj-Q8_0.gguf", "mmproj-BF16.gguf"]
    for name in [*names, "mmproj-model-f16.gguf"]:
        convert_tower(folder, tmp_path / name)
        assert found(model)[0] == found(f"{tmp_path}:Q4_K_M")[0] == name
    assert found(model, mmproj=str(tmp_path / names[0]))[0] == names[0]
    assert found(model, mmproj=f" {names[1]} ")[0] == names[1]
    assert found(model, limit_mm_per_prompt={"image": 0}) == (None, None)


def test_of_the_files_of_several_models_only_its_own_is_taken(folder, model, tmp_path):
    convert_tower(folder, tmp_path / "mmproj-a-f16.gguf", title="A")
    convert_tower(folder, tmp_path / "mmproj-b-f16.gguf", title="B")
    name, note = found(model)
    assert name is None
    assert "Choose one with --mmproj" in note
    convert_tower(folder, tmp_path / "mmproj-f32.gguf")
    assert found(model)[0] == "mmproj-f32.gguf"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"projection_dim": 64}, "for a model of width 64, but this is a mistral3 of width 32"),
        ({"projector_type": "gemma3"}, "is a gemma3 encoder"),
        ({"projector_type": "resampler"}, "of the type 'resampler'"),
        ({"block_count": 2}, "the tensor blk.2."),
        (b"GGUF", "truncated or damaged"),
    ],
    ids=str,
)
def test_a_file_that_does_not_fit_is_refused_if_named_and_else_noted(folder, model, keys, cause):
    path = model.with_name("mmproj.gguf")
    path.write_bytes(keys) if isinstance(keys, bytes) else convert_tower(folder, path, **keys)
    name, note = found(model)
    assert name is None
    assert cause in note
    with pytest.raises(EngineError, match=cause):
        found(model, mmproj=str(path))


def test_a_flag_that_names_no_encoder_is_refused(folder, model):
    with pytest.raises(EngineError, match=r"absent\.gguf cannot be read"):
        found(model, mmproj="absent.gguf")
    with pytest.raises(EngineError, match="holds no image encoder"):
        found(model, mmproj=str(model))
    with pytest.raises(EngineError, match="--mmproj is for a model in a GGUF file"):
        found(folder, mmproj=str(model))


def test_llama_servers_flags_are_ours():
    flags = dict.fromkeys(["--mmproj", "--limit-mm-per-prompt"])
    ours = ["--mmproj=a.gguf", '--limit-mm-per-prompt={"image":0}']
    assert translate(["-mm", "a.gguf", "--no-mmproj"], flags) == ours


@slow
def test_a_repositorys_encoder_comes_before_its_model(folder, model, tmp_path, monkeypatch):
    tower = convert_tower(folder, tmp_path / "tower").read_bytes()
    other = convert_tower(folder, tmp_path / "other", projector_type="resampler").read_bytes()
    files = {".gitattributes": b"", "Q4_K_M/tiny-Q4_K_M.gguf": model.read_bytes()}
    name = "owner/tiny:Q4_K_M"
    with local_hub(tmp_path, monkeypatch) as hub:
        hub.publish(
            "owner/tiny", files=files | {"mmproj-F32.gguf": tower, "mmproj-F16.gguf": tower}
        )
        assert found(name, locate_checkpoint)[0] == "mmproj-F16.gguf"
        assert not list(tmp_path.glob("cache/**/*.gguf"))
        assert found(name)[0] == "mmproj-F16.gguf"
        assert hub.sent[-2:] == ["mmproj-F16.gguf", "Q4_K_M/tiny-Q4_K_M.gguf"]
        assert found(name, mmproj="mmproj-F32.gguf")[0] == "mmproj-F32.gguf"
        hub.asked.clear()
        assert found(name)[0] == "mmproj-F16.gguf"
        assert not hub.asked

        hub.publish("owner/other", files=files | {"mmproj-F16.gguf": other})
        assert found("owner/other:Q4_K_M")[0] is None
        assert not list(tmp_path.glob("cache/*other/**/mmproj*"))


@slow
def test_a_quantised_encoder_is_not_expanded_and_none_reads_no_image(folder, model, tmp_path):
    def first_logprobs(kind):
        convert_tower(folder, tmp_path / "mmproj.gguf", kind)
        with LLM(model, **SMALL) as llm:
            [output] = llm.chat(CHATS[0], replace(GREEDY, max_tokens=1, logprobs=20))
            return output.outputs[0].logprobs[0], llm.notes["weights"]

    (exact, _), (rounded, note) = first_logprobs("F32"), first_logprobs("Q8_0")
    assert "without loss from Q8_0" in note
    best = max(exact, key=lambda token: exact[token].logprob)
    assert 0 < abs(rounded[best].logprob - exact[best].logprob) < 0.2
    (tmp_path / "mmproj.gguf").unlink()
    with LLM(model, **SMALL) as llm, pytest.raises(RequestError, match="reads text only"):
        llm.chat(CHATS[0], GREEDY)
