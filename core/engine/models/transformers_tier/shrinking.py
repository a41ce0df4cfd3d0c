"""A config.json made tiny, with every kind of layer and every switch as it was. No torch.

Heads keep their size, so all that describes RoPE stays true. Windows become short enough for a
short prompt to cross them, and caps low enough for random weights to reach them.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

VOCABULARY = 300
WINDOW = 11  # No divisor of a block.
ROPE_SWITCH = 42

Values = dict[str, Any]

_HIDDEN = ("hidden_size", "n_embd", "d_model", "vt_hidden_size")
_HEADS: tuple[str, ...] = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "attention_heads",
    "num_heads",
)
_HEADS += ("vt_num_attention_heads",)
_LAYERS: tuple[str, ...] = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_LAYERS += ("vt_num_hidden_layers",)
_LIKE_HIDDEN = ("word_embed_proj_dim", "embedding_size", "mm_hidden_size", "block_dim", "conv_dim")
_LIKE_TEXT = ("out_hidden_size", "text_hidden_size")
_LAYER_NUMBERS = ("_layers", "_idxs", "_indexes", "_indices", "_layer_ids")
_FIRST_OF_A_KIND = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_PERIODS = ("_interval", "_pattern", "_step", "_freq", "_period", "_every_n_layers")
_GROUP = 8
_LARGEST = 3e38  # in float32
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

_AT_MOST: dict[tuple[str, ...], float] = {  # By how a key ends. The first that fits counts.
    ("vocab_size", "vocab_size_per_layer_input"): VOCABULARY,
    ("sliding_window", "window_size", "attention_chunk_size", "index_topk"): WINDOW,
    ("floor_scale",): 13,
    ("chunk_size",): 32,
    ("ssm_state_size",): 8,  # A larger state would make a block longer than the prompts.
    ("linear_value_head_dim",): 32,  # Likewise.
    ("moe_intermediate_size", "expert_intermediate_size", "expert_dim", "moe_latent_size"): 32,
    ("intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "ff_dim"): 96,
    ("n_inner", "dff"): 96,
    ("_lora_rank", "hidden_size_per_layer_input", "laurel_rank"): 32,
    ("num_experts", "num_local_experts", "n_routed_experts"): 8,
    ("experts_per_tok", "experts_per_token", "top_k_experts", "moe_k", "moe_topk", "moe_top_k"): 3,
    ("n_group", "num_expert_group"): 4,
    ("topk_group", "n_groups", "o_groups", "linear_num_key_heads"): 2,
    ("linear_num_value_heads", "mamba_num_heads"): 4,
    ("swa_num_key_value_heads",): 4,  # transformers takes them to be twice the others.
    ("key_value_heads", "num_kv_heads", "num_attention_groups"): 2,
    ("num_attention_heads",): 4,
    ("swiglu_limit", "swiglu_limits", "swiglu_limits_shared", "swiglu_limit_list", "clip_qkv"): 1.0,
    ("softcapping", "softcap", "soft_cap", "logit_cap"): 2.0,
}


def shrink(values: Mapping[str, Any], implied: Mapping[str, Any] | None = None) -> Values:
    """`implied` is the config as transformers completes it, for the sizes that it leaves out."""
    tiny = _shrink(deepcopy(dict(values)), implied or {})
    text = tiny.get("text_config") or tiny
    for section in [tiny, *(each for each in tiny.values() if isinstance(each, dict))]:
        for key in ("quantization_config", "compression_config", "auto_map", "torch_dtype"):
            section.pop(key, None)
        section.update({key: text["hidden_size"] for key in _LIKE_TEXT if section.get(key)})
        if "dtype" in section:
            section["dtype"] = "float32"
    return tiny | {"dtype": "float32"}


def _shrink(values: Values, implied: Mapping[str, Any]) -> Values:
    for key, value in implied.items():
        if key.endswith("_config") and isinstance(value, dict) and "model_type" in value:
            values[key] = _shrink(values.get(key) or {}, value)
    if rates := implied.get("compress_rates"):  # Tokens that make one key.
        values["compress_rates"] = {kind: min(rate, _GROUP) for kind, rate in rates.items()}
    old = {**implied, **values}
    new = {key: _capped(key, value) for key, value in old.items()}
    for change in (_narrow, _cut_layers, _hasten_rope):
        change(old, new)
    for key, token in _SPECIAL_TOKENS.items():
        if old.get(key) is not None:
            new[key] = token
    # What transformers derives from other keys, it derives again.
    return {
        key: value
        for key, value in new.items()
        if key in values or (value != old[key] and not isinstance(value, list | dict))
    }


def _capped(key: str, value: Any) -> Any:
    most = next((most for ends, most in _AT_MOST.items() if key.endswith(ends)), None)
    if isinstance(value, list):
        return [_capped(key, each) for each in value]
    if type(value) is float and value > _LARGEST:  # Some files spell infinity so.
        return _LARGEST
    return min(value, most) if most and type(value) in (int, type(most)) else deepcopy(value)


def _first(values: Values, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if type(values.get(key)) is int), None)


def _narrow(old: Values, new: Values) -> None:
    if not (width := _first(old, _HIDDEN)):
        return
    hidden = 64
    if heads := _first(old, _HEADS):
        for key in (*_HEADS, "num_key_value_heads", "num_kv_heads"):
            if old.get(key) == old[heads]:
                new[key] = min(old[heads], 4)
        size = old.get("head_dim") or old[width] // old[heads]
        if size * old[heads] == old[width] and "kv_lora_rank" not in old:
            hidden = size * new[heads]
    for key in (*_HIDDEN, *_LIKE_HIDDEN):
        if old.get(key) == old[width]:
            new[key] = hidden
    for count, size in (("mamba_n_heads", "mamba_d_head"), ("num_heads", "head_dim")):
        expansion = old.get("mamba_expand") or old.get("expand")
        if expansion and type(old.get(count)) is type(old.get(size)) is int:
            new[count] = expansion * hidden // old[size]


def _cut_layers(old: Values, new: Values) -> None:
    """Keep the first layers, as many as it takes to have one of each kind."""
    name = _first(old, _LAYERS)
    total = old[name] if name else len(old.get("layers_block_type") or ())
    if total <= 4:  # Lists so short may be about anything.
        return
    numbered = [k for k, v in old.items() if k.endswith(_LAYER_NUMBERS) and _are_numbers(v, total)]
    listed = [
        key
        for key, value in old.items()
        if (isinstance(value, list) or (key.endswith("_pattern") and isinstance(value, str)))
        and total <= len(value) <= total + 3  # Layers that predict further tokens may follow.
        and key not in numbered
    ]
    own = {int(i): each for i, each in (old.get("per_layer_config") or {}).items()}
    kinds = [
        repr([own.get(i), *(new[key][i] for key in listed), *(i in old[key] for key in numbered)])
        for i in range(total)
    ]
    counts = {key: value for key, value in old.items() if type(value) is int and value < total}
    needed = [2, *(kinds.index(kind) + 1 for kind in kinds)]
    needed += [counts[key] + 1 for key in _FIRST_OF_A_KIND if key in counts]
    needed += [value for key, value in counts.items() if key.endswith(_PERIODS)]
    sharing = bool(old.get("num_kv_shared_layers"))  # Then each kind comes twice.
    if (kept := max(needed) * (1 + sharing)) >= total:
        return
    if sharing:
        new["num_kv_shared_layers"] = kept // 2
    if own:
        new["per_layer_config"] = {str(i): each for i, each in own.items() if i < kept}
    _update(new, listed, lambda value: value[:kept] + value[total:])
    _update(new, numbered, lambda value: [i for i in value if i < kept])
    _update(new, [key for key in _LAYERS if old.get(key) == total], lambda _: kept)
    _update(new, old.keys() & {"moe_layer_end_index"}, lambda last: min(last, kept - 1))


def _are_numbers(value: Any, total: int) -> bool:
    """Whether it names layers, rather than says something of each."""
    return isinstance(value, list) and all(type(i) is int for i in value) and len(value) < total


def _update(values: Values, keys: Any, change: Callable[[Any], Any]) -> None:
    values.update({key: change(values[key]) for key in keys})


def _hasten_rope(old: Values, new: Values) -> None:
    """Bring forward what begins only past the length that the model was first trained on."""
    key = "original_max_position_embeddings"
    for rope in (new.get("rope_scaling"), new.get("rope_parameters")):
        if isinstance(rope, dict) and ("long_factor" in rope or "llama_4_scaling_beta" in rope):
            for holder in (rope, new):
                _update(holder, holder.keys() & {key}, lambda length: min(length, ROPE_SWITCH))
