"""The models that read images: Idefics3 (SmolVLM) and Gemma 3. No torch."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from engine.models.decoder.vision import Preparation, VisionSpec
from engine.models.families.reading import InnerDecoder
from engine.models.hf_config import HfConfig
from engine.models.layers.siglip import Siglip, averaging_connector, joining_connector

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint

_IDEFICS3, _GEMMA3 = "Idefics3ForConditionalGeneration", "Gemma3ForConditionalGeneration"
# Versions of transformers have nested the parts in different ways.
_RENAMES = (
    (r"^(model\.)?(vision_tower\.)?(vision_model|vision_tower)\.", "vision."),
    (r"^(model\.)?multi_modal_projector\.", "projector."),
    (r"^model\.(text|language)_model\.", "model."),
    (r"^language_model\.", ""),
)
_LANCZOS, _BILINEAR = 1, 2
_IDEFICS3_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_GEMMA3_TOWER = _IDEFICS3_TOWER | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}


def vision_spec(
    checkpoint: Checkpoint, name: str, inner_decoder: InnerDecoder
) -> VisionSpec | None:
    """None for any other architecture."""
    if name not in (_IDEFICS3, _GEMMA3):
        return None
    values, gemma = checkpoint.hf_config, name == _GEMMA3
    config = HfConfig(values)
    text_values = {"tie_word_embeddings": gemma} | config.section("text_config")
    if not gemma:
        HfConfig(text_values).require("model_type", "llama")
    for key in ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config"):
        if values.get(key) is not None:
            text_values[key] = values[key]
    inner = "Gemma3ForCausalLM" if gemma else "LlamaForCausalLM"
    text = inner_decoder(text_values, inner)

    defaults = _GEMMA3_TOWER if gemma else _IDEFICS3_TOWER
    tower = Siglip.read(defaults | config.section("vision_config"))
    if gemma:
        key, tokens = "mm_tokens_per_image", config.count("mm_tokens_per_image", 256)
        tower = replace(tower, merged=max(tower.side // math.isqrt(tokens), 1))
    else:
        key, tower = "scale_factor", replace(tower, merged=config.count("scale_factor", 2))
    if tower.side % tower.merged or not tower.side or (gemma and tower.tokens != tokens):
        config.refuse(key, f"it must divide an image's {tower.side} by {tower.side} patches")
    key = "image_token_index" if "image_token_index" in values else "image_token_id"
    if (token := config.count(key, 262144 if gemma else 128257)) >= text.vocab_size:
        config.refuse(key, f"the vocabulary has {text.vocab_size:,} tokens")
    renames, ignored = (*_RENAMES, *text.renames), (*text.ignored, "vision.head.*")
    return VisionSpec(
        **text.shared_fields(renames=renames, ignored=ignored),
        text=text,
        tower=tower,
        connector=averaging_connector if gemma else joining_connector,
        preparation=_preparation(checkpoint, "gemma3" if gemma else "idefics3", tower),
        image_token=token,
        both_ways=gemma,
    )


def _preparation(
    checkpoint: Checkpoint, style: Literal["idefics3", "gemma3"], tower: Siglip
) -> Preparation:
    config = checkpoint.read_config("processor_config.json").nested("image_processor")
    if not config.values:  # Where transformers 4 saved it.
        config = checkpoint.read_config("preprocessor_config.json")

    def channels(key: str, default: float, switch: str, off: float) -> list[float]:
        value = config.get(key, default) if config.flag(switch, True) else off
        each = value if isinstance(value, list) else [value] * 3
        if len(each) != 3 or not all(type(x) in (int, float) and (x or not off) for x in each):
            config.refuse(key, "it must be a number, or one for each of three channels")
        return each

    factors = channels("rescale_factor", 1 / 255, "do_rescale", 1)
    means = channels("image_mean", 0.5, "do_normalize", 0)
    deviations = channels("image_std", 0.5, "do_normalize", 1)
    scale = tuple(factor / each for factor, each in zip(factors, deviations, strict=True))
    shift = tuple(-mean / each for mean, each in zip(means, deviations, strict=True))
    resample = config.get("resample", _BILINEAR if style == "gemma3" else _LANCZOS)
    if resample not in range(6):
        config.refuse("resample", "Pillow's filters are numbered from 0 to 5")
    side = tower.tile_size
    if style == "gemma3":
        config.require("do_pan_and_scan", False)
        if config.get("size") not in (None, {"height": side, "width": side}):
            config.refuse("size", f"the encoder takes {side} by {side} pixels")
        return Preparation(style, resample, scale, shift)
    if config.get("max_image_size") not in (None, {"longest_edge": side}):
        config.refuse("max_image_size", f"the encoder takes a longest_edge of {side}")
    match config.get("size", {"longest_edge": 4 * side}):
        case {"longest_edge": int(edge)} if edge > 0:
            longest = edge if config.flag("do_resize", True) else None
            split = config.flag("do_image_splitting", True)
            return Preparation(style, resample, scale, shift, longest, split)
    config.refuse("size", "its longest_edge must be a whole number above 0")
