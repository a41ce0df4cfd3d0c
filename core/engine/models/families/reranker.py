"""Decoders that rank by how much likelier they are to answer "yes" than "no". No torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.models.decoder.decoder import DecoderSpec
from engine.models.decoder.pooling import Dense, Pooling, Verdict
from engine.models.families.sentence_files import logit_score
from engine.models.hf_config import HfConfig

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint

# What Qwen3-Reranker was trained on. Its first files, and their conversions, do not hold it.
_QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_WORDS = "classifier_from_token"  # vLLM's key in config.json: the word for no, then that for yes.


def judges(checkpoint: Checkpoint, architecture: str) -> bool:
    """Whether its scores come from its head. One whose files do not say so can also generate."""
    if logit_score(checkpoint) or checkpoint.hf_config.get(_WORDS):
        return True
    asked = checkpoint.config.runner == "pooling" and architecture.endswith("ForCausalLM")
    return asked and _is_named_so(checkpoint) and checkpoint.folder.is_dir()


def verdict(checkpoint: Checkpoint, decoder: DecoderSpec) -> Pooling:
    assert decoder.head
    size, config = decoder.vocab_size, HfConfig(checkpoint.hf_config)
    if decoder.head.soft_cap or decoder.head.scale != 1:
        config.refuse("architectures", "engine ranks only by logits that are not capped or scaled")
    yes: int | None
    no: int | None
    if module := logit_score(checkpoint):
        module.require("module_input_name", "causal_logits")
        yes = module.count("true_token_id", least=0)
        no = module.count("false_token_id", least=0) if module.has("false_token_id") else None
        if max(yes, no or 0) >= size:
            key = "true_token_id" if yes >= size else "false_token_id"
            module.refuse(key, f"the vocabulary has {size:,} tokens")
    else:
        words, tokenizer = (
            config.each(_WORDS, 2, HfConfig.text, ("no", "yes")),
            checkpoint.tokenizer(),
        )
        no, yes = (tokenizer.token_to_id(word or "") for word in words)
        if no is None or yes is None or max(no, yes) >= size:
            config.refuse(_WORDS, f"{words[0]!r} and {words[1]!r} must be tokens of the model")
    score = Dense(decoder.head.name, decoder.hidden_size, 1, verdict=Verdict(yes, no, size))
    return Pooling(("lasttoken",), (score,), "sigmoid", ("LABEL_0",))


def prompt(checkpoint: Checkpoint, judging: bool) -> str | None:
    """A `Pooling.pair_prompt`: a GGUF file's own, or the one that the model is known to need."""
    config = HfConfig(checkpoint.hf_config)
    known = config.get("model_type") == "qwen3" and (judging or _is_named_so(checkpoint))
    return config.text("rerank_template") or (_QWEN3_PROMPT if known else None)


def _is_named_so(checkpoint: Checkpoint) -> bool:
    names = checkpoint.config.model, checkpoint.hf_config.get("_name_or_path")
    return any("qwen3-reranker" in str(name).lower().replace("_", "-") for name in names)
