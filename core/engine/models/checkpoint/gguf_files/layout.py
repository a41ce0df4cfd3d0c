"""From GGUF's keys and tensor names to transformers'."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import dequantize

from engine.models.checkpoint.gguf_files.gpt_oss import with_stacks
from engine.models.checkpoint.gguf_files.header import Entry
from engine.models.families.rope import yarn_gain
from engine.models.hf_config import HfConfig
from engine.plugin import EngineError

_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", "llama"),
    "qwen2": ("Qwen2ForCausalLM", "qwen2"),
    "qwen3": ("Qwen3ForCausalLM", "qwen3"),
    "qwen3moe": ("Qwen3MoeForCausalLM", "qwen3_moe"),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss"),
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_ROPE_KEYS = (
    *("rope.freq_base", "rope.dimension_count", "rope.scale_linear", "rope.scaling.type"),
    *("rope.scaling.factor", "rope.scaling.attn_factor", "rope.scaling.original_context_length"),
    "rope.scaling.finetuned",
)
# llama.cpp's converter writes these, but it reads them for none of our architectures.
_UNREAD_ROPE_KEYS = tuple(
    f"rope.scaling.yarn_{key}"
    for key in ("attn_factor", "ext_factor", "beta_fast", "beta_slow", "log_multiplier", "truncate")
)
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYERS = {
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
_IN_GPT_OSS = _IN_LAYERS | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
}
_ROPE_FREQS = "rope_freqs.weight"


def hf_config(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The config.json that the file was made from, as far as it matters."""
    kind = str(metadata.get("general.architecture"))
    own = {key.removeprefix(f"{kind}."): value for key, value in metadata.items()}
    if kind not in _ARCHITECTURES or (kind == "llama" and own.get("expert_count")):
        raise _unsupported(f"the architecture {kind!r}" + " with experts" * (kind == "llama"))
    if "token_embd.weight" not in entries:
        raise _unsupported("no token_embd.weight")
    name, model_type = _ARCHITECTURES[kind]
    config = {ours: own[key] for key, ours in _KEYS.items() if key in own}
    config |= {
        "architectures": [name],
        "model_type": model_type,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
        "dtype": _dtype({entry.type.name for entry in entries.values()}),
        "eos_token_id": _end_tokens(metadata),
    }
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    if kind == "qwen3moe":
        config |= {"num_experts": own.get("expert_count"), "norm_topk_prob": True}
        config["router_dtype"] = "float32"
    if kind == "gpt-oss":
        config |= {"num_local_experts": own.get("expert_count"), "router_dtype": "float32"}
        config["intermediate_size"] = config.pop("moe_intermediate_size", None)
        config["sliding_window"] = own.get("attention.sliding_window", 128)
    heads, queries = config.get("num_attention_heads"), entries.get("blk.0.attn_q.weight")
    turned = 0  # Without these the model is refused, for what it lacks.
    if queries and isinstance(heads, int) and heads > 0:
        size = config.setdefault("head_dim", turned := queries.shape[0] // heads)
        if own.get("rope.dimension_count", size) != size:
            raise _unsupported("RoPE over only part of a head")
    return config | {"rope_parameters": _rope(own, entries.get(_ROPE_FREQS), turned)}


def unread_rope_keys(metadata: Mapping[str, Any]) -> list[str]:
    kind = metadata.get("general.architecture")
    return [key for key in _UNREAD_ROPE_KEYS if f"{kind}.{key}" in metadata]


def _dtype(types: set[str]) -> str:
    """The one that holds the file's 16-bit tensors as they are."""
    if types <= {"F32"}:
        return "float32"
    return "float16" if "F16" in types and "BF16" not in types else "bfloat16"


def _rope(own: Mapping[str, Any], stored: Entry | None, head_size: int) -> dict[str, Any]:
    """What llama.cpp makes of the keys, and of the divisors that may be `stored`."""
    known = {*_ROPE_KEYS, *_UNREAD_ROPE_KEYS}
    if unknown := sorted(key for key in own if key.startswith("rope.") and key not in known):
        raise _unsupported(f"the setting {unknown[0]}")
    keys = HfConfig(own, "The GGUF file")
    kind = keys.choice("rope.scaling.type", {k: k for k in ("none", "linear", "yarn")}, "linear")
    factor = keys.amount("rope.scaling.factor", keys.amount("rope.scale_linear", 0)) or 1.0
    factor = 1.0 if kind == "none" else factor
    gain, context = keys.number("rope.scaling.attn_factor", 1), own.get("context_length")
    rope = {"rope_theta": keys.number("rope.freq_base", 10_000), "factor": factor}
    if kind == "yarn":
        if stored:
            raise _unsupported("two kinds of RoPE scaling")
        trained = own.get("rope.scaling.original_context_length") or context
        return rope | {
            "rope_type": "yarn",
            "attention_factor": gain * yarn_gain(factor, 1),
            "original_max_position_embeddings": trained,
        }
    if not stored and gain == 1:
        return rope | {"rope_type": "default" if factor == 1 else "linear"}
    # Llama 3's scaling is stored as a divisor for each frequency. longrope can express that, and
    # a gain.
    divisors = dequantize(stored.read(), stored.type) if stored else np.ones(head_size // 2)
    factors = (divisors * factor).tolist()
    return rope | {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": gain,
        "original_max_position_embeddings": context,
    }


def _end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """A file names one end token, where generation_config.json lists them all."""
    named = (metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    ends: tuple[str, ...]
    ends = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
    ends += ("<|return|>", "<|call|>")
    tokens = metadata.get("tokenizer.ggml.tokens")
    found = [tokens.index(end) for end in ends if isinstance(tokens, list) and end in tokens]
    return sorted({token for token in (*named, *found) if isinstance(token, int)})


def renamed(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Under transformers' names, with experts apart. A name that is not known stays."""
    result, gpt_oss = {}, metadata.get("general.architecture") == "gpt-oss"
    in_layers = _IN_GPT_OSS if gpt_oss else _IN_LAYERS
    for name, entry in (with_stacks(entries) if gpt_oss else entries).items():
        stem, _, end = name.rpartition(".")
        layer, part = (
            found.groups() if (found := re.fullmatch(r"blk\.(\d+)\.(.+)", stem)) else ("", "")
        )
        if stem in _ENDS:
            result[f"{_ENDS[stem]}.{end}"] = entry
        elif part in in_layers:
            result[f"model.layers.{layer}.{in_layers[part]}.{end}"] = entry
        elif gpt_oss and part == "attn_sinks":
            result[f"model.layers.{layer}.self_attn.sinks"] = entry
        elif (stack := re.fullmatch(r"ffn_(gate|up|down)_exps", part)) and len(entry.shape) == 3:
            one = replace(entry, shape=entry.shape[1:])
            for expert in range(entry.shape[0]):
                ours = f"model.layers.{layer}.mlp.experts.{expert}.{stack[1]}_proj.{end}"
                result[ours] = replace(one, offset=entry.offset + expert * one.nbytes)
        elif name != _ROPE_FREQS:
            result[name] = entry
    return result


def _unsupported(what: str) -> EngineError:
    return EngineError(
        f"The GGUF file has {what}, which engine does not support. Use a file of one of "
        f"{', '.join(_ARCHITECTURES)}, or the model's safetensors weights."
    )
