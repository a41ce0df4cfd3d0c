"""BERT, and the embedders that are built like it."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import Json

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


FAMILIES = {
    "bert": GgufFamily("BertModel", "bert", _BERT, _bert, _BERT_ENDS, "encoder.layer"),
}
