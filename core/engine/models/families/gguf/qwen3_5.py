"""Qwen3.5 and later, and Qwen3-Next."""

from collections.abc import Callable
from functools import partial

import numpy as np

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.family import ENDS, GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import LLAMA_TENSORS, Json, gated_mlp
from engine.models.formats.source import Source
from engine.models.layers.delta import rows_by_key_head


def _sizes(config: Json) -> tuple[int, int, int, int]:
    """Key heads, the heads that each serves, the size of a key, and that of a head."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    sizes = config["linear_key_head_dim"], config["linear_value_head_dim"]
    return key_heads, heads // key_heads, *sizes


def _expect_rows(rows: int, *sources: Source) -> None:
    if (found := sum((source.shape or (0,))[0] for source in sources)) != rows:
        raise ValueError(f"a delta layer's tensor has {found} rows, not {rows}")


def _untiled(layout: str, wanted: str, config: Json, source: Source) -> Source:
    """One of a tensor's parts, with each key head's heads together again. A file has the first of
    every key head, then the second, and so on. In `layout`, `k` stands for all queries and keys,
    `v` and `z` for a vector for each head, and any other letter for a number for each."""
    key_heads, group, key_size, size = _sizes(config)
    lengths = {"k": 2 * key_heads * key_size} | dict.fromkeys("vz", key_heads * group * size)
    ends = np.cumsum([lengths.get(part, key_heads * group) for part in layout])
    _expect_rows(ends[-1], source)
    parts = dict(zip(layout, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    rows = [
        parts[part] if part == "k" else parts[part].reshape(group, key_heads, -1).swapaxes(0, 1)
        for part in wanted
    ]
    return undo.picked(np.concatenate(rows, axis=None), source)


def _part(layout: str, wanted: str | None = None) -> Callable[[Json, Source], Source]:
    return partial(_untiled, layout, wanted or layout)


def _taps(config: Json, source: Source) -> Source:
    return undo.depthwise(config, _part("kv")(config, source))


def _rates(config: Json, source: Source) -> Source:
    return undo.log_of_rates(config, _part("a")(config, source))


def _by_key_head(config: Json, qkv: Source, gate: Source) -> Source:
    """Qwen3-Next's one matrix, which a file has as two."""
    key_heads, group, key_size, size = _sizes(config)
    widths = key_size, key_size, group * size, group * size
    _expect_rows(key_heads * sum(widths), qkv, gate)
    return undo.picked(np.argsort(rows_by_key_head(key_heads, widths)), qkv, gate)


_NET = "linear_attn"
_COMMON: Names = {
    **LLAMA_TENSORS,
    "attn_norm": ("input_layernorm", undo.less_one),
    "attn_q_norm": ("self_attn.q_norm", undo.less_one),
    "attn_k_norm": ("self_attn.k_norm", undo.less_one),
    "post_attention_norm": ("post_attention_layernorm", undo.less_one),
    **gated_mlp("_shexp", "mlp.shared_expert"),
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": ("mlp.shared_expert_gate", undo.as_table),
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_gate_exps.weight ffn_up_exps.weight": ("mlp.experts.gate_up_proj", undo.halves),
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ssm_norm": f"{_NET}.norm",
}
_NEXT: Names = {
    **_COMMON,
    "attn_qkv attn_gate": (f"{_NET}.in_proj_qkvz", _by_key_head),
    "ssm_in": f"{_NET}.in_proj_qkvz",  # The first files kept it whole.
    "ssm_ba": f"{_NET}.in_proj_ba",
    "ssm_conv1d": (f"{_NET}.conv1d", undo.depthwise),
    "ssm_dt.bias": f"{_NET}.dt_bias",
    "ssm_a": (f"{_NET}.A_log", undo.log_of_rates),
    "ssm_out": f"{_NET}.out_proj",
}
_QKV, _Z, _B, _A = (f"{_NET}.in_proj_{end}" for end in ("qkv", "z", "b", "a"))
TENSORS: Names = {
    **_COMMON,
    "attn_qkv": (_QKV, _part("kv")),
    "attn_gate": (_Z, _part("z")),
    "ssm_beta": (_B, _part("b")),
    "ssm_alpha": (_A, _part("a")),
    "attn_qkv_gate": [(_QKV, _part("kvz", "kv")), (_Z, _part("kvz", "z"))],
    "ssm_beta_alpha": [(_B, _part("ba", "b")), (_A, _part("ba", "a"))],
    "ssm_conv1d": (f"{_NET}.conv1d", _taps),
    "ssm_dt.bias": (f"{_NET}.dt_bias", _part("a")),
    "ssm_a": (f"{_NET}.A_log", _rates),
    "ssm_out": f"{_NET}.tiled_out_proj",
}
_ENDS: Names = {**ENDS, "output_norm": ("model.norm", undo.less_one)}


def _qwen3_next(config: Json, header: Header) -> Json:
    keys, layers = header.keys, range(config["num_hidden_layers"])
    heads = keys.count("ssm.time_step_rank")
    linear = (f"blk.{i}.ssm_a" in header.entries for i in layers)
    return {
        "layer_types": [f"{'linear' if each else 'full'}_attention" for each in linear],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "num_experts": keys.get("expert_count", 0),
        "shared_expert_intermediate_size": header.outputs("ffn_up_shexp"),
        "partial_rotary_factor": 1,  # Unless rope_parameters has another.
    }


def settings(config: Json, header: Header) -> Json:
    sections = header.keys.indices("rope.dimension_sections")[:3]  # The fourth axis is unused.
    rope = config["rope_parameters"] | {"mrope_section": sections}
    return _qwen3_next(config, header) | {"rope_parameters": rope, "linear_tiled_heads": True}


FAMILIES = {
    "qwen3next": GgufFamily(
        "Qwen3NextForCausalLM", "qwen3_next", _NEXT, _qwen3_next, _ENDS, predicts=True
    ),
    "qwen35": GgufFamily(
        "Qwen3_5ForCausalLM", "qwen3_5_text", TENSORS, settings, _ENDS, predicts=True
    ),
    "qwen35moe": GgufFamily(
        "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", TENSORS, settings, _ENDS, predicts=True
    ),
}
