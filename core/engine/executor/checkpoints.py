"""The checkpoints that a worker loads: the model's, and its draft model's."""

from collections.abc import Callable
from dataclasses import replace

from engine.discovery.speculative import SpeculativeConfig
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.finding import find_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError


def find_checkpoints(
    config: Config, find: Callable[[Config], Checkpoint] = find_checkpoint
) -> list[Checkpoint]:
    """It refuses what their files show to be impossible, and imports no torch to do so."""
    speculation = SpeculativeConfig.requested(config)
    checkpoints = [model := find(config)]
    if config.lora_modules and model_spec(model).task != "generate":
        raise EngineError(
            "Adapters serve only to generate text. Merge the adapter into the model, and leave out "
            "--lora-modules."
        )
    if speculation is not None and model_spec(model).task != "generate":
        raise EngineError("The model writes no text. Leave out --speculative-config.")
    if speculation is not None and (name := speculation.draft_model) is not None:
        as_served = replace(config, model=name, revision=speculation.revision)
        as_served = replace(as_served, limit_mm_per_prompt={"image": 0}, mmproj=None)
        checkpoints.append(draft := find(as_served))
        _check_draft(config, model, draft, name)
    layers = min(model_spec(checkpoint).num_layers for checkpoint in checkpoints)
    if config.pipeline_parallel_size > max(layers, 1):
        raise EngineError(
            f"--pipeline-parallel-size is {config.pipeline_parallel_size}, but the model has only "
            f"{layers} layers to share out. Lower it."
        )
    return checkpoints


def _check_draft(config: Config, model: Checkpoint, draft: Checkpoint, name: str) -> None:
    if model_spec(draft).task != "generate":
        raise EngineError(f"The draft model {name} must read and write text only. Use another.")
    if difference := _difference(model, draft):
        raise EngineError(
            f"The draft model {name} has another vocabulary than {config.model}: {difference}. "
            "Use a draft of the same family, or n-gram lookup."
        )
    context = min(config.max_model_len or model_spec(model).context, model_spec(model).context)
    if model_spec(draft).context < context:
        raise EngineError(
            f"The draft model {name} has a context of {model_spec(draft).context:,} tokens, but "
            f"{context:,} are to be served. Pass --max-model-len {model_spec(draft).context}."
        )


def _difference(model: Checkpoint, draft: Checkpoint) -> str | None:
    if model_spec(model).vocab_size != model_spec(draft).vocab_size:
        return f"{model_spec(draft).vocab_size:,} tokens against {model_spec(model).vocab_size:,}"
    ours, theirs = _spellings(model), _spellings(draft)
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            return f"token {token} is {theirs[token]!r}, not {ours[token]!r}"
    return None


def _spellings(checkpoint: Checkpoint) -> dict[int, str]:
    """Its ordinary tokens. Tuned models often rename the special ones, which does no harm."""
    try:
        tokenizer = checkpoint.tokenizer()
    except EngineError:  # A draft needs none, and a wrong guess changes no output.
        return {}
    added = tokenizer.get_added_tokens_decoder()
    return {token: text for text, token in tokenizer.get_vocab().items() if token not in added}
