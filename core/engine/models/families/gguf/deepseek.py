"""DeepSeek V3 and V3.2."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import ROUTED_TENSORS, Json, routing

TENSORS: Names = {
    **ROUTED_TENSORS,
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
_SOFTMAX = 1  # of expert_gating_func


def settings(config: Json, header: Header) -> Json:
    keys, rope = header.keys, config["rope_parameters"] | {"partial_rotary_factor": 1}
    if keys.get("expert_gating_func") == _SOFTMAX or not header.find("exp_probs_b.bias"):
        raise unsupported("the router of DeepSeek V2", "a file of DeepSeek V3 or later")
    if keys.has("attention.temperature_scale"):
        raise unsupported("the setting attention.temperature_scale")
    if strength := keys.amount("rope.scaling.yarn_log_multiplier", 0):
        # It scales all of a head's elements, in place of the rotated ones alone.
        gain = keys.number("rope.scaling.attn_factor", 1)
        rope |= {"mscale_all_dim": 10 * strength, "attention_factor": gain}
    for key in ("beta_fast", "beta_slow"):  # Kimi K2's are not the usual ones.
        if keys.has(stored := f"rope.scaling.yarn_{key}"):
            rope[key] = keys.number(stored)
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
        **routing(header),
        "index_n_heads": keys.get("attention.indexer.head_count"),
        "index_head_dim": keys.get("attention.indexer.key_length"),
        "index_topk": keys.get("attention.indexer.top_k"),
    }


FAMILIES = {
    "deepseek2": GgufFamily(
        "DeepseekV3ForCausalLM", "deepseek_v3", TENSORS, settings, predicts=True
    ),
    "deepseek32": GgufFamily(
        "DeepseekV32ForCausalLM", "deepseek_v32", TENSORS, settings, predicts=True
    ),
}
