"""The tensor names that most architectures have in common."""

from typing import Any

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.family import Names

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
