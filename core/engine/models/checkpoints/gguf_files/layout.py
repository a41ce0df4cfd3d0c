"""From GGUF's keys and tensor names to transformers'."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gguf import dequantize

from engine.models.checkpoints.gguf_files.header import Entry
from engine.plugin import EngineError

_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", "llama"),
    "qwen2": ("Qwen2ForCausalLM", "qwen2"),
    "qwen3": ("Qwen3ForCausalLM", "qwen3"),
    "qwen3moe": ("Qwen3MoeForCausalLM", "qwen3_moe"),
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
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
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
    types = {entry.type.name for entry in entries.values()} - {"F32"}
    config |= {
        "architectures": [name],
        "model_type": model_type,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
        "dtype": "float16" if types == {"F16"} else "bfloat16" if types else "float32",
        "eos_token_id": _end_tokens(metadata),
    }
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    if kind == "qwen3moe":
        config |= {"num_experts": own.get("expert_count"), "norm_topk_prob": True}
    heads, queries = config.get("num_attention_heads"), entries.get("blk.0.attn_q.weight")
    if queries and isinstance(heads, int) and heads > 0:
        size = config.setdefault("head_dim", queries.shape[0] // heads)
        if own.get("rope.dimension_count", size) != size:
            raise _unsupported("RoPE over only part of a head")
    return config | {"rope_parameters": _rope(own, entries.get(_ROPE_FREQS))}


def _rope(own: Mapping[str, Any], divisors: Entry | None) -> dict[str, Any]:
    known = {*_ROPE_KEYS, "rope.dimension_count", "rope.scaling.finetuned"}
    if unknown := sorted(key for key in own if key.startswith("rope.") and key not in known):
        raise _unsupported(f"the setting {unknown[0]}")
    rope = {"rope_theta": 10_000.0} | {
        ours: own[key] for key, ours in _ROPE_KEYS.items() if key in own
    }
    if rope.setdefault("rope_type", "linear" if "factor" in rope else "none") == "none":
        rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    if divisors is None:
        return rope
    if rope["rope_type"] != "default":
        raise _unsupported("two kinds of RoPE scaling")
    # Llama 3's scaling is stored as a divisor for each frequency, which longrope can express.
    factors = dequantize(divisors.read(), divisors.type).tolist()
    return rope | {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": own.get("context_length"),
    }


def _end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """A file names one end token, where generation_config.json lists them all."""
    named = (metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    ends = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
    tokens = metadata.get("tokenizer.ggml.tokens")
    found = [tokens.index(end) for end in ends if isinstance(tokens, list) and end in tokens]
    return sorted({token for token in (*named, *found) if isinstance(token, int)})


def renamed(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Under transformers' names, with experts apart. A name that is not known stays."""
    result = {}
    for name, entry in entries.items():
        stem, _, end = name.rpartition(".")
        layer, part = (
            found.groups() if (found := re.fullmatch(r"blk\.(\d+)\.(.+)", stem)) else ("", "")
        )
        if stem in _ENDS:
            result[f"{_ENDS[stem]}.{end}"] = entry
        elif part in _IN_LAYERS:
            result[f"model.layers.{layer}.{_IN_LAYERS[part]}.{end}"] = entry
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
