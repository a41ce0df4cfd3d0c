import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from engine import EngineError
from engine.models.hub.finding import find_checkpoint
from engine.plugin import Config
from tests.support.models import DISTILGPT2, real_folder, save_tiny_llama
from tests.support.steps import score, start


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["OddForCausalLM"]},
            "'OddForCausalLM', is not supported.*LlamaForCausalLM",
        ),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'.*silu"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type = 'spiral'.*llama3"),
        ({"rope_scaling": {"type": "linear"}}, "no factor"),
        ({"rope_interleaved": True}, "rope_interleaved = True"),
        ({"num_key_value_heads": 4}, "must divide the 6"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers = '2'.*whole number"),
        ({"architectures": ["OlmoForCausalLM"], "num_hidden_layers": 4097}, "at most 4096 layers"),
        ({"rms_norm_eps": -1}, "rms_norm_eps = -1"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"quantization_config": {"quant_method": "unheard"}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 128}, r"has shape \[160, 96\], but config.json implies \[128, 96\]"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(EngineError, match=message):
        start(folder)


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": 1}, {"attention_bias": False}], ids=["layers", "biases"]
)
def test_weights_that_the_config_leaves_unused_are_refused(tmp_path, changes):
    change_config(save_tiny_llama(tmp_path, attention_bias=True), **changes)
    with pytest.raises(EngineError, match=r"hold model\.layers\.\d.*has no place"):
        start(tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_weight_file_is_named(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(EngineError, match=r"model\.safetensors is truncated or damaged"):
        start(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "at most 4096 layers"),
        ({"model_type": "roberta", "pad_token_id": 511}, "max_position_embeddings = 512"),
    ],
)
def test_an_encoder_of_impossible_size_is_refused(folder, changes, message):
    encoder = {"architectures": None, "model_type": "bert", "max_position_embeddings": 512}
    change_config(folder, **encoder | changes)
    with pytest.raises(EngineError, match=message):
        start(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save_tiny_llama(tmp_path, max_shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(EngineError, match=f"{shard.name} is missing"):
        start(tmp_path)


def test_an_index_cannot_name_files_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(EngineError, match="files in its own folder"):
        start(folder)


def test_integer_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].char()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(EngineError, match=r"lm_head\.weight is stored as torch\.int8"):
        start(folder)


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000], ids=range(4))
def test_a_config_that_is_not_a_json_object_is_named(folder, text):
    (folder / "config.json").write_text(text)
    with pytest.raises(EngineError, match=r"config\.json (cannot be read|does not hold)"):
        start(folder)


def test_a_config_saved_on_windows_gives_the_same_model(folder, tiny_llama):
    path = folder / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    with closing(start(folder)) as saved, closing(start(tiny_llama)) as clean:
        np.testing.assert_array_equal(*(score(e, [[1, 2, 3]], 4) for e in (saved, clean)))


def test_paths_that_hold_no_model_say_so(folder):
    for model, message in [
        (folder / "nowhere", "There is no folder"),
        (folder / "config.json", "is a file"),
        (folder.parent, "has no config.json"),
        ("not a name", "neither a folder nor a model"),
    ]:
        with pytest.raises(EngineError, match=message):
            start(model)


def test_a_downloaded_model_is_found_without_the_network(monkeypatch):
    expected = real_folder(DISTILGPT2)

    def refuse(*args, **kwargs):
        pytest.fail("The network was used.")

    monkeypatch.setattr("socket.socket.connect", refuse)
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    monkeypatch.setattr("engine.models.hub.finding._download", refuse)
    assert find_checkpoint(Config(f" {DISTILGPT2} ")).folder == expected


def test_a_model_that_cannot_be_downloaded_names_the_fix(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(EngineError, match=r"'nobody/nothing' is not on disk.*give a folder"):
        find_checkpoint(Config("nobody/nothing"))
