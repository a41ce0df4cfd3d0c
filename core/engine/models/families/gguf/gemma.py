"""Gemma 2, 3, 3n and 4."""

from statistics import NormalDist

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.family import ENDS, GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import (
    LLAMA_TENSORS,
    Json,
)
from engine.models.hf_config import HfConfig

_GEMMA_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA: Names = {
    **LLAMA_TENSORS,
    **{key: (name, undo.less_one) for key, name in _GEMMA_NORMS.items()},
}
_GEMMA_ENDS: Names = {**ENDS, "output_norm": ("model.norm", undo.less_one)}
_PER_LAYER: Names = {
    **LLAMA_TENSORS,
    **_GEMMA_NORMS,
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA3N: Names = {
    **_PER_LAYER,
    "altup_correct_coef": "altup.correction_coefs",
    "altup_correct_scale.weight": "altup.correct_output_scale",
    "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router",
    "altup_router_norm": "altup.router_norm",
    "laurel_l": "laurel.linear_left",
    "laurel_r": "laurel.linear_right",
    "laurel_post_norm": "laurel.post_laurel_norm",
}
_PER_LAYER_ENDS: Names = {
    **ENDS,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GEMMA3N_ENDS: Names = {
    **_PER_LAYER_ENDS,
    "altup_proj": "model.altup_projections.{}",
    "altup_unembd_proj": "model.altup_unembed_projections.{}",
}
_GEMMA4: Names = {
    **_PER_LAYER,
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_gate_exps.weight ffn_up_exps.weight": ("experts.gate_up_proj", undo.halves),
    "ffn_down_exps.weight": "experts.down_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _layer_types(header: Header, period: int) -> list[str]:
    """Every `period`th layer sees the whole context, unless the file says otherwise."""
    pattern = header.keys.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(i + 1) % pattern for i in range(header.keys.count("block_count"))]
    return [f"{'sliding' if slides else 'full'}_attention" for slides in pattern]


def _query_scalar(config: Json, layers_of_27b: int) -> int:
    """Files lack it. It is the head size in every published model but the 27B ones."""
    largest = config["num_hidden_layers"] == layers_of_27b
    size = config["hidden_size"] // config["num_attention_heads"]
    return int(size if largest else config["head_dim"])


def _gemma2(config: Json, header: Header) -> Json:
    keys = header.keys
    return {
        "query_pre_attn_scalar": _query_scalar(config, 46),
        "sliding_window": keys.get("attention.sliding_window", 4096),
        "layer_types": _layer_types(header, 2),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30),
    }


def _gemma3(config: Json, header: Header, period: int = 6) -> Json:
    keys = header.keys
    window = keys.get("attention.sliding_window")
    return {
        "query_pre_attn_scalar": _query_scalar(config, 62),
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(header, period if window else 1),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "rope_parameters": {"full_attention": config["rope_parameters"]},
        "rope_local_base_freq": keys.get("rope.freq_base_swa"),
    }


def _gemma3n(config: Json, header: Header) -> Json:
    keys = header.keys
    deviations = keys.get("activation_sparsity_scale")
    return _gemma3(config, header, period=5) | {
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30),
        "altup_active_idx": keys.get("altup.active_idx"),
        "altup_num_inputs": keys.get("altup.num_inputs"),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": header.outputs("per_layer_token_embd"),
        "laurel_rank": header.outputs("laurel_l"),
        "num_kv_shared_layers": int(keys.amount("attention.shared_kv_layers", 15)),
        "activation_sparsity_pattern": deviations and list(map(NormalDist().cdf, deviations)),
    }


def _gemma4(config: Json, header: Header) -> Json:
    """The shared keys describe the full layers, whose still pairs have a divisor of 1e30."""
    keys, kinds = header.keys, _layer_types(header, 6)
    local = keys.count("attention.key_length_swa")
    keys.require("rope.dimension_count_swa", local)

    def each(key: str) -> list[int]:
        listed = isinstance(keys.get(key), list)
        return (
            keys.each(key, len(kinds), HfConfig.count) if listed else [keys.count(key)] * len(kinds)
        )

    sizes, shared = (
        each("feed_forward_length"),
        keys.count("attention.shared_kv_layers", 0, least=0),
    )
    heads = [
        {"head_dim": config["head_dim"] if "full" in kind else local, "num_key_value_heads": count}
        for kind, count in zip(kinds, each("attention.head_count_kv"), strict=True)
    ]
    experts = header.find("ffn_down_exps.weight")
    return {
        "layer_types": kinds,
        "per_layer_config": {str(index): own for index, own in enumerate(heads)},
        "num_key_value_heads": heads[0]["num_key_value_heads"],
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", 10_000)},
        },
        "attention_k_eq_v": f"blk.{kinds.index('full_attention')}.attn_v.weight"
        not in header.entries,
        "num_kv_shared_layers": shared,
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30) or None,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": header.outputs("per_layer_token_embd"),
        "enable_moe_block": experts is not None,
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
        "per_expert_scale": experts is not None and experts.format.name != "NVFP4",
    }


FAMILIES = {
    "gemma2": GgufFamily("Gemma2ForCausalLM", "gemma2", _GEMMA, _gemma2, _GEMMA_ENDS),
    "gemma3": GgufFamily("Gemma3ForCausalLM", "gemma3_text", _GEMMA, _gemma3, _GEMMA_ENDS),
    "gemma3n": GgufFamily("Gemma3nForCausalLM", "gemma3n_text", _GEMMA3N, _gemma3n, _GEMMA3N_ENDS),
    "gemma4": GgufFamily("Gemma4ForCausalLM", "gemma4_text", _GEMMA4, _gemma4, _PER_LAYER_ENDS),
}
