import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.peers.llama_cpp import without_masks


def test_the_converter_gets_every_weight_of_gpt2_and_no_stored_mask(tmp_path):
    names = ["h.0.attn.bias", "h.0.attn.masked_bias", "h.0.attn.c_attn.bias", "wte.weight"]
    tensors = {name: np.array([index], np.float32) for index, name in enumerate(names)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    with without_masks(tmp_path) as folder:
        assert load_file(folder / "model.safetensors") == {
            name: tensors[name] for name in names[2:]
        }
        assert (folder / "config.json").read_text() == "{}"
    assert load_file(tmp_path / "model.safetensors") == tensors


def test_a_model_that_stores_no_mask_is_not_copied(tiny_llama):
    with without_masks(tiny_llama) as folder:
        assert (folder / "model.safetensors").samefile(tiny_llama / "model.safetensors")
