"""A Llama padded with zeros until its rows divide by 256, which llama.cpp's K types need."""

import json
import math
import shutil
from itertools import count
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
    """The copy computes the same function."""
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    if config["model_type"] != "llama" or not (source / "model.safetensors").exists():
        raise EngineError("Only a Llama in one model.safetensors can be padded. Use another model.")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    group = heads // kv_heads * head_size
    kv_heads = next(n for n in count(kv_heads) if n * group % _BLOCK == 0)
    hidden, mlp = (
        -(-config[key] // _BLOCK) * _BLOCK for key in ("hidden_size", "intermediate_size")
    )
    queries, keys = kv_heads * group, kv_heads * head_size
    rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": hidden}
    rows |= {"gate_proj": mlp, "up_proj": mlp, "down_proj": hidden}
    columns = {"o_proj": queries, "down_proj": mlp}
    filled = config["hidden_size"] / hidden  # The zeros lower a norm's mean square by this factor.

    weights = load_file(source / "model.safetensors")
    for name, weight in weights.items():
        kind = name.split(".")[-2]
        extra_columns = columns.get(kind, hidden) - weight.shape[-1]
        if weight.ndim == 1:
            weights[name] = pad(weight.float() * math.sqrt(filled), (0, extra_columns))
        else:
            extra_rows = rows.get(kind, len(weight)) - len(weight)
            weights[name] = pad(weight, (0, extra_columns, 0, extra_rows))
    config |= {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "head_dim": head_size,
        "num_attention_heads": queries // head_size,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": config["rms_norm_eps"] * filled,
    }
    target.mkdir()
    for file in source.glob("*.json"):
        shutil.copyfile(file, target / file.name)
    (target / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(weights, target / "model.safetensors", {"format": "pt"})
