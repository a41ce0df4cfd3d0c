"""What the families are called in GGUF files, and what those call their keys and tensors.

A setting that a file leaves out has the value that llama.cpp assumes for it.
"""

from statistics import NormalDist
from typing import Any

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import ENDS, GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header

Json = dict[str, Any]

_USUAL: Names = {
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
}
_PAIRED: Names = {
    **_USUAL,
    "attn_q": ("self_attn.q_proj", undo.unpaired),
    "attn_k": ("self_attn.k_proj", undo.unpaired),
}


def _mlp(theirs: str, ours: str, names: str = "gate_proj up_proj down_proj") -> Names:
    """A gated MLP's three matrices. `theirs` is the end of GGUF's names for them."""
    pairs = zip(("gate", "up", "down"), names.split(), strict=True)
    return {f"ffn_{part}{theirs}": f"{ours}.{name}" for part, name in pairs}


def _mamba(name: str) -> Names:
    return {
        "ssm_in": f"{name}.in_proj",
        "ssm_conv1d": (f"{name}.conv1d", undo.depthwise),
        "ssm_dt.bias": f"{name}.dt_bias",
        "ssm_a": (f"{name}.A_log", undo.log_of_rates),
        "ssm_d": (f"{name}.D", undo.flattened),
        "ssm_norm": (f"{name}.norm", undo.flattened),
        "ssm_out": f"{name}.out_proj",
    }


def _layer_types(header: Header, period: int, local: str = "sliding") -> list[str]:
    """Every `period`th layer sees the whole context, unless the file says otherwise."""
    pattern = header.keys.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(i + 1) % pattern for i in range(header.keys.count("block_count"))]
    return [f"{local if is_local else 'full'}_attention" for is_local in pattern]


def _attending_layers(config: Json, other: str) -> Json:
    """A hybrid's file has each layer's KV heads, and 0 for a layer that does not attend."""
    heads = config["num_key_value_heads"]
    heads = heads if isinstance(heads, list) else [heads] * config["num_hidden_layers"]
    kinds = ["full_attention" if count else other for count in heads]
    return {"num_key_value_heads": max(heads), "layer_types": kinds}


# Llama, Mixtral, SmolLM3, Phi-3 and Qwen

_MIXTRAL = GgufFamily(
    "MixtralForCausalLM",
    "mixtral",
    {
        **_PAIRED,
        **_mlp("_exps", "block_sparse_moe.experts.{}", "w1 w3 w2"),
        "ffn_gate_inp": "block_sparse_moe.gate",
    },
)
_PHI3: Names = {**_USUAL, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_QWEN3_MOE: Names = {**_USUAL, **_mlp("_exps", "mlp.experts.{}"), "ffn_gate_inp": "mlp.gate"}


def _smollm3(config: Json, header: Header) -> Json:
    return {"no_rope_layers": list(map(int, header.keys.get("attention.rope_pattern", ())))}


def _phi3(config: Json, header: Header) -> Json:
    trained = header.keys.get("rope.scaling.original_context_length")
    window = header.keys.get("attention.sliding_window") or None
    return {"original_max_position_embeddings": trained, "sliding_window": window}


def _qwen3_moe(config: Json, header: Header) -> Json:
    layers = range(config["num_hidden_layers"])
    dense = [i for i in layers if f"blk.{i}.ffn_up.weight" in header.entries]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


# GPT-2 and gpt-oss

_GPT2: Names = {
    "attn_norm": "ln_1",
    "ffn_norm": "ln_2",
    "attn_qkv.weight": ("attn.c_attn.weight", undo.transposed),
    "attn_output.weight": ("attn.c_proj.weight", undo.transposed),
    "ffn_up.weight": ("mlp.c_fc.weight", undo.transposed),
    "ffn_down.weight": ("mlp.c_proj.weight", undo.transposed),
    "attn_qkv.bias": "attn.c_attn.bias",
    "attn_output.bias": "attn.c_proj.bias",
    "ffn_up.bias": "mlp.c_fc.bias",
    "ffn_down.bias": "mlp.c_proj.bias",
}
_GPT2_ENDS: Names = {**ENDS, "token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
_GPT_OSS: Names = {
    **_USUAL,
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_exps.weight ffn_up_exps.weight": (
        "mlp.experts.gate_up_proj",
        undo.transposed_alternating,
    ),
    "ffn_gate_exps.bias ffn_up_exps.bias": (
        "mlp.experts.gate_up_proj_bias",
        undo.alternating_biases,
    ),
    "ffn_down_exps.weight": ("mlp.experts.down_proj", undo.transposed),
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}


def _gpt2(config: Json, header: Header) -> Json:
    return {
        "n_embd": config.get("hidden_size"),
        "n_head": config.get("num_attention_heads"),
        "n_layer": config["num_hidden_layers"],
        "n_positions": header.outputs("position_embd"),
        "n_inner": header.outputs("ffn_up"),
        "layer_norm_epsilon": header.keys.get("attention.layer_norm_epsilon"),
    }


def _gpt_oss(config: Json, header: Header) -> Json:
    return {
        "intermediate_size": config.get("moe_intermediate_size"),
        "sliding_window": header.keys.get("attention.sliding_window", 128),
    }


# Gemma

_GEMMA_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA: Names = {**_USUAL, **{key: (name, undo.less_one) for key, name in _GEMMA_NORMS.items()}}
_GEMMA_ENDS: Names = {**ENDS, "output_norm": ("model.norm", undo.less_one)}
_GEMMA3N: Names = {
    **_USUAL,
    **_GEMMA_NORMS,
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "altup_correct_coef": "altup.correction_coefs",
    "altup_correct_scale.weight": "altup.correct_output_scale",
    "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router",
    "altup_router_norm": "altup.router_norm",
    "laurel_l": "laurel.linear_left",
    "laurel_r": "laurel.linear_right",
    "laurel_post_norm": "laurel.post_laurel_norm",
}
_GEMMA3N_ENDS: Names = {
    **ENDS,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "altup_proj": "model.altup_projections.{}",
    "altup_unembd_proj": "model.altup_unembed_projections.{}",
}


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


# Llama 4

_LLAMA4: Names = {
    **_USUAL,
    **_mlp("", "feed_forward"),
    **_mlp("_shexp", "feed_forward.shared_expert"),
    "ffn_gate_inp": "feed_forward.router",
    "ffn_gate_exps.weight ffn_up_exps.weight": (
        "feed_forward.experts.gate_up_proj",
        undo.transposed_halves,
    ),
    "ffn_down_exps.weight": ("feed_forward.experts.down_proj", undo.transposed),
}


def _llama4(config: Json, header: Header) -> Json:
    layers = range(config["num_hidden_layers"])
    chunked = header.keys.get("attention.sliding_window") != 0
    rotates = header.keys.get("attention.rope_pattern", () if chunked else [True for _ in layers])
    return {
        "intermediate_size": config.get("moe_intermediate_size"),
        "intermediate_size_mlp": config.get("intermediate_size"),
        "moe_layers": [i for i in layers if f"blk.{i}.ffn_gate_inp.weight" in header.entries],
        "no_rope_layers": list(map(int, rotates)),
        "attention_chunk_size": 8192 if chunked else None,
        "attn_temperature_tuning": chunked,
        "use_qk_norm": config.get("num_local_experts") != 128,  # All but Maverick have it.
    }


# DeepSeek V3 and V3.2

_DEEPSEEK: Names = {
    **_QWEN3_MOE,
    **_mlp("_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b attn_v_b": ("self_attn.kv_b_proj", undo.keys_and_values),
    "attn_kv_b": "self_attn.kv_b_proj",  # in older files
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
_SIGMOID = 2  # of expert_gating_func


def _deepseek(config: Json, header: Header) -> Json:
    keys, rope = header.keys, config["rope_parameters"] | {"partial_rotary_factor": 1}
    if keys.get("expert_gating_func", _SIGMOID) != _SIGMOID or not header.find("exp_probs_b.bias"):
        raise unsupported("the router of DeepSeek V2", "a file of DeepSeek V3 or later")
    if keys.has("attention.temperature_scale"):
        raise unsupported("the setting attention.temperature_scale")
    if strength := keys.amount("rope.scaling.yarn_log_multiplier", 0):
        # It scales all of a head's elements, in place of the rotated ones alone.
        gain = keys.number("rope.scaling.attn_factor", 1)
        rope |= {"mscale_all_dim": 10 * strength, "attention_factor": gain}
    turned = keys.count("rope.dimension_count")
    key_size, value_size = (
        keys.count(f"attention.{part}_length_mla", keys.get(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    return {
        "rope_parameters": rope,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key_size - turned,
        "v_head_dim": value_size,
        "attention_bias": bool(header.find("attn_kv_a_mqa.bias")),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_routed_experts": keys.get("expert_count"),
        "n_shared_experts": keys.get("expert_shared_count"),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1,
        "index_n_heads": keys.get("attention.indexer.head_count"),
        "index_head_dim": keys.get("attention.indexer.key_length"),
        "index_topk": keys.get("attention.indexer.top_k"),
    }


# Mamba 2, Granite and LFM2

_MAMBA2: Names = {"attn_norm": "norm", **_mamba("mixer")}
_MAMBA2_ENDS = {**ENDS, "token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}
_GRANITE: Names = {
    **{key: name for key, name in _PAIRED.items() if key not in _mlp("", "")},
    **_mamba("mamba"),
    "ffn_gate ffn_up": ("shared_mlp.input_linear", undo.halves),
    "ffn_down": "shared_mlp.output_linear",
    "ffn_gate_shexp ffn_up_shexp": ("shared_mlp.input_linear", undo.halves),
    "ffn_down_shexp": "shared_mlp.output_linear",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps ffn_up_exps": ("block_sparse_moe.input_linear", undo.halves),
    "ffn_down_exps": "block_sparse_moe.output_linear",
}
_LFM2: Names = {
    **_USUAL,
    **_mlp("", "feed_forward", "w1 w3 w2"),
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "shortconv.conv": ("conv.conv", undo.depthwise),
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
}
_LFM2_ENDS: Names = {**ENDS, "token_embd_norm": "model.embedding_norm"}


def _state_space(header: Header, names: str) -> Json:
    """`names` are the family's own for the settings."""
    keys = header.keys
    sizes = map(keys.get, ("ssm.time_step_rank", "ssm.group_count", "ssm.state_size"))
    expand = keys.count("ssm.inner_size", 0, least=0) // keys.count("embedding_length")
    biases = (bool(header.find(f"ssm_{name}.bias")) for name in ("in", "conv1d"))
    values = *sizes, keys.get("ssm.conv_kernel"), expand, *biases
    return dict(zip(names.split(), values, strict=True))


def _mamba2(config: Json, header: Header) -> Json:
    names = "num_heads n_groups state_size conv_kernel expand use_bias use_conv_bias"
    # The converter makes up a context of a million tokens.
    context = min(config["max_position_embeddings"], 131_072)
    return _state_space(header, names) | {"max_position_embeddings": context}


def _granite(config: Json, header: Header) -> Json:
    keys = header.keys
    if not (shared := header.outputs("ffn_up_shexp") or header.outputs("ffn_up")):
        raise unsupported("a Granite mixture with no shared expert")
    ends = ("n_heads", "n_groups", "d_state", "d_conv", "expand", "proj_bias", "conv_bias")
    return {
        **_attending_layers(config, "mamba"),
        **_state_space(header, " ".join(f"mamba_{end}" for end in ends)),
        "num_local_experts": keys.get("expert_count", 0),
        "shared_intermediate_size": shared,
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "attention_multiplier": keys.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1,
        "residual_multiplier": keys.get("residual_scale") or 1,
        "logits_scaling": keys.get("logit_scale") or 1,
    }


def _lfm2(config: Json, header: Header) -> Json:
    if header.keys.get("attention.sliding_window"):
        raise unsupported("an LFM2 with a sliding window")
    return _attending_layers(config, "conv") | {
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": header.keys.get("shortconv.l_cache"),
        "conv_bias": bool(header.find("shortconv.conv.bias")),
    }


# BERT

_BERT: Names = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_BERT_ENDS: Names = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": ("embeddings.token_type_embeddings", undo.as_table),
    "token_embd_norm": "embeddings.LayerNorm",
}


def _bert(config: Json, header: Header) -> Json:
    if not config["pooling_mode"]:
        raise unsupported("a BERT with no pooling_type", "an embedding model's file")
    return {
        "max_position_embeddings": header.outputs("position_embd"),
        "type_vocab_size": header.outputs("token_types"),
        "layer_norm_eps": header.keys.get("attention.layer_norm_epsilon"),
    }


_GRANITE_FAMILY = GgufFamily("GraniteMoeHybridForCausalLM", "granitemoehybrid", _GRANITE, _granite)
GGUF_FAMILIES = {
    "llama": GgufFamily("LlamaForCausalLM", "llama", _PAIRED, with_experts=_MIXTRAL),
    "smollm3": GgufFamily("SmolLM3ForCausalLM", "smollm3", _PAIRED, _smollm3),
    "phi3": GgufFamily("Phi3ForCausalLM", "phi3", _PHI3, _phi3),
    "qwen2": GgufFamily("Qwen2ForCausalLM", "qwen2", _USUAL),
    "qwen3": GgufFamily("Qwen3ForCausalLM", "qwen3", _USUAL),
    "qwen3moe": GgufFamily("Qwen3MoeForCausalLM", "qwen3_moe", _QWEN3_MOE, _qwen3_moe),
    "gpt2": GgufFamily("GPT2LMHeadModel", "gpt2", _GPT2, _gpt2, _GPT2_ENDS, "h"),
    "gpt-oss": GgufFamily("GptOssForCausalLM", "gpt_oss", _GPT_OSS, _gpt_oss),
    "gemma2": GgufFamily("Gemma2ForCausalLM", "gemma2", _GEMMA, _gemma2, _GEMMA_ENDS),
    "gemma3": GgufFamily("Gemma3ForCausalLM", "gemma3_text", _GEMMA, _gemma3, _GEMMA_ENDS),
    "gemma3n": GgufFamily("Gemma3nForCausalLM", "gemma3n_text", _GEMMA3N, _gemma3n, _GEMMA3N_ENDS),
    "llama4": GgufFamily("Llama4ForCausalLM", "llama4_text", _LLAMA4, _llama4),
    "deepseek2": GgufFamily("DeepseekV3ForCausalLM", "deepseek_v3", _DEEPSEEK, _deepseek),
    "deepseek32": GgufFamily("DeepseekV32ForCausalLM", "deepseek_v32", _DEEPSEEK, _deepseek),
    "mamba2": GgufFamily(
        "Mamba2ForCausalLM", "mamba2", _MAMBA2, _mamba2, _MAMBA2_ENDS, "backbone.layers"
    ),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE_FAMILY),
    "lfm2": GgufFamily("Lfm2ForCausalLM", "lfm2", _LFM2, _lfm2, _LFM2_ENDS),
    "bert": GgufFamily("BertModel", "bert", _BERT, _bert, _BERT_ENDS, "encoder.layer"),
}
"""By `general.architecture`."""
