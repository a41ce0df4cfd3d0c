"""GLM, MiniMax, MiMo and Step. GLM-4.7-Flash and Kimi K2 come as deepseek2."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import ENDS, GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf import deepseek
from engine.models.families.gguf.usual import (
    LLAMA_TENSORS,
    ROUTED_TENSORS,
    Json,
    gated_mlp,
    routing,
    sparse_layers,
)

_GLM4: Names = {**ROUTED_TENSORS, "post_attention_norm": "post_attention_layernorm"}
_MINIMAX: Names = {
    **LLAMA_TENSORS,
    **gated_mlp("_exps", "block_sparse_moe.experts.{}", "w1 w3 w2"),
    "ffn_gate_inp": "block_sparse_moe.gate",
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
}
_MIMO: Names = {**ROUTED_TENSORS, "attn_sinks.weight": "self_attn.attention_sink_bias"}


def _with_offsets(names: Names) -> Names:
    """The file has 1 + each norm's weight."""
    return {
        key: (name, undo.less_one) if key.endswith("norm") and isinstance(name, str) else name
        for key, name in names.items()
    }


_STEP: Names = {
    **_with_offsets(LLAMA_TENSORS),
    **gated_mlp("_exps", "moe"),
    **gated_mlp("_shexp", "share_expert"),
    "attn_gate": "self_attn.g_proj",
    "ffn_gate_inp": "moe.gate",
    "exp_probs_b.bias": "moe.router_bias",
}


def _glm4(config: Json, header: Header) -> Json:
    rope = {"partial_rotary_factor": 1} | config["rope_parameters"]
    return routing(header) | {
        "rope_parameters": rope,
        "use_qk_norm": bool(header.find("attn_q_norm.weight")),
    }


def _glm5(config: Json, header: Header) -> Json:
    settings = deepseek.settings(config, header)
    if listed := header.keys.get("attention.indexer.types"):
        own = listed[: config["num_hidden_layers"]]
        return settings | {"indexer_types": ["full" if each else "shared" for each in own]}
    if config["max_position_embeddings"] >= 1 << 20:  # An early file of GLM-5.2.
        return settings | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return settings


def _minimax(config: Json, header: Header) -> Json:
    size = config.get("moe_intermediate_size")
    return routing(header, normalized=True) | {"intermediate_size": size}


def _sliding(config: Json, header: Header) -> tuple[Json, int]:
    """The keys for a model whose layers are of two kinds, and the first that slides, or else 0."""
    pattern = header.keys.get("attention.sliding_window_pattern", ())
    slides = [bool(each) for each in pattern[: config["num_hidden_layers"]]]
    settings = {
        "layer_types": [f"{'sliding' if each else 'full'}_attention" for each in slides],
        "sliding_window": header.keys.get("attention.sliding_window"),
        "mlp_layer_types": sparse_layers(config, header),
    }
    return settings, slides.index(True) if any(slides) else 0


def _of_layer(config: Json, key: str, layer: int) -> object:
    return config[key][layer] if isinstance(config[key], list) else config[key]


def _mimo(config: Json, header: Header) -> Json:
    if header.find("attn_qkv.weight"):
        raise unsupported("a MiMo whose queries, keys and values are one matrix")
    (settings, sliding), keys = _sliding(config, header), header.keys
    full = {"partial_rotary_factor": 1} | config["rope_parameters"]
    local = full | {"rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    return {
        **routing(header, normalized=True),
        **settings,
        "num_key_value_heads": _of_layer(config, "num_key_value_heads", 0),
        "swa_num_key_value_heads": _of_layer(config, "num_key_value_heads", sliding),
        "v_head_dim": keys.get("attention.value_length"),
        "attention_value_scale": keys.get("attention.value_scale"),
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
    }


def _step(config: Json, header: Header) -> Json:
    (settings, sliding), keys = _sliding(config, header), header.keys
    # Layers that do not slide rotate half of a head, and only they have their frequencies divided.
    full = config["rope_parameters"] | {"partial_rotary_factor": 0.5}
    for key in {"short_factor", "long_factor"} & set(full):
        full[key] = full[key][: config["head_dim"] // 4]
    local = {"rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    heads = {"num_attention_heads": "heads", "num_key_value_heads": "groups"}
    return {
        **routing(header),
        **settings,
        **{key: _of_layer(config, key, 0) for key in heads},
        "attention_other_setting": {
            f"num_attention_{name}": _of_layer(config, key, sliding) for key, name in heads.items()
        },
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "share_expert_dim": header.outputs("ffn_up_shexp"),
        "swiglu_limits": keys.get("swiglu_clamp_exp"),
        "swiglu_limits_shared": keys.get("swiglu_clamp_shexp"),
    }


FAMILIES = {
    "glm4moe": GgufFamily("Glm4MoeForCausalLM", "glm4_moe", _GLM4, _glm4, predicts=True),
    "glm-dsa": GgufFamily(
        "GlmMoeDsaForCausalLM", "glm_moe_dsa", deepseek.TENSORS, _glm5, predicts=True
    ),
    "minimax-m2": GgufFamily("MiniMaxM2ForCausalLM", "minimax_m2", _MINIMAX, _minimax),
    "mimo2": GgufFamily("MiMoV2FlashForCausalLM", "mimo_v2_flash", _MIMO, _mimo),
    "step35": GgufFamily("Step3p5ForCausalLM", "step3p5", _STEP, _step, _with_offsets(ENDS)),
}
