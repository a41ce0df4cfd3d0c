"""A model that reads images, as the two files that llama.cpp's converter makes of it.

Tensors get their names from the gguf package's own table.
"""

import json
import re

import gguf
from safetensors.torch import load_file, save_file

from tests.support.gguf_families import convert

_PROJECTORS = {"idefics3": "idefics3", "gemma3": "gemma3", "gemma4": "gemma4v"}
_PROJECTORS |= {"mistral3": "pixtral"}
_ENDS = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
_TEXT = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?|^(?=lm_head)")


def convert_text(folder, path, title="Tiny"):
    config, flat = json.loads((folder / "config.json").read_text()), folder / "text"
    flat.mkdir(exist_ok=True)
    (flat / "config.json").write_text(json.dumps(text := config["text_config"]))
    tensors = {
        _TEXT.sub("" if "lm_head" in name else "model.", name): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if _TEXT.search(name)
    }
    save_file(tensors, flat / "model.safetensors")
    keys, rope = {}, text["rope_parameters"]
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
        keys["n_deepstack_layers"] = len(config["vision_config"]["deepstack_visual_indexes"])
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]

    def add_tokenizer(writer):
        stored = json.loads((folder / "tokenizer.json").read_text())
        added = {each["content"]: each["id"] for each in stored["added_tokens"]}
        ids = stored["model"]["vocab"] | added
        tokens = sorted(ids, key=ids.get)
        writer.add_name(title)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in added else 1 for token in tokens])
        writer.add_token_merges(list(map(" ".join, stored["model"]["merges"])))
        writer.add_eos_token_id(ids["<|im_end|>"])
        writer.add_pad_token_id(ids["<|im_end|>"])
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        writer.add_chat_template(settings["chat_template"])

    return convert(flat, path, more=add_tokenizer, **keys)


def convert_tower(folder, path, kind="F32", title="Tiny", swap_mlp=False, **changed_keys):
    """With `swap_mlp`, the MLP's matrices have each other's names, as in the first files."""
    config = json.loads((folder / "config.json").read_text())
    tower, model_type = config["vision_config"], config["model_type"]
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    layers = tower.get("depth") or tower["num_hidden_layers"]
    keys = {
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": tower.get("image_size", 224),
        "patch_size": tower["patch_size"],
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "block_count": layers,
        "attention.head_count": tower.get("num_heads") or tower["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": processor.get("image_mean", [0.5] * 3),
        "image_std": processor.get("image_std", [0.5] * 3),
    }
    if deep := tower.get("deepstack_visual_indexes"):
        keys["is_deepstack_layers"] = [layer in deep for layer in range(layers)]
    if model_type in ("idefics3", "gemma3"):
        keys["projector.scale_factor"] = 2
    if model_type == "idefics3":
        keys["preproc_image_size"] = processor["size"]["longest_edge"]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_name(title)
    writer.add_clip_has_vision_encoder(True)
    usual = _PROJECTORS.get(model_type, "qwen3vl_merger")
    writer.add_clip_projector_type(changed_keys.pop("projector_type", usual))
    writer.add_vision_use_gelu(tower.get("hidden_act") != "silu")
    for key, value in (keys | changed_keys).items():
        writer.add_key_value(f"clip.vision.{key}", value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    for stored, whole in load_file(folder / "model.safetensors").items():
        for name, tensor in [] if _TEXT.search(stored) else _converted(config, stored, whole):
            name = name if name.startswith(("v.", "mm.")) else names.get_name(name, _ENDS)
            if swap_mlp:
                name = re.sub(
                    "ffn_(up|down)", lambda m: "ffn_down" if "up" in m[0] else "ffn_up", name
                )
            fits = tensor.dim() == 2 and tensor.shape[1] % 32 == 0 and "_embd" not in name
            type = gguf.GGMLQuantizationType[kind if fits else "F32"]
            writer.add_tensor(
                name, gguf.quantize(tensor.contiguous().numpy(), type), raw_dtype=type
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _converted(config, name, tensor):
    tower, model_type = config["vision_config"], config["model_type"]
    if ".head." in name:
        return []
    if name.endswith("patch_embed.proj.weight"):
        return [
            ("v.patch_embd.weight", tensor[:, :, 0]),
            ("v.patch_embd.weight.1", tensor[:, :, 1]),
        ]
    if name.endswith("soft_emb_norm.weight"):
        tensor = tensor + 1
    if name.endswith("input_proj.weight"):
        tensor = tensor.unflatten(1, (tower["patch_size"], -1, 3)).permute(0, 3, 1, 2)
    if model_type == "mistral3" and re.search("[qk]_proj", name):
        tensor = tensor.unflatten(0, (tower["num_attention_heads"], 2, -1)).transpose(1, 2)
        tensor = tensor.flatten(0, 2)
    deep = tower.get("deepstack_visual_indexes")
    for old, new in [
        (r".*merger_list\.(\d)\.(?:linear_)?", lambda m: f"v.deepstack.{deep[int(m[1])]}."),
        (r".*visual\.merger\.linear_fc(\d)", lambda m: f"mm.{2 * int(m[1]) - 2}"),
        (r".*visual\.merger\.norm", "v.post_ln"),
        (r"^model\.visual", "visual"),
        (r"^vision_tower\.(?=embeddings|encoder|post)", "vision_tower.vision_model."),
        (r"^model\.vision_tower\.encoder", "vision_model.model"),
        (r"\.linear\.|_(?=weight$)", "."),
        (r"_table$", "_table.weight"),
    ]:
        name = re.sub(old, new, name)
    return [(name, tensor if tensor.dim() else tensor[None])]
