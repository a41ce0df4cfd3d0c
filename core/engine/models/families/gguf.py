"""What the families are called in GGUF files, and what those call their keys and tensors."""

from collections.abc import Mapping
from typing import Any

from engine.models.checkpoint.gguf_files.layout import GgufFamily, unsupported
from engine.models.checkpoint.gguf_files.stacks import with_stacks

LLAMA_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
_GPT_OSS_TENSORS = LLAMA_TENSORS | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}


def _llama(config: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    if own.get("expert_count"):
        raise unsupported("the architecture 'llama' with experts")
    return config


def _qwen3_moe(config: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    experts = own.get("expert_count")
    return config | {"num_experts": experts, "norm_topk_prob": True, "router_dtype": "float32"}


def _gpt_oss(config: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    size = config.pop("moe_intermediate_size", None)
    return config | {
        "num_local_experts": own.get("expert_count"),
        "router_dtype": "float32",
        "intermediate_size": size,
        "sliding_window": own.get("attention.sliding_window", 128),
    }


GGUF_FAMILIES = {
    "llama": GgufFamily("LlamaForCausalLM", "llama", LLAMA_TENSORS, _llama, pairs_neighbours=True),
    "qwen2": GgufFamily("Qwen2ForCausalLM", "qwen2", LLAMA_TENSORS),
    "qwen3": GgufFamily("Qwen3ForCausalLM", "qwen3", LLAMA_TENSORS),
    "qwen3moe": GgufFamily("Qwen3MoeForCausalLM", "qwen3_moe", LLAMA_TENSORS, _qwen3_moe),
    "gpt-oss": GgufFamily("GptOssForCausalLM", "gpt_oss", _GPT_OSS_TENSORS, _gpt_oss, with_stacks),
}
"""By `general.architecture`."""
