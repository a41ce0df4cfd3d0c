"""A tiny DeepSeek V4 in the forms in which the real ones are published."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.families import load_eagerly, save_tiny

SIZES = {"hidden_size": 256, "head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 64, "hc_mult": 4}
RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP8 = r"(\.attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|shared_experts\.w\d)\.weight"
_NEWER_KEYS = "layer_types mlp_layer_types compress_rates rope_parameters partial_rotary_factor"


def save_published(folder, experts):
    """`experts` is "fp4", "fp8" or "nvfp4". Returns transformers' model of the same values."""
    plain = save_tiny("deepseek_v4", folder / "plain", compress_rates=RATIOS, **SIZES)
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in tensors.items():
        own = name.removeprefix("model.").replace("embed_tokens", "embed")
        own = own.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
        tensor *= 0.5 if tensor.dim() == 2 and tensor.is_floating_point() else 1
        kind = experts if ".experts." in own else "fp8" if re.search(_FP8, own) else None
        if kind is None:
            stored[own] = tensor
            continue
        pieces, tensors[name] = {"fp8": _fp8, "fp4": _mxfp4, "nvfp4": _nvfp4}[kind](tensor)
        stored |= {own.removesuffix("weight") + end: piece for end, piece in pieces.items()}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    save_file(stored | {"mtp.0.enorm.weight": torch.ones(3)}, folder / "model.safetensors")

    config = json.loads((plain / "config.json").read_text())
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    if experts == "nvfp4":
        listed = {f"layers.{i}.ffn.experts": {"quant_algo": "NVFP4"} for i in range(3)}
        scheme |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    config = {key: value for key, value in config.items() if key not in _NEWER_KEYS.split()} | {
        "compress_ratios": [0, 128, 4, 0],
        "num_hash_layers": 1,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
        "quantization_config": scheme,
        "expert_dtype": None if experts == "fp8" else "fp4",
    }
    (folder / "config.json").write_text(json.dumps(config))
    return load_eagerly(plain)


def _fp8(matrix):
    grid = [-(-size // 128) for size in matrix.shape]
    scales = torch.randint(-10, -7, grid, generator=torch.Generator().manual_seed(0)).exp2()
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    each = each[: matrix.shape[0], : matrix.shape[1]]
    values = (matrix / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": values, "scale": scales.to(torch.float8_e8m0fnu)}, values.float() * each


def _fp4(matrix, scales):
    """The bytes, and what they stand for."""
    each = scales.repeat_interleave(matrix.shape[1] // scales.shape[1], 1)
    codes = ((matrix / each)[..., None] - FP4).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), FP4[codes] * each


def _mxfp4(matrix):
    scales = (matrix.unflatten(1, (-1, 32)).abs().amax(-1) / 6).log2().ceil().exp2()
    values, exact = _fp4(matrix, scales)
    return {"weight": values.view(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}, exact


def _nvfp4(matrix):
    whole = matrix.abs().max() / 6 / 448
    scales = (matrix.unflatten(1, (-1, 16)).abs().amax(-1) / 6 / whole).to(torch.float8_e4m3fn)
    values, exact = _fp4(matrix, scales.float() * whole)
    pieces = {"weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.tensor(1.0)}
    return {"weight": values, **pieces}, exact


_GGUF_NAMES = [  # Applied in order, to transformers' names.
    (r"^model\.", ""),
    (r"^layers", "blk"),
    (r"^embed_tokens", "token_embd"),
    (r"^norm", "output_norm"),
    (r"^head", "output"),
    (r"^hc_head\.", "output_"),
    (r"attn\.indexer\.compressor\.w?", "indexer_compressor_"),
    (r"attn\.compressor\.w?", "attn_compressor_"),
    (r"attn\.indexer\.wq_b", "indexer.attn_q_b"),
    (r"attn\.indexer\.weights_proj", "indexer.proj"),
    (r"attn\.wo_", "attn_output_"),
    (r"attn\.w", "attn_"),
    (r"attn\.q_norm", "attn_q_a_norm"),
    (r"attn\.norm", "attn_kv_a_norm"),
    (r"attn\.attn_sink", "attn_sinks"),
    (r"ffn\.gate\.bias", "exp_probs_b.bias"),
    (r"ffn\.gate\.tid2eid", "ffn_gate_tid2eid"),
    (r"ffn\.gate", "ffn_gate_inp"),
    (r"ffn\.experts\.\d+\.(w\d)", r"ffn_\1_exps"),
    (r"ffn\.shared_experts\.(w\d)", r"ffn_\1_shexp"),
    *((f"_w{i}_", f"_{part}_") for i, part in enumerate(("gate", "down", "up"), 1)),
    (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
]
_GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "hash_layer_count": "num_hash_layers",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
}


def convert(folder, **changes):
    """What `save_published` wrote, with llama.cpp's converter's keys and names, in F32."""
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.gguf"
    keys = {key: config[source] for key, source in _GGUF_KEYS.items()} | {
        "expert_gating_func": 4,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 64,
        **dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), [config["swiglu_limit"]] * 3),
    }
    writer, stacks = gguf.GGUFWriter(path, "deepseek4"), {}
    for key, value in (keys | changes).items():
        writer.add_key_value(f"deepseek4.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, tensor in sorted(load_file(folder / "plain" / "model.safetensors").items()):
        for pattern, replacement in _GGUF_NAMES:
            name = re.sub(pattern, replacement, name)
        stacks.setdefault(name, []).append(tensor if tensor.is_floating_point() else tensor.int())
    for name, stack in stacks.items():
        writer.add_tensor(name, np.stack(stack) if stack[1:] else stack[0].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
