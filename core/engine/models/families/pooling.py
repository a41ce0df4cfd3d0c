"""Models that embed or classify: an encoder or a decoder, with a pooling head. No torch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

from engine.models.decoder.decoder import DecoderSpec
from engine.models.decoder.pooling import Dense, Mode, Pooling, PoolingSpec, Squash
from engine.models.families import bert, reranker
from engine.models.families.reading import InnerDecoder
from engine.models.families.sentence_files import longest_text, read_modules, with_settings
from engine.models.hf_config import HfConfig
from engine.plugin import EngineError

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint

_HEADLESS = re.compile(r"(Text)?(?<!LMHead)(Model|ForSequenceClassification)$")
_ENCODER_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def pooling_spec(checkpoint: Checkpoint, inner_decoder: InnerDecoder) -> PoolingSpec | None:
    """None for a model that generates."""
    values, has_modules = checkpoint.hf_config, (checkpoint.folder / "modules.json").exists()
    kind, names = values.get("model_type"), values.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    causal = kind not in bert.MODEL_TYPES
    judges = causal and reranker.judges(checkpoint, name)
    if causal and not (has_modules or judges or _HEADLESS.search(name)):
        return None
    if not causal and name and not name.endswith(_ENCODER_HEADS):
        HfConfig(values).refuse("architectures", "engine embeds and classifies whole texts only")
    if not causal and checkpoint.config.model_impl == "transformers":
        raise EngineError("Encoders run on engine's own code only. Leave out --model-impl.")
    decoder = _decoder(values, name, inner_decoder) if causal else None
    body = replace(decoder, head=None) if decoder else bert.bert_spec(values)
    hidden, pooling = body.hidden_size, None
    if decoder and judges:
        pooling = reranker.verdict(checkpoint, decoder)
    elif name.endswith("ForSequenceClassification"):
        labels, squash = _classes(HfConfig(values))
        if causal:
            score, padding = (
                Dense("score", hidden, len(labels), bias=False),
                values.get("pad_token_id"),
            )
            pooling = Pooling(("lasttoken",), (score,), squash, labels, padding=padding)
        else:
            head = bert.classifier(HfConfig(values), hidden, len(labels))
            pooling = replace(head, squash=squash, labels=labels)
    if has_modules:
        pooling = read_modules(checkpoint, hidden, pooling)
    elif not pooling and (mode := values.get("pooling_mode", "")) in get_args(
        Mode
    ):  # A GGUF file's.
        pooling = Pooling((mode,), squash="normalize")
    if causal and pooling and len(pooling.labels) == 1:
        pooling = replace(pooling, chat_pairs=True, pair_prompt=reranker.prompt(checkpoint, judges))
    # With no files, sentence-transformers takes the mean.
    pooling = with_settings(checkpoint, pooling or Pooling(("mean",)))
    task, context = (
        "classify" if pooling.labels else "embed",
        longest_text(checkpoint, body.context),
    )
    shared = body.shared_fields(task=task, context=context)
    return PoolingSpec(**shared, body=body, causal=causal, pooling=pooling)


def _decoder(values: Mapping[str, Any], name: str, inner_decoder: InnerDecoder) -> DecoderSpec:
    head = "LMHeadModel" if values.get("model_type") == "gpt2" else "ForCausalLM"
    config = HfConfig(values)
    config.require("is_causal", True)
    config.require("use_bidirectional_attention", False)
    if "AutoModel" in config.section("auto_map"):
        config.refuse("auto_map", "the model's own code may attend both ways")
    spec = inner_decoder(values, _HEADLESS.sub(head, name))
    unprefixed = (r"^(?=(embed_tokens|layers|norm)\.)", "model.")  # As a bare model saves them.
    renames, ignored = (unprefixed, *spec.renames), (*spec.ignored, "lm_head.*")
    return replace(spec, renames=renames, ignored=ignored)


def _classes(config: HfConfig) -> tuple[tuple[str, ...], Squash | None]:
    names = config.section("id2label")
    count = len(names) or config.count("num_labels", 2)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    problem = config.text("problem_type")
    if problem == "regression":
        return labels, None
    return labels, "sigmoid" if count == 1 or problem == "multi_label_classification" else "softmax"
