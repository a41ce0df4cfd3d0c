"""From a GGUF file's keys to those of config.json that most architectures share."""

import math
from typing import Any

import numpy as np

from engine.models.checkpoint.gguf_files.header import Entry, Header
from engine.plugin import EngineError

_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_ROPE_KEYS = (
    *("rope.freq_base", "rope.freq_base_swa", "rope.dimension_count", "rope.scale_linear"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned"),
    *("rope.dimension_count_swa", "rope.dimension_sections"),
)
# llama.cpp's converter writes these, but it does not read them.
_UNREAD_ROPE_KEYS = tuple(
    f"rope.scaling.yarn_{key}"
    for key in ("attn_factor", "ext_factor", "beta_fast", "beta_slow", "log_multiplier", "truncate")
)
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""They hold a divisor for each frequency, and become part of the config."""
POOLING_MODES = (None, "mean", "cls", "lasttoken", None)
"""By `pooling_type`. The last is a reranker's, whose head says how it pools."""
_END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|eom|>", "<end_of_turn>", "<|return|>", "<|call|>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
)


def shared_config(header: Header) -> dict[str, Any]:
    keys, entries = header.keys, header.entries
    if "token_embd.weight" not in entries:
        raise unsupported("no token_embd.weight")
    if keys.has("prism.hadamard.version"):
        raise unsupported("weights that expect their inputs to be rotated (prism.hadamard)")
    if (pooling := keys.count("pooling_type", 0, least=0)) >= len(POOLING_MODES):
        raise unsupported(f"the pooling_type {pooling}")
    if pooling == 4 and "cls.output.weight" not in entries:
        raise unsupported("a reranker's pooling_type but no cls.output.weight")
    config = {ours: keys.get(key) for key, ours in _KEYS.items() if keys.has(key)}
    # Layers that predict further tokens follow the model's own.
    extra = keys.count("nextn_predict_layers", 0, least=0)
    config |= {
        "num_hidden_layers": keys.layer_count("block_count") - extra,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": bool(header.find("attn_q.bias")),
        "mlp_bias": bool(header.find("ffn_up.bias")),
        "router_dtype": "float32",
        "pooling_mode": POOLING_MODES[pooling],
        "dtype": _dtype({entry.format.name for entry in entries.values()}),
        "eos_token_id": _end_tokens(header.metadata),
    }
    if isinstance(keys.get("attention.head_count"), list):  # One for each layer.
        heads = max(keys.indices("attention.head_count"))
    else:
        heads = keys.count("attention.head_count", least=0)
    config.setdefault("num_key_value_heads", heads)
    if not heads:
        return config
    queries = header.outputs("attn_q") or keys.count("embedding_length")
    size = config["head_dim"] = keys.count("attention.key_length", queries // heads)
    turned = keys.count("rope.dimension_count", size)
    rope = _rope(header, turned)
    if turned != size:  # Rounded up, since the size is multiplied by it and rounded down.
        rope["partial_rotary_factor"] = math.nextafter(turned / size, math.inf)
    return config | {"rope_parameters": rope}


def unread_rope_keys(header: Header, config: dict[str, Any]) -> list[str]:
    rope = config.get("rope_parameters", ())
    read = tuple(key.replace("mscale_all_dim", "log_multiplier") for key in rope)
    found = (key for key in _UNREAD_ROPE_KEYS if header.keys.has(key))
    return [key for key in found if key.removeprefix("rope.scaling.yarn_") not in read]


def unsupported(what: str, instead: str = "another file") -> EngineError:
    return EngineError(
        f"The GGUF file has {what}, which engine does not support. Use {instead}, or the model's "
        "safetensors weights."
    )


def _dtype(types: set[str]) -> str:
    """The one that holds the file's 16-bit tensors as they are."""
    if types <= {"F32", "I32"}:
        return "float32"
    return "float16" if "F16" in types and "BF16" not in types else "bfloat16"


def _rope(header: Header, turned: int) -> dict[str, Any]:
    """What llama.cpp makes of the keys, and of the divisors that may be stored."""
    keys, known = header.keys, {*_ROPE_KEYS, *_UNREAD_ROPE_KEYS}
    if unknown := sorted(k for k in keys.values if k.startswith("rope.") and k not in known):
        raise unsupported(f"the setting {unknown[0]}")
    kind = keys.choice("rope.scaling.type", {k: k for k in ("none", "linear", "yarn")}, "linear")
    factor = keys.amount("rope.scaling.factor", keys.amount("rope.scale_linear", 0)) or 1.0
    factor = 1.0 if kind == "none" else factor
    gain = keys.number("rope.scaling.attn_factor", 1)
    trained = keys.get("rope.scaling.original_context_length") or keys.get("context_length")
    both, short, long = map(header.entries.get, ROPE_TENSORS)
    rope = {"rope_theta": keys.number("rope.freq_base", 10_000), "factor": factor}
    if kind == "yarn":
        if both or short or long:
            raise unsupported("two kinds of RoPE scaling")
        return rope | {
            "rope_type": "yarn",
            "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
            "original_max_position_embeddings": trained,
        }
    if not (both or short or long) and gain == 1:
        return rope | {"rope_type": "default" if factor == 1 else "linear"}
    return rope | {  # longrope can express Llama 3's divisors too, and a gain.
        "rope_type": "longrope",
        "short_factor": _divisors(both or short, turned, factor),
        "long_factor": _divisors(both or long, turned, factor),
        "factor": 1.0,
        "attention_factor": gain,
        "original_max_position_embeddings": trained,
    }


def _divisors(entry: Entry | None, turned: int, factor: float) -> list[float]:
    if entry is None:
        return [factor] * min(turned // 2, 1 << 16)
    if entry.format.name != "F32":
        raise unsupported(f"RoPE's frequencies as {entry.format.name}")
    stored = np.fromfile(entry.path, np.float32, math.prod(entry.shape), offset=entry.offset)
    return list((stored * factor).tolist())


def _end_tokens(metadata: dict[str, Any]) -> list[int]:
    """A file names one end token, where generation_config.json lists them all."""
    named = (metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    tokens, ends = metadata.get("tokenizer.ggml.tokens"), {*_END_TOKENS, "<|end|>"}
    found = {text: i for i, text in enumerate(tokens or ()) if text in ends}
    if "<|return|>" in found:  # In the harmony format, more messages may follow an <|end|>.
        found.pop("<|end|>", None)
    return sorted({token for token in (*named, *found.values()) if isinstance(token, int)})
