"""Llama and Llama 4, Mixtral, SmolLM3, Phi-3 and Qwen."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import ENDS, GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import (
    LLAMA_TENSORS,
    MIXTURE_TENSORS,
    PAIRED_TENSORS,
    Json,
    gated_mlp,
)

_RERANKER_ENDS: Names = {**ENDS, "cls.output": ("score", undo.first_less_second)}
_MIXTRAL = GgufFamily(
    "MixtralForCausalLM",
    "mixtral",
    {
        **PAIRED_TENSORS,
        **gated_mlp("_exps", "block_sparse_moe.experts.{}", "w1 w3 w2"),
        "ffn_gate_inp": "block_sparse_moe.gate",
    },
)
_PHI3: Names = {**LLAMA_TENSORS, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def _smollm3(config: Json, header: Header) -> Json:
    return {"no_rope_layers": list(map(int, header.keys.get("attention.rope_pattern", ())))}


def _phi3(config: Json, header: Header) -> Json:
    trained = header.keys.get("rope.scaling.original_context_length")
    window = header.keys.get("attention.sliding_window") or None
    return {"original_max_position_embeddings": trained, "sliding_window": window}


def qwen3_moe(config: Json, header: Header) -> Json:
    layers = range(config["num_hidden_layers"])
    dense = [i for i in layers if f"blk.{i}.ffn_up.weight" in header.entries]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


_LLAMA4: Names = {
    **LLAMA_TENSORS,
    **gated_mlp("", "feed_forward"),
    **gated_mlp("_shexp", "feed_forward.shared_expert"),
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


def _qwen3(config: Json, header: Header) -> Json:
    """A reranker's file has two rows of the head, and its prompt."""
    if "cls.output.weight" not in header.entries:
        return {}
    if header.outputs("cls.output") != 2:
        raise unsupported("a classifier other than a reranker's yes and no")
    return {
        "architectures": ["Qwen3ForSequenceClassification"],
        "num_labels": 1,
        "rerank_template": header.keys.text("tokenizer.chat_template.rerank"),
    }


FAMILIES = {
    "llama": GgufFamily("LlamaForCausalLM", "llama", PAIRED_TENSORS, with_experts=_MIXTRAL),
    "llama4": GgufFamily("Llama4ForCausalLM", "llama4_text", _LLAMA4, _llama4),
    "smollm3": GgufFamily("SmolLM3ForCausalLM", "smollm3", PAIRED_TENSORS, _smollm3),
    "phi3": GgufFamily("Phi3ForCausalLM", "phi3", _PHI3, _phi3),
    "qwen2": GgufFamily("Qwen2ForCausalLM", "qwen2", LLAMA_TENSORS),
    "qwen3": GgufFamily("Qwen3ForCausalLM", "qwen3", LLAMA_TENSORS, _qwen3, _RERANKER_ENDS),
    "qwen3moe": GgufFamily("Qwen3MoeForCausalLM", "qwen3_moe", MIXTURE_TENSORS, qwen3_moe),
}
