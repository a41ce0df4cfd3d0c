"""Reading how a model's images are prepared, from its image processor's settings. No torch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from engine.models.decoder.vision import Preparation, Style
from engine.models.hf_config import HfConfig
from engine.models.towers.gemma4 import Gemma4Tower
from engine.models.towers.siglip import Siglip
from engine.models.towers.tower import Tower
from engine.plugin import EngineError

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint

_MOST_TOKENS = 4096  # Qwen's files allow 16,384, for which the encoder's attention costs 16 times.
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_CLIP = {
    "resample": _BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_USUAL: dict[Style, dict[str, object]] = {
    "idefics3": {"resample": _LANCZOS},
    "gemma3": {"resample": _BILINEAR},
    "gemma4": {"resample": _BICUBIC, "do_normalize": False, "image_mean": 0, "image_std": 1},
    "qwen": _CLIP,
    "pixtral": _CLIP,
}


def processor_settings(checkpoint: Checkpoint) -> HfConfig:
    config = checkpoint.read_config("processor_config.json").nested("image_processor")
    # The second is where transformers 4 saved them.
    return config if config.values else checkpoint.read_config("preprocessor_config.json")


def read_preparation(checkpoint: Checkpoint, style: Style, tower: Tower) -> Preparation:
    config = processor_settings(checkpoint).with_defaults(**_USUAL[style])
    if (resample := config.get("resample")) not in range(6):
        config.refuse("resample", "Pillow's filters are numbered from 0 to 5")
    how = Preparation(style, resample, *_normalisation(config, style), most_tokens=0)
    if isinstance(tower, Siglip):
        return _in_tiles(config, how, tower)
    config.require("do_resize", True)
    config.require("do_center_crop", False)
    asked, token_area = checkpoint.config.image_max_tokens, tower.token_size**2
    if isinstance(tower, Gemma4Tower):
        config.require("patch_size", tower.patch_size)
        config.require("pooling_kernel_size", tower.merged)
        tokens = asked or config.count("max_soft_tokens", 280)
        if tokens > (most := tower.side // tower.merged):
            raise EngineError(
                f"An image may have {tokens:,} tokens, but the model has positions for only "
                f"{most:,} in a row. Set --image-max-tokens to no more than that."
            )
        return replace(how, most_tokens=tokens)
    size = config.nested("size")
    if style == "pixtral":
        if size.values and not size.has("longest_edge"):
            config.refuse("size", "it must have a longest_edge")
        edge = size.count("longest_edge", 1024)
        tokens = min((-(-edge // tower.token_size)) ** 2, asked or _MOST_TOKENS)
        return replace(how, most_tokens=tokens, longest_edge=edge)
    config.require("patch_size", tower.patch_size)
    config.require("merge_size", tower.merged)
    least = config.count("min_pixels", size.count("shortest_edge", 56 * 56))
    most = config.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280))
    most = asked * token_area if asked else min(most, _MOST_TOKENS * token_area)
    return replace(how, most_tokens=max(most // token_area, 1), area=(least, most))


def _normalisation(config: HfConfig, style: Style) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """`Preparation.scale` and `shift`."""

    def channels(key: str, default: float, switch: str, off: float) -> list[float]:
        value = config.get(key, default) if config.flag(switch, True) else off
        each = value if isinstance(value, list) else [value] * 3
        if len(each) != 3 or not all(type(x) in (int, float) and (x or not off) for x in each):
            config.refuse(key, "it must be a number, or one for each of three channels")
        return each

    factors = channels("rescale_factor", 1 / 255, "do_rescale", 1)
    means = channels("image_mean", 0.5, "do_normalize", 0)
    deviations = channels("image_std", 0.5, "do_normalize", 1)
    gain, offset = (2, -1) if style == "gemma4" else (1, 0)  # Its encoder centres them itself.
    scale = (gain * factor / each for factor, each in zip(factors, deviations, strict=True))
    shift = (offset - gain * mean / each for mean, each in zip(means, deviations, strict=True))
    return tuple(scale), tuple(shift)


def _in_tiles(config: HfConfig, how: Preparation, tower: Siglip) -> Preparation:
    side = tower.tile_size
    how = replace(how, most_tokens=(side // tower.token_size) ** 2, tile_size=side)
    if how.style == "gemma3":
        config.require("do_pan_and_scan", False)
        if config.get("size") not in (None, {"height": side, "width": side}):
            config.refuse("size", f"the encoder takes {side} by {side} pixels")
        return how
    if config.get("max_image_size") not in (None, {"longest_edge": side}):
        config.refuse("max_image_size", f"the encoder takes a longest_edge of {side}")
    match config.get("size", {"longest_edge": 4 * side}):
        case {"longest_edge": int(edge)} if edge > 0:
            longest = edge if config.flag("do_resize", True) else None
            return replace(how, longest_edge=longest, split=config.flag("do_image_splitting", True))
    config.refuse("size", "its longest_edge must be a whole number above 0")
