"""The text model within a multimodal checkpoint whose other towers engine does not run."""

from collections.abc import Callable
from dataclasses import replace

from engine.models.checkpoint.tensors import TEXT_RENAMES
from engine.models.decoder.decoder import DecoderSpec
from engine.models.hf_config import HfConfig

_OTHER_TOWERS = (
    "vision_*",
    "visual",
    "audio_tower",
    "multi_modal_projector",
    "mm_projector",
    "embed_vision",
    "embed_audio",
)


def text_of(family: Callable[[HfConfig], DecoderSpec]) -> Callable[[HfConfig], DecoderSpec]:
    def text_only(config: HfConfig) -> DecoderSpec:
        outer = ("dtype", "torch_dtype", "tie_word_embeddings")
        inherited = {key: config.values[key] for key in outer if config.has(key)}
        text = config.section("text_config") or config.values  # Qwen2-VL's files have one level.
        spec = family(HfConfig({**text, **inherited}))
        others = (f"{prefix}{tower}.*" for prefix in ("", "model.") for tower in _OTHER_TOWERS)
        return replace(
            spec, renames=(*TEXT_RENAMES, *spec.renames), ignored=(*spec.ignored, *others)
        )

    return text_only
