"""Tiny checkpoints whose weights are stored in another way than transformers saved them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import save_tiny


def rewrite(original, folder, tensors, **config):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def save_mxfp4_gpt_oss(folder, **changes):
    """A gpt-oss with random MXFP4 experts, and a copy with transformers' values for those."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    original = save_tiny("gpt_oss", folder / "original", **changes)
    stored, plain = (load_file(original / "model.safetensors") for _ in range(2))
    draw = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **draw)
        scales = torch.randint(119, 124, blocks.shape[:-1], **draw)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = {"quant_method": "mxfp4"}
    quantized = rewrite(original, folder / "quantized", stored, quantization_config=config)
    return quantized, rewrite(original, folder / "plain", plain)
