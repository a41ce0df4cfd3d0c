"""BERT, and the embedders and rerankers that are built like it."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import POOLING_MODES, unsupported
from engine.models.checkpoint.gguf_files.family import GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.usual import Json
from engine.models.hf_config import HfConfig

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
_CLASSES: Names = {
    "cls.output.weight": ("classifier.weight", undo.as_table),
    "cls.output.bias": "classifier.bias",
}
_BERT_ENDS: Names = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": ("embeddings.token_type_embeddings", undo.as_table),
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    **_CLASSES,
}
_MODERN: Names = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}
_MODERN_ENDS: Names = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    **_CLASSES,
}


def _head(config: Json, header: Header, stem: str) -> Json:
    """A file with a classifier's tensors is one, whatever its pooling_type says."""
    if "cls.output.weight" not in header.entries:
        if not config["pooling_mode"]:
            raise unsupported("a BERT with no pooling_type", "an embedding model's file")
        return {}
    if "cls.weight" not in header.entries:
        raise unsupported("a classifier whose first layer the converter left out")
    count = header.outputs("cls.output") or 1
    usual = [f"LABEL_{index}" for index in range(count)]
    labels = header.keys.each("classifier.output_labels", count, HfConfig.text, usual)
    return {
        "architectures": [f"{stem}ForSequenceClassification"],
        "id2label": {str(index): label for index, label in enumerate(labels)},
    }


def _bert(config: Json, header: Header) -> Json:
    """Of the classifiers, those of RoBERTa and its kin have both layers in their files."""
    if (head := _head(config, header, "Bert")) and not header.outputs("token_types"):
        raise unsupported("a DistilBERT classifier")
    return head | {
        "max_position_embeddings": header.outputs("position_embd"),
        "type_vocab_size": header.outputs("token_types"),
        "layer_norm_eps": header.keys.get("attention.layer_norm_epsilon"),
    }


def _modern(config: Json, header: Header) -> Json:
    keys = header.keys
    window = keys.count("attention.sliding_window", 0, least=0)
    pattern = keys.get("attention.sliding_window_pattern", 3) if window else 1
    if not isinstance(pattern, list):
        pattern = [index % pattern for index in range(config["num_hidden_layers"])]
    ropes = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", 10_000)},
    }
    return _head(config, header, "ModernBert") | {
        "local_attention": window or None,
        "layer_types": [f"{'sliding' if slides else 'full'}_attention" for slides in pattern],
        "rope_parameters": ropes,
        "norm_eps": keys.get("attention.layer_norm_epsilon", config.get("rms_norm_eps")),
        "norm_bias": "output_norm.bias" in header.entries,
        "attention_bias": bool(header.find("attn_qkv.bias")),
        "hidden_activation": keys.get("hidden_activation"),
        "classifier_bias": "cls.bias" in header.entries,
        "classifier_activation": keys.get("classifier.activation"),
        "classifier_pooling": POOLING_MODES[keys.count("classifier.pooling_type", 1)],
    }


FAMILIES = {
    "bert": GgufFamily("BertModel", "bert", _BERT, _bert, _BERT_ENDS, "encoder.layer"),
    "modern-bert": GgufFamily(
        "ModernBertModel", "modernbert", _MODERN, _modern, _MODERN_ENDS, "layers"
    ),
}
