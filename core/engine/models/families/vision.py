"""The models that read images. No torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.models.decoder.decoder import DecoderSpec
from engine.models.decoder.vision import Style, VisionSpec
from engine.models.families.gemma import local_layers
from engine.models.families.image_preparation import processor_settings, read_preparation
from engine.models.families.reading import InnerDecoder
from engine.models.hf_config import HfConfig
from engine.models.towers import gemma4, pixtral, qwen, siglip
from engine.models.towers.tower import Tower
from engine.plugin import Config, EngineError

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint


class _Kind(NamedTuple):
    tower: Callable[[HfConfig], Tower]
    style: Style
    image_token: int
    """The one that a config.json may leave unsaid."""


_KINDS = {
    "idefics3": _Kind(siglip.idefics3, "idefics3", 128_257),
    "gemma3": _Kind(siglip.gemma3, "gemma3", 262_144),
    "gemma4": _Kind(gemma4.gemma4, "gemma4", 258_880),
    "qwen3_vl": _Kind(qwen.qwen3_vl, "qwen", 151_655),
    "qwen3_5": _Kind(qwen.qwen3_5, "qwen", 248_056),
    "mistral3": _Kind(pixtral.mistral3, "pixtral", 10),
}
TOWERS = {
    "Idefics3ForConditionalGeneration": "idefics3",
    "Gemma3ForConditionalGeneration": "gemma3",
    "Gemma4ForConditionalGeneration": "gemma4",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5",
    "Qwen4ForConditionalGeneration": "qwen3_5",
    "Qwen4MoeForConditionalGeneration": "qwen3_5",
    "Qwen4ExpForConditionalGeneration": "qwen3_5",
    "Mistral3ForConditionalGeneration": "mistral3",
}
"""The kind of each architecture. A GGUF file's config names its own, as `vision_kind`."""
_INNER = {
    "Idefics3ForConditionalGeneration": "LlamaForCausalLM",
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
}
"""The text models of those that are not decoders under their own names."""
# Versions of transformers have nested the parts in different ways.
_RENAMES = (
    (r"^(model\.)?(vision_tower\.)?(vision_model|vision_tower|visual)\.", "vision."),
    (r"^(vision\..*)\.linear\.", r"\1."),
    (r"^(model\.)?(multi_modal_projector|connector|embed_vision)\.", "projector."),
)
_INNER_RENAMES = ((r"^model\.(text|language)_model\.", "model."), (r"^language_model\.", ""))
_MAX_IMAGES = 8


def image_limit(config: Config) -> int:
    """The most images in a prompt. With 0, no image encoder is loaded."""
    limits = config.limit_mm_per_prompt or {}
    limit = limits.get("image", _MAX_IMAGES)
    others = any(count for kind, count in limits.items() if kind != "image")
    if others or type(limit) is not int or limit < 0:
        raise EngineError(
            f'--limit-mm-per-prompt is {limits!r:.80}, but must be like {{"image": 4}}. '
            "Images are the only media that engine reads."
        )
    return limit


def why_text_only(checkpoint: Checkpoint, name: str) -> str | None:
    """Why the image encoder of a model that has one is left out."""
    values = checkpoint.hf_config
    if name in _INNER or "vision_kind" in values or not values.get("vision_config"):
        return None
    if name not in TOWERS or checkpoint.config.model_impl == "transformers":
        return "engine does not run this model's image encoder"
    if (checkpoint.folder / "modules.json").exists():
        return "engine embeds text alone"
    if not image_limit(checkpoint.config):
        return "--limit-mm-per-prompt allows no image"
    if not processor_settings(checkpoint).values:
        return "the model has no preprocessor_config.json, which says how to prepare an image"
    return None


def vision_spec(
    checkpoint: Checkpoint, name: str, inner_decoder: InnerDecoder
) -> VisionSpec | DecoderSpec | None:
    """None for any other architecture, and for a decoder that is to read text alone."""
    config = HfConfig(checkpoint.hf_config)
    if checkpoint.config.mmproj and checkpoint.folder.is_dir():
        raise EngineError("--mmproj is for a model in a GGUF file. Leave it out.")
    kind = config.text("vision_kind") or TOWERS.get(name)
    has_tower = name in _INNER or config.section("vision_config")
    if kind not in _KINDS or not has_tower or why_text_only(checkpoint, name):
        return None
    if name in _INNER:
        text = inner_decoder(_text_values(config, tied=kind == "gemma3"), _INNER[name])
    else:
        text = inner_decoder(config.values, name)
    read_tower, style, usual_token = _KINDS[kind]
    if len((tower := read_tower(config)).deepstack) > text.num_layers:
        config.refuse("vision_config", "it has more deepstack layers than the decoder has layers")
    key = "image_token_index" if config.has("image_token_index") else "image_token_id"
    renames = (*_RENAMES, *(_INNER_RENAMES if name in _INNER else ()), *text.renames)
    spec = VisionSpec(
        **text.shared_fields(renames=renames, ignored=(*text.ignored, "vision.head.*")),
        text=text,
        tower=tower,
        preparation=read_preparation(checkpoint, style, tower),
        image_token=_token(config, key, usual_token, text),
        **_decoder_changes(config, style, text),
    )
    return spec if image_limit(checkpoint.config) else spec.text_only()


def _text_values(config: HfConfig, tied: bool) -> dict[str, Any]:
    values = {"tie_word_embeddings": tied} | config.section("text_config")
    if not tied:
        HfConfig(values).require("model_type", "llama")
    outer = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
    return values | {key: config.get(key) for key in outer if config.has(key)}


def _decoder_changes(config: HfConfig, style: Style, text: DecoderSpec) -> dict[str, Any]:
    if style != "gemma4":
        return {"both_ways": tuple(range(text.num_layers))} if style == "gemma3" else {}
    own = config.nested("text_config") if config.has("text_config") else config
    own = own.with_defaults(num_hidden_layers=text.num_layers, sliding_window=512)
    changes: dict[str, Any] = {"read_as": _token(own, "pad_token_id", 0, text)}
    if own.get("use_bidirectional_attention") == "vision":  # The last layer never slides.
        slides = local_layers(own, 6)[:-1]
        changes["both_ways"] = tuple(index for index, local in enumerate(slides) if local)
    return changes


def _token(config: HfConfig, key: str, usual: int, text: DecoderSpec) -> int:
    if (token := config.count(key, usual, least=0)) >= text.vocab_size:
        config.refuse(key, f"the vocabulary has {text.vocab_size:,} tokens")
    return token
