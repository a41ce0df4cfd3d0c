"""DeepSeek V4, under DeepSeek's own names."""

from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import Json, gated_mlp

_SQRT_SOFTPLUS = 4  # of expert_gating_func


def _connection(theirs: str, ours: str) -> Names:
    return {f"{theirs}_{part}.weight": f"{ours}_{part}" for part in ("fn", "base", "scale")}


def _compressor(theirs: str, ours: str) -> Names:
    parts = {"kv": "wkv", "gate": "wgate", "norm": "norm", "ape.weight": "ape"}
    return {f"{theirs}_compressor_{a}": f"{ours}.compressor.{b}" for a, b in parts.items()}


_ENDS: Names = {
    "token_embd": "embed",
    "output_norm": "norm",
    "output": "head",
    **_connection("output_hc", "hc_head"),
}
_LAYER: Names = {
    **_connection("hc_attn", "hc_attn"),
    "attn_norm": "attn_norm",
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_sinks.weight": "attn.attn_sink",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    **_compressor("attn", "attn"),
    **_compressor("indexer", "attn.indexer"),
    "indexer.attn_q_b": "attn.indexer.wq_b",
    "indexer.proj": "attn.indexer.weights_proj",
    **_connection("hc_ffn", "hc_ffn"),
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "ffn.gate",
    "exp_probs_b.bias": "ffn.gate.bias",
    "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
    **gated_mlp("_exps", "ffn.experts.{}", "w1 w3 w2"),
    **gated_mlp("_shexp", "ffn.shared_experts", "w1 w3 w2"),
}
_KEYS = {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "num_hash_layers": "hash_layer_count",
    "q_lora_rank": "attention.q_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}


def _deepseek_v4(config: Json, header: Header) -> Json:
    keys, rope = header.keys, config["rope_parameters"]
    if keys.get("expert_gating_func") != _SQRT_SOFTPLUS:
        raise unsupported(f"the expert_gating_func {keys.get('expert_gating_func')!r:.20}")
    routed = keys.get("swiglu_clamp_exp")
    listed = (routed, keys.get("swiglu_clamp_shexp", routed))
    limit, *others = (x for each in listed for x in (each if isinstance(each, list) else [each]))
    if any(other != limit for other in others):
        raise unsupported("limits in swiglu_clamp_exp or swiglu_clamp_shexp that differ")
    return {ours: keys.get(theirs) for ours, theirs in _KEYS.items()} | {
        "swiglu_limit": limit,
        "rope_theta": rope["rope_theta"],
        "rope_parameters": rope | {"attention_factor": 1.0},
    }


FAMILIES = {
    "deepseek4": GgufFamily(
        "DeepseekV4ForCausalLM", "deepseek_v4", _LAYER, _deepseek_v4, _ENDS, layers="layers"
    )
}
