"""BERT and its kin: DistilBERT, RoBERTa, XLM-RoBERTa, CamemBERT and MPNet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model, ModelSpec
from engine.models.checkpoint.stored import Stored
from engine.models.decoder.pooling import Dense, Pooling
from engine.models.families import modernbert
from engine.models.hf_config import HfConfig
from engine.models.layers.encoder import DistanceBias, EncoderLayers, LayerNames

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Ops

MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet", "modernbert")

_BERT = LayerNames(
    layer="encoder.layer.{}",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
)
_MPNET = _BERT._replace(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = LayerNames(
    layer="transformer.layer.{}",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "hidden_dim",
}
_RENAMES = (
    (r"^(bert|distilbert|roberta|mpnet)\.", ""),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),  # TensorFlow's names, in the oldest checkpoints.
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)
# Stored indices, and the heads of pre-training.
_IGNORED = ("embeddings.*_ids", "pooler.*", "cls.*", "lm_head.*", "vocab_*")


@dataclass(frozen=True, kw_only=True)
class BertSpec(ModelSpec):
    """Its model gives every token's final state."""

    layers: EncoderLayers
    first_position: int
    """The row of the position table that a text starts at."""
    token_types: int

    def build(self, parts: Parts) -> Model:
        def table(name: str, count: int, first: int = 0) -> Stored:
            shape = (first + count, self.hidden_size)
            return Stored(f"embeddings.{name}_embeddings.weight", shape, range(first, shape[0]))

        stored = {
            "token_ids": table("word", self.vocab_size),
            "positions": table("position", self.context, self.first_position),
        }
        if self.token_types:
            stored["token_types"] = table("token_type", self.token_types)
            parts.inputs.add("token_types")
        tables = {
            name: parts.matrix("embedding", piece, used=0, quantize=name == "token_ids")
            for name, piece in stored.items()
        }
        norm = self.layers.norm(parts, "embeddings.LayerNorm")
        parts.caches.append(cache := self.layers.cache(parts))
        encode = self.layers.build(parts, cache)

        def model(ops: Ops, **inputs: Tensor) -> Tensor:
            rows = Rows(ops, inputs)
            x, *others = (ops.embed(rows[name], matrix.value) for name, matrix in tables.items())
            for other in others:
                x = ops.binary("add", x, other)
            return encode(rows, norm(rows, x))

        return model


def bert_spec(values: Mapping[str, Any]) -> ModelSpec:
    config, kind = HfConfig(values), values["model_type"]
    if kind == "modernbert":
        return modernbert.modernbert(config)
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("add_cross_attention", False)
    config.require("auto_map", None)  # The model's own code, which may differ in any way.
    values = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, **values}
    if kind == "distilbert":
        values |= {usual: config.count(own) for usual, own in _DISTILBERT_KEYS.items()}
        values["hidden_act"] = config.text("activation") or "gelu"
    names = {"distilbert": _DISTILBERT, "mpnet": _MPNET}.get(kind, _BERT)
    layers = EncoderLayers.read(HfConfig(values), names, norm_first=False)
    # RoBERTa counts positions on from its padding token's id.
    first = 0 if kind in ("bert", "distilbert") else config.count("pad_token_id", 1, least=0) + 1
    if kind == "mpnet":  # Its padding token is 1, whatever the file says.
        rows = config.count("relative_attention_num_buckets", 32, least=32)
        bias = DistanceBias("encoder.relative_attention_bias", rows)
        first, layers = 2, replace(layers, distance_bias=bias)
    typed = kind not in ("distilbert", "mpnet")
    return BertSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=layers.hidden,
        num_layers=layers.count,
        context=config.count("max_position_embeddings", 512, least=first + 1) - first,
        dtype=config.dtype() or "float32",
        renames=_RENAMES,
        ignored=_IGNORED,
        layers=layers,
        first_position=first,
        token_types=config.count("type_vocab_size", 2) if typed else 0,
    )


def classifier(config: HfConfig, hidden: int, labels: int) -> Pooling:
    """How its tokens' states become the logits of its classes."""
    if (kind := str(config.get("model_type"))) == "modernbert":
        return modernbert.classifier(config, hidden, labels)
    first = {"bert": "pooler.dense", "distilbert": "pre_classifier"}.get(kind, "classifier.dense")
    last = "classifier" if kind in ("bert", "distilbert") else "classifier.out_proj"
    activation: Any = "relu" if kind == "distilbert" else "tanh"
    return Pooling(
        ("cls",), (Dense(first, hidden, hidden, activation), Dense(last, hidden, labels))
    )
