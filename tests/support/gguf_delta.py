"""What llama.cpp's converter does to the delta-rule families, beside what it does to all."""

import re

import torch


def delta_keys(config):
    heads, turned = config["linear_num_value_heads"], config["rope_parameters"]
    keys = {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config["linear_value_head_dim"],
        "rope.dimension_count": int(config["head_dim"] * turned["partial_rotary_factor"]),
    }
    if config["model_type"] != "qwen3_next":
        keys["rope.dimension_sections"] = [*turned.get("mrope_section", [11, 11, 10]), 0]
    return keys


def delta_tensors(config, tensors, merged=False):
    """With `merged`, as its later releases write a dense model."""
    groups, found = config["linear_num_key_heads"], {}
    keys = groups * config["linear_key_head_dim"]

    def tiled(tensor, first=0):
        if config["model_type"] == "qwen3_next":
            return tensor
        heads = tensor[first:].unflatten(
            0, (groups, config["linear_num_value_heads"] // groups, -1)
        )
        return torch.cat([tensor[:first], heads.transpose(0, 1).flatten(0, 2)])

    for name, tensor in tensors.items():
        name = name.replace("language_model.", "")
        block = "blk." + re.search(r"layers\.(\d+)\.|$", name).expand(r"\1")
        match name.partition("linear_attn.")[2].removesuffix(".weight"):
            case "":
                found[name] = tensor + 1 if name.endswith("norm.weight") else tensor
            case "in_proj_qkvz":
                values = len(tensor) // 2 - keys
                widths = [each // groups for each in (keys, keys, values, values)]
                parts = [
                    x.flatten(0, 1) for x in tensor.unflatten(0, (groups, -1)).split(widths, 1)
                ]
                found[f"{block}.attn_qkv.weight"] = torch.cat(parts[:3])
                found[f"{block}.attn_gate.weight"] = parts[3]
            case "A_log":
                found[f"{block}.ssm_a"] = -tiled(tensor).exp()
            case "in_proj_qkv" | "conv1d":
                found[name] = tiled(tensor, 2 * keys)
            case "out_proj":
                found[name] = tiled(tensor.T).T
            case end:
                found[name] = tensor if end == "norm" else tiled(tensor)
    for name in [name for name in found if merged and name.endswith("in_proj_z.weight")]:
        for own, ends in ("attn_qkv_gate", ["qkv", "z"]), ("ssm_beta_alpha", "ba"):
            both = [found.pop(name.replace("_z.", f"_{end}.")) for end in ends]
            found[f"blk.{name.split('.')[2]}.{own}.weight"] = torch.cat(both)
    return found
