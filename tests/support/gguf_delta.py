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


_QWEN4_NAMES = [
    (r"^model\.hyper_connection_mixer\.", "output_hc_"),
    (r"^model\.layers\.(\d+)\.attn_hyper_connection\.", r"blk.\1.hc_attn_"),
    (r"^model\.layers\.(\d+)\.mlp_hyper_connection\.", r"blk.\1.hc_ffn_"),
    (r"_(hc|input_mix_weight|block)_(norm|up|down|inject)(_weight)?\.", r"_\2."),
    (r"^model\.layers\.(\d+)\.ple\.(\w+?)(_proj)?\.weight", r"blk.\1.ple_\2.weight"),
    (r"^model\.layers\.(\d+)\.self_attn\.indexer\.", r"blk.\1.indexer."),
    (r"(indexer\.[qk])_layernorm", r"\1_norm"),
]


def qwen4_file(config, tensors):
    """Its further keys, and its tensors, from what `delta_tensors` gave."""
    attends = [kind != "linear_attention" for kind in config["layer_types"]]
    keys = {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [config["indexer_compress_ratio"] * each for each in attends],
        "ple.layers": [number - 1 for number in config["ple_layer_ids"]],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
    }
    found, table = {}, []
    for name, tensor in sorted(tensors.items()):
        if ".shard_" in name:
            table.append(tensor)
        elif not tensor.is_floating_point():
            keys["ple." + name.rpartition(".")[2].replace("ngram_heads", "head")] = tensor.tolist()
        else:
            for old, new in _QWEN4_NAMES:
                name = re.sub(old, new, name)
            found[name] = tensor + 1 if "ple_norm" in name else tensor
    for name in [name for name in found if "index_qk" in name]:
        both = found.pop(name).tensor_split([-config["indexer_head_dim"]])
        found |= {name.replace("index_qk", n): each for n, each in zip("qk", both, strict=True)}
    for name in [name for name in found if "hc_attn_inject" in name]:
        both = found.pop(name.replace("inject", "down")), found.pop(name)
        found[name.replace("inject", "down_inject")] = torch.cat(both)
    return keys, found | {"per_layer_token_embd.weight": torch.cat(table)}


def kimi_linear_file(config, tensors):
    latent, turned = config["kv_lora_rank"], config["qk_rope_head_dim"]
    keys = {
        "attention.key_length": latent + turned,
        "attention.key_length_mla": config["qk_nope_head_dim"] + turned,
        "expert_used_count": config["num_experts_per_token"],
        "expert_shared_count": config["num_shared_experts"],
        "expert_gating_func": 2,
        "leading_dense_block_count": 1,
        "context_length": config["model_max_length"],
        "kda.head_dim": config["linear_head_dim"],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
    }
    found = {}
    for name, tensor in tensors.items():
        name, layer = name.replace("block_sparse_moe", "mlp"), name.split(".")[2:3]
        for number, part in enumerate(("gate", "down", "up"), 1):
            name = name.replace(f".w{number}.", f".{part}_proj.")
        if part := re.search(r"([qkv])_conv1d", name):
            name, tensor = f"blk.{layer[0]}.ssm_conv1d_{part[1]}.weight", tensor[None]
        elif name.endswith("A_log"):
            name, tensor = f"blk.{layer[0]}.ssm_a", -tensor.exp()
        found[name] = tensor
    return keys, found
