"""Writing GGUF files with the gguf package."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file

_ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE"}
_ARCHITECTURES |= {"gpt_oss": "GPT_OSS", "ernie4_5": "ERNIE4_5"}


def write_gguf(folder, path, kind="F32", *, kinds=None, more=None, **options):
    """Convert a model that transformers saved. `kinds` has other types for some tensors, by the
    ends of their names, and `more` is called with the writer.

    Returns the tensors as gguf dequantises them, under their old names.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **options)
    _describe(writer, config)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    values, stacks = {}, {}
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        own = next((k for end, k in (kinds or {}).items() if name.endswith(end)), kind)
        if name.endswith(("_proj", "_proj_bias")):
            values[name] = _add_stack(writer, names, name, tensor, own)
            continue
        type = GGMLQuantizationType[own if tensor.dim() == 2 else "F32"]
        data = _quantize(tensor.numpy(), type)
        values[name] = torch.from_numpy(gguf.dequantize(data, type).copy())
        if config["model_type"] == "llama" and ("q_proj" in name or "k_proj" in name):
            # In a head, row i and row i + half become neighbours.
            rows, half = np.arange(len(data)), config["head_dim"] // 2
            within = rows % (2 * half)
            data = data[rows - within + within // 2 + within % 2 * half]
        before, _, after = name.partition(".experts.")
        stacked = f"{before}.experts.{after.partition('.')[2]}" if after else name
        stacks.setdefault((stacked, type, bool(after)), []).append(data)
    for (name, type, experts), stack in stacks.items():
        data = np.stack(stack) if experts else stack[0]
        name += ".weight" * name.endswith("sinks")
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=type)
    if more:
        more(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def _add_stack(writer, names, name, tensor, kind):
    """gpt-oss's experts: transposed, with the gate's outputs apart from the others."""
    stem, bias = name.removesuffix("_bias"), name.endswith("_bias")
    type, end = GGMLQuantizationType["F32" if bias else kind], ".bias" if bias else ".weight"
    rows = (tensor if bias else tensor.mT).clone()
    parts = [stem.replace("gate_up", half) for half in ("gate", "up")]
    for start, part in enumerate(parts := list(dict.fromkeys(parts))):
        own = rows[:, start :: len(parts)]
        data = gguf.quantize(own.contiguous().numpy().copy(), type)
        own[:] = torch.from_numpy(gguf.dequantize(data, type).copy())
        writer.add_tensor(names.get_name(part) + end, data, raw_dtype=type)
    return rows if bias else rows.mT


def _quantize(values, type):
    if type.name == "NVFP4":  # gguf can only read it. A block begins with four scales.
        shape = len(values), values.shape[1] // 64, 36
        blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        blocks[..., :4] &= 127
        return blocks.reshape(len(values), -1)
    if not type.name.endswith("_K"):
        return gguf.quantize(values, type)
    return random_k_blocks(type.name, *values.shape)


def random_k_blocks(kind, outputs, inputs):
    """gguf can only read K-quants. Any bytes will do for a block, but for its float16 factors."""
    rng, size = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = rng.integers(256, size=(outputs, inputs // 256, size), dtype=np.uint8)
    factors = (blocks[..., -2:] if kind == "Q6_K" else blocks[..., :4]).view(np.float16)
    factors[:] = rng.uniform(5e-5, 1.5e-4, factors.shape)
    return blocks.reshape(outputs, -1)


def _describe(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "head_dim" in config:
        writer.add_key_length(config["head_dim"])
    if config["model_type"] == "gpt_oss":
        writer.add_sliding_window(config["sliding_window"])
        config = config | {"moe_intermediate_size": config["intermediate_size"]}
    if "moe_intermediate_size" in config:
        writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    rope = config["rope_parameters"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        from transformers import LlamaConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**config))
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
