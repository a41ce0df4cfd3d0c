"""The tensor names and keys that most architectures have in common."""

from typing import Any

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import Names
from engine.models.checkpoint.gguf_files.header import Header

Json = dict[str, Any]

LLAMA_TENSORS: Names = {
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
PAIRED_TENSORS: Names = {
    **LLAMA_TENSORS,
    "attn_q": ("self_attn.q_proj", undo.unpaired),
    "attn_k": ("self_attn.k_proj", undo.unpaired),
}


def gated_mlp(theirs: str, ours: str, names: str = "gate_proj up_proj down_proj") -> Names:
    """A gated MLP's three matrices. `theirs` is the end of GGUF's names for them."""
    pairs = zip(("gate", "up", "down"), names.split(), strict=True)
    return {f"ffn_{part}{theirs}": f"{ours}.{name}" for part, name in pairs}


MIXTURE_TENSORS: Names = {
    **LLAMA_TENSORS,
    **gated_mlp("_exps", "mlp.experts.{}"),
    "ffn_gate_inp": "mlp.gate",
}
ROUTED_TENSORS: Names = {
    **MIXTURE_TENSORS,
    **gated_mlp("_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_SIGMOID = 2  # of expert_gating_func


def routing(header: Header, normalized: bool | None = None) -> Json:
    """For a router like DeepSeek V3's. With `normalized`, llama.cpp does not ask the file."""
    keys = header.keys
    if keys.get("expert_gating_func", _SIGMOID) != _SIGMOID:
        raise unsupported(f"the expert_gating_func {keys.get('expert_gating_func')}")
    return {
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_routed_experts": keys.get("expert_count"),
        "n_shared_experts": keys.get("expert_shared_count"),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "norm_topk_prob": normalized or keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1,
    }


def sparse_layers(config: Json, header: Header) -> list[str]:
    routers = (f"blk.{i}.ffn_gate_inp.weight" for i in range(config["num_hidden_layers"]))
    return ["sparse" if name in header.entries else "dense" for name in routers]
