"""From GGUF's keys and tensor names to transformers'."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import dequantize

from engine.models.checkpoint.gguf_files.header import Entry
from engine.models.hf_config import HfConfig
from engine.plugin import EngineError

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
_ROPE_FREQS = "rope_freqs.weight"


@dataclass(frozen=True)
class GgufFamily:
    """How one architecture's GGUF files differ from its folders in transformers' layout."""

    architecture: str
    model_type: str
    tensors: Mapping[str, str]
    """From GGUF's name for a module in a layer to transformers'. A key that has its ending, such
    as `attn_sinks.weight`, names one tensor."""
    config: Callable[[dict[str, Any], Mapping[str, Any]], dict[str, Any]] | None = None
    """Takes what the usual keys give and the file's own keys, and returns the config."""
    regroup: Callable[[Mapping[str, Entry]], Mapping[str, Entry]] = dict
    """Joins or splits tensors. Those that it gives transformers' names keep them."""
    pairs_neighbours: bool = False
    """The rows of queries and keys were reordered so that RoPE pairs neighbouring elements."""


def family_of(metadata: Mapping[str, Any], families: Mapping[str, GgufFamily]) -> GgufFamily:
    if (kind := str(metadata.get("general.architecture"))) not in families:
        raise unsupported(f"the architecture {kind!r}", f"a file of one of {', '.join(families)}")
    return families[kind]


def hf_config(
    family: GgufFamily, metadata: Mapping[str, Any], entries: Mapping[str, Entry]
) -> dict[str, Any]:
    """The config.json that the file was made from, as far as it matters."""
    kind = str(metadata.get("general.architecture"))
    own = {key.removeprefix(f"{kind}."): value for key, value in metadata.items()}
    if "token_embd.weight" not in entries:
        raise unsupported("no token_embd.weight")
    config = {ours: own[key] for key, ours in _KEYS.items() if key in own}
    config |= {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
        "dtype": _dtype({entry.type.name for entry in entries.values()}),
        "eos_token_id": _end_tokens(metadata),
    }
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    config = family.config(config, own) if family.config else config
    heads, queries = config.get("num_attention_heads"), entries.get("blk.0.attn_q.weight")
    turned = 0  # Without these the model is refused, for what it lacks.
    if queries and isinstance(heads, int) and heads > 0:
        size = config.setdefault("head_dim", turned := queries.shape[0] // heads)
        if own.get("rope.dimension_count", size) != size:
            raise unsupported("RoPE over only part of a head")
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
        raise unsupported(f"the setting {unknown[0]}")
    keys = HfConfig(own, "The GGUF file")
    kind = keys.choice("rope.scaling.type", {k: k for k in ("none", "linear", "yarn")}, "linear")
    factor = keys.amount("rope.scaling.factor", keys.amount("rope.scale_linear", 0)) or 1.0
    factor = 1.0 if kind == "none" else factor
    gain, context = keys.number("rope.scaling.attn_factor", 1), own.get("context_length")
    rope = {"rope_theta": keys.number("rope.freq_base", 10_000), "factor": factor}
    if kind == "yarn":
        if stored:
            raise unsupported("two kinds of RoPE scaling")
        trained = own.get("rope.scaling.original_context_length") or context
        return rope | {
            "rope_type": "yarn",
            "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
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


def renamed(family: GgufFamily, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Under transformers' names, with experts apart. A name that is not known stays."""
    result, in_layers = {}, family.tensors
    for name, entry in family.regroup(entries).items():
        stem, _, end = name.rpartition(".")
        layer, part = (
            found.groups() if (found := re.fullmatch(r"blk\.(\d+)\.(.+)", stem)) else ("", "")
        )
        if stem in _ENDS:
            result[f"{_ENDS[stem]}.{end}"] = entry
        elif part in in_layers:
            result[f"model.layers.{layer}.{in_layers[part]}.{end}"] = entry
        elif f"{part}.{end}" in in_layers:
            result[f"model.layers.{layer}.{in_layers[f'{part}.{end}']}"] = entry
        elif (stack := re.fullmatch(r"ffn_(gate|up|down)_exps", part)) and len(entry.shape) == 3:
            one = replace(entry, shape=entry.shape[1:])
            for expert in range(entry.shape[0]):
                ours = f"model.layers.{layer}.mlp.experts.{expert}.{stack[1]}_proj.{end}"
                result[ours] = replace(one, offset=entry.offset + expert * one.nbytes)
        elif name != _ROPE_FREQS:
            result[name] = entry
    return result


def unsupported(what: str, instead: str = "another file") -> EngineError:
    return EngineError(
        f"The GGUF file has {what}, which engine does not support. Use {instead}, or the model's "
        "safetensors weights."
    )
