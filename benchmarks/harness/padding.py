"""A Llama padded with zeros until its rows divide by 256, which llama.cpp's K types need."""

import json
import math
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from benchmarks.harness.cache import making, model_folder, model_label, peers_folder
from engine.plugin import EngineError

_BLOCK = 256


def padded_copy(model: str) -> Path:
    folder = peers_folder() / f"{model_label(model)}-padded"
    if not folder.exists():
        with making(folder, f"padding {model}") as partial:
            write_padded(model_folder(model), partial)
    return folder


def write_padded(source: Path, target: Path) -> None:
    """The copy computes the same function. Each of its heads has its own keys and values, since
    the padded number of heads may not divide into groups."""
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    if config["model_type"] != "llama" or not (source / "model.safetensors").exists():
        raise EngineError("Only a Llama in one model.safetensors can be padded. Use another model.")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    hidden = _round_up(config["hidden_size"])
    filled = config["hidden_size"] / hidden  # The zeros lower a norm's mean square by this factor.

    weights = load_file(source / "model.safetensors")
    for name, weight in weights.items():
        kind = name.split(".")[-2]
        if kind in ("k_proj", "v_proj"):
            weight = weight.unflatten(0, (kv_heads, -1))
            weight = weight.repeat_interleave(heads // kv_heads, 0).flatten(0, 1)
        elif kind.endswith("norm"):
            weight = weight.float() * math.sqrt(filled)
        extra = [_round_up(size) - size for size in weight.shape]
        rows = (0, extra[0]) if kind.endswith("proj") else ()
        weights[name] = pad(weight, (0, extra[-1], *rows))
    heads = _round_up(heads * head_size) // head_size
    config |= {
        "hidden_size": hidden,
        "intermediate_size": _round_up(config["intermediate_size"]),
        "head_dim": head_size,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "rms_norm_eps": config["rms_norm_eps"] * filled,
    }
    target.mkdir()
    for file in source.glob("*.json"):
        shutil.copyfile(file, target / file.name)
    (target / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(weights, target / "model.safetensors", {"format": "pt"})


def _round_up(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
