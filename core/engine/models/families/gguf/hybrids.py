"""Mamba 2, Granite, LFM2 and Nemotron-H."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import ENDS, GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import (
    LLAMA_TENSORS,
    PAIRED_TENSORS,
    Json,
    gated_mlp,
    routing,
)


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


_MAMBA2: Names = {"attn_norm": "norm", **_mamba("mixer")}
_MAMBA2_ENDS = {**ENDS, "token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}
_GRANITE: Names = {
    **{key: name for key, name in PAIRED_TENSORS.items() if key not in gated_mlp("", "")},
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
    **LLAMA_TENSORS,
    **gated_mlp("", "feed_forward", "w1 w3 w2"),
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
_LFM2_MOE: Names = {
    **_LFM2,
    **gated_mlp("_exps", "feed_forward.experts.{}", "w1 w3 w2"),
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_NEMOTRON: Names = {
    **_MAMBA2,
    # The converter reorders queries and keys alike, and nothing rotates them.
    **{f"attn_{part}": f"mixer.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **{
        f"ffn_{part}{end}": f"mixer.{module}{part}_proj"
        for part in ("up", "down")
        for end, module in {"": "", "_exps": "experts.{}.", "_shexp": "shared_experts."}.items()
    },
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}


def _attending_layers(config: Json, other: str) -> Json:
    """A hybrid's file has each layer's KV heads, and 0 for a layer that does not attend."""
    heads = config["num_key_value_heads"]
    heads = heads if isinstance(heads, list) else [heads] * config["num_hidden_layers"]
    kinds = ["full_attention" if count else other for count in heads]
    return {"num_key_value_heads": max(heads), "layer_types": kinds}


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


def _lfm2_moe(config: Json, header: Header) -> Json:
    return {
        **_lfm2(config, header),
        **routing(header, normalized=True),
        "num_experts": header.keys.get("expert_count"),
        "num_dense_layers": header.keys.get("leading_dense_block_count", 0),
        "use_expert_bias": bool(header.find("exp_probs_b.bias")),
    }


def _nemotron(config: Json, header: Header) -> Json:
    keys, marks = header.keys, {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}

    def kind(layer: int) -> str:
        return next((marks[m] for m in marks if f"blk.{layer}.{m}.weight" in header.entries), "-")

    names = "mamba_num_heads n_groups ssm_state_size conv_kernel expand use_bias use_conv_bias"
    eps = config.get("rms_norm_eps") or keys.get("attention.layer_norm_epsilon")
    return {
        **routing(header),
        **_state_space(header, names),
        "num_key_value_heads": _attending_layers(config, "")["num_key_value_heads"],
        "layers_block_type": list(map(kind, range(config["num_hidden_layers"]))),
        "mamba_head_dim": keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank"),
        "layer_norm_epsilon": eps,
        "mlp_bias": bool(header.find("ffn_up.bias") or header.find("ffn_up_shexp.bias")),
        "intermediate_size": header.outputs("ffn_up"),
        "moe_shared_expert_intermediate_size": header.outputs("ffn_up_shexp"),
        "moe_latent_size": header.outputs("ffn_latent_down"),
    }


_NEMOTRON_FAMILY = GgufFamily(
    "NemotronHForCausalLM", "nemotron_h", _NEMOTRON, _nemotron, _MAMBA2_ENDS, "backbone.layers"
)
_GRANITE_FAMILY = GgufFamily("GraniteMoeHybridForCausalLM", "granitemoehybrid", _GRANITE, _granite)

FAMILIES = {
    "mamba2": GgufFamily(
        "Mamba2ForCausalLM", "mamba2", _MAMBA2, _mamba2, _MAMBA2_ENDS, "backbone.layers"
    ),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE_FAMILY),
    "lfm2": GgufFamily("Lfm2ForCausalLM", "lfm2", _LFM2, _lfm2, _LFM2_ENDS),
    "lfm2moe": GgufFamily("Lfm2MoeForCausalLM", "lfm2_moe", _LFM2_MOE, _lfm2_moe, _LFM2_ENDS),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON_FAMILY),
}
