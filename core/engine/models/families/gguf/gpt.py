"""GPT-2 and gpt-oss."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.family import ENDS, GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import LLAMA_TENSORS, Json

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
    **LLAMA_TENSORS,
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


FAMILIES = {
    "gpt2": GgufFamily("GPT2LMHeadModel", "gpt2", _GPT2, _gpt2, _GPT2_ENDS, "h"),
    "gpt-oss": GgufFamily("GptOssForCausalLM", "gpt_oss", _GPT_OSS, _gpt_oss),
}
